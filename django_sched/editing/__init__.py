"""Validating and writing tasks, for every way in."""
