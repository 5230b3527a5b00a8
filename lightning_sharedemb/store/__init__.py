"""Where rows live: the interface of a store, the stores of fixed and of keyed tables, 16-bit rows and first values."""
