"""Shard one embedding over the ranks of a Lightning Trainer, and share it between models."""

from lightning_sharedemb.base import required
from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.convert import to_plain
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.files.vectors import read_tokens
from lightning_sharedemb.optim.rowwise import RowWiseAdagrad
from lightning_sharedemb.pickles import open_old_paths
from lightning_sharedemb.serving.loading import load_published
from lightning_sharedemb.serving.publishing import publish
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.sync.values import all_reduce, broadcast
from lightning_sharedemb.table.keyed.table import Options
from lightning_sharedemb.weight.keyed.weight import KeyedWeight

open_old_paths(
    __name__,
    {"embedding.precision": Precision, "embedding.keyed.table": Options, "embedding.keyed.weight": KeyedWeight},
)

try:
    from lightning_sharedemb import fabric
    from lightning_sharedemb.trainer.callbacks.monitor import TableMonitor
    from lightning_sharedemb.trainer.callbacks.statistics import StatisticsSync
    from lightning_sharedemb.trainer.joint.extraction import extract_model
    from lightning_sharedemb.trainer.joint.module import JointModule
    from lightning_sharedemb.trainer.strategy import SharedEmbeddingStrategy
except ModuleNotFoundError as error:  # A program that has only `pytorch_lightning` must get past this file.
    if str(error.name).partition(".")[0] != "lightning":
        raise
    for _name in (
        "JointModule",
        "SharedEmbeddingStrategy",
        "StatisticsSync",
        "TableMonitor",
        "extract_model",
        "fabric",
    ):
        globals()[_name] = required.without_lightning(_name, error)
else:
    open_old_paths(__name__, {"joint.module": JointModule, "strategy.statistics": StatisticsSync})

__all__ = [
    "EmbeddingCollection",
    "JointModule",
    "KeyedEmbedding",
    "RowWiseAdagrad",
    "SharedEmbedding",
    "SharedEmbeddingStrategy",
    "StatisticsSync",
    "TableMonitor",
    "all_reduce",
    "broadcast",
    "extract_model",
    "fabric",
    "load_published",
    "publish",
    "read_tokens",
    "to_plain",
]
