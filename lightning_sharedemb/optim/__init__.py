"""Who steps a table, and how: the exchange of gradients, clipping and the updates."""
