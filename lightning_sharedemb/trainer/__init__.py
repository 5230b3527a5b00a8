"""Lightning's Trainer: the strategy, and the life of a run from its plan to its checkpoints."""
