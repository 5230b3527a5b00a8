"""The weight of a keyed table."""
