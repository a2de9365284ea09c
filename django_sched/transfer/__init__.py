"""Moving tasks out of a database, and in from an export or another scheduler."""
