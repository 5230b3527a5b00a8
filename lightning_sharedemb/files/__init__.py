"""Local and remote files: replacing one whole, checkpoints, and vector files."""
