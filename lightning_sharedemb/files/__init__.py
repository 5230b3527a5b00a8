"""Chunks of rows to and from files: vector files, mapped tensors and checkpoint archives."""
