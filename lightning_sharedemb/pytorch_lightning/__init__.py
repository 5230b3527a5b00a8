"""Every public name of ``lightning_sharedemb``, for programs that import ``pytorch_lightning``.

Only the folder ``trainer`` depends on Lightning. Its files are loaded again as parts of this package, where
``trainer/base/framework.py`` gives them ``pytorch_lightning``. The other names are the same objects in both packages.
"""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path

from lightning_utilities.core import rank_zero

from lightning_sharedemb import (
    EmbeddingCollection,
    KeyedEmbedding,
    RowWiseAdagrad,
    SharedEmbedding,
    all_reduce,
    broadcast,
    load_published,
    publish,
    read_tokens,
    to_plain,
)
from lightning_sharedemb.pickles import open_old_paths

_spec = importlib.util.spec_from_file_location(f"{__name__}.trainer", Path(__file__).parents[1] / "trainer/__init__.py")
assert _spec is not None and _spec.loader is not None
trainer = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(trainer)

JointModule = importlib.import_module(".trainer.joint.module", __name__).JointModule
SharedEmbeddingStrategy = importlib.import_module(".trainer.strategy", __name__).SharedEmbeddingStrategy
StatisticsSync = importlib.import_module(".trainer.callbacks.statistics", __name__).StatisticsSync
extract_model = importlib.import_module(".trainer.joint.extraction", __name__).extract_model
open_old_paths(__name__, {"joint.module": JointModule, "strategy.statistics": StatisticsSync})

# Both namespaces report through the logger of the one that was imported last, which our parent may have changed.
rank_zero.log = logging.getLogger("pytorch_lightning.utilities.rank_zero")

__all__ = [
    "EmbeddingCollection",
    "JointModule",
    "KeyedEmbedding",
    "RowWiseAdagrad",
    "SharedEmbedding",
    "SharedEmbeddingStrategy",
    "StatisticsSync",
    "all_reduce",
    "broadcast",
    "extract_model",
    "load_published",
    "publish",
    "read_tokens",
    "to_plain",
]
