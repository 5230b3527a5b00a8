"""Publishing and serving a keyed table."""
