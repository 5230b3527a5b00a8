"""Publishing a model to a folder, and serving it from there."""
