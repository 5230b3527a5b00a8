"""What a run needs under either strategy. Nothing here imports Lightning."""
