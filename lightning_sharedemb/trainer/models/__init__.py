"""The models of a run: their ranks, their first values, and their copies on each rank."""
