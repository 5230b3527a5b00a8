"""Shard one embedding over the ranks of a Lightning Trainer, and share it between models."""

from lightning_sharedemb.embedding.convert import to_plain
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.optim.rowwise import RowWiseAdagrad
from lightning_sharedemb.storage.vectors import read_tokens
from lightning_sharedemb.sync.values import broadcast
from lightning_sharedemb.trainer.joint import JointModule
from lightning_sharedemb.trainer.joint_checkpoint import extract_model
from lightning_sharedemb.trainer.statistics import StatisticsSync
from lightning_sharedemb.trainer.strategy import SharedEmbeddingStrategy

__all__ = [
    "JointModule",
    "RowWiseAdagrad",
    "SharedEmbedding",
    "SharedEmbeddingStrategy",
    "StatisticsSync",
    "broadcast",
    "extract_model",
    "read_tokens",
    "to_plain",
]
