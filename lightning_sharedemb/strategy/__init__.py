"""The strategy, and the life of a run: its plan, launchers, optimizers, checkpoints and the callback."""
