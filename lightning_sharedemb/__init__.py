"""Shard one embedding over the ranks of a Lightning Trainer, and share it between models."""

from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.convert import to_plain
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.joint.checkpoint import extract_model
from lightning_sharedemb.joint.module import JointModule
from lightning_sharedemb.optim.rowwise import RowWiseAdagrad
from lightning_sharedemb.storage.vectors import read_tokens
from lightning_sharedemb.strategy.statistics import StatisticsSync
from lightning_sharedemb.strategy.strategy import SharedEmbeddingStrategy
from lightning_sharedemb.sync.values import broadcast

__all__ = [
    "EmbeddingCollection",
    "JointModule",
    "KeyedEmbedding",
    "RowWiseAdagrad",
    "SharedEmbedding",
    "SharedEmbeddingStrategy",
    "StatisticsSync",
    "broadcast",
    "extract_model",
    "read_tokens",
    "to_plain",
]
