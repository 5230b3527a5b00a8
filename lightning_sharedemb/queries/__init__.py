"""Questions about all rows of a table: the nearest ones, and a cross-entropy that never holds the logits."""
