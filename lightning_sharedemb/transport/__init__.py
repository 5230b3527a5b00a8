"""How rows and gradients reach their owners: the row map, shared memory and collectives."""
