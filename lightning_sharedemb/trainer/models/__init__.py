"""The models of a run: their ranks, and their copies on each rank."""
