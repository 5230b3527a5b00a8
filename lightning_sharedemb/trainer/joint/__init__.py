"""The JointModule, which trains several models as one: their hooks, callbacks and parts of a checkpoint."""
