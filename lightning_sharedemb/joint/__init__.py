"""The models of a run, and the JointModule that holds several: their hooks, loaders and logs."""
