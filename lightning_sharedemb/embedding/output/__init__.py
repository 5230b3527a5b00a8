"""The output layer: a cross-entropy over all rows of a table, which never holds the logits or the table whole."""
