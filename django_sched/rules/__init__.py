"""The rules, as pure functions. Nothing here reads the database or the clock."""
