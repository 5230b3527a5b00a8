"""Who owns a row, who runs a model, and how ranks reach each other."""
