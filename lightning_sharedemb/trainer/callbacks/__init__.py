"""Our callback, and what some of Lightning's need in order to work on sharded tables."""
