"""The strategy for a loop of your own under Lightning Fabric."""

from lightning_sharedemb.fabric.strategy import SharedEmbeddingStrategy

__all__ = ["SharedEmbeddingStrategy"]
