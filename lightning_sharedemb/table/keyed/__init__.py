"""The life of a keyed table, and its state as plain tensors."""
