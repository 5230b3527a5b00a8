"""What a checkpoint holds besides the tables, when it may be written, and what a resume needs."""
