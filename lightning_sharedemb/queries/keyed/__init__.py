"""Questions about all rows of a keyed table."""
