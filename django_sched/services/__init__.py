"""The threads that work beside the loop."""
