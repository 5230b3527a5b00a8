"""One optimizer step: who steps what, the exchange of gradients, clipping and the updates."""
