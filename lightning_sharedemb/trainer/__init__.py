"""Everything that touches Lightning: the strategy, JointModule, the callback and checkpoints."""
