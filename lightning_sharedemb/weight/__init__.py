"""The tensors that users get for a sharded table: its weight, the views of that, and its gradient."""
