"""Give each rank its samples of each model's loaders, and keep the ranks in step while they read them."""
