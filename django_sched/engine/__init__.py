"""The loop that decides what runs and when, and the parts that it shares with remote workers."""
