"""The module of a keyed table."""
