"""The modules that users build, and how a run finds and borrows a model's embeddings."""
