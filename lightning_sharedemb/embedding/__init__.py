"""The table and its shard: initialisation, lookups, conversion of plain modules, and search."""
