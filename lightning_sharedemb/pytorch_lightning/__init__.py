"""Every public name of ``lightning_sharedemb``, for programs that import ``pytorch_lightning`` or ``lightning_fabric``.

Only the folders ``trainer`` and ``fabric`` depend on Lightning. They are loaded again as parts of this package, where
``trainer/base/framework.py`` gives them those namespaces. The other names are the same objects in both packages.
"""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType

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


def _load_again(folder: str) -> ModuleType:
    path = Path(__file__).parents[1] / folder / "__init__.py"
    spec = importlib.util.spec_from_file_location(f"{__name__}.{folder}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


trainer = _load_again("trainer")
fabric = _load_again("fabric")
JointModule = importlib.import_module(".trainer.joint.module", __name__).JointModule
SharedEmbeddingStrategy = importlib.import_module(".trainer.strategy", __name__).SharedEmbeddingStrategy
StatisticsSync = importlib.import_module(".trainer.callbacks.statistics", __name__).StatisticsSync
TableMonitor = importlib.import_module(".trainer.callbacks.monitor", __name__).TableMonitor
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
