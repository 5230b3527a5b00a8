"""Tensors that stand for a sharded table, or for a part or a function of it, and hold no rows themselves."""
