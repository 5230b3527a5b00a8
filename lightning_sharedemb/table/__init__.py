"""A table and its group in a run: lookups, their place in autograd, and the gradients that they give."""
