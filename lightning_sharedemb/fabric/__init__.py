"""The strategy for a loop of your own under Lightning Fabric."""

from .strategy import SharedEmbeddingStrategy

__all__ = ["SharedEmbeddingStrategy"]
