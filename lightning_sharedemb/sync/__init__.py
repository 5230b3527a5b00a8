"""What ranks keep equal besides tables: dense gradients, buffers and BatchNorm statistics."""
