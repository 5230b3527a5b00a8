"""Every public name of ``lightning_sharedemb``, for programs that import ``pytorch_lightning``.

Only the folders ``joint`` and ``strategy`` depend on Lightning. Their files are loaded again as parts of this package,
where ``joint/framework.py`` gives them ``pytorch_lightning``. The other names are the same objects in both packages.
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
    read_tokens,
    to_plain,
)


def _load_again(folder: str) -> None:
    """Make a folder of the parent package a subpackage of this one too."""
    path = Path(__file__).parents[1] / folder / "__init__.py"
    spec = importlib.util.spec_from_file_location(f"{__name__}.{folder}", path)
    assert spec is not None and spec.loader is not None
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = globals()[folder] = package
    spec.loader.exec_module(package)


_load_again("joint")
_load_again("strategy")

JointModule = importlib.import_module(".joint.module", __name__).JointModule
SharedEmbeddingStrategy = importlib.import_module(".strategy.strategy", __name__).SharedEmbeddingStrategy
StatisticsSync = importlib.import_module(".strategy.statistics", __name__).StatisticsSync
extract_model = importlib.import_module(".joint.extraction", __name__).extract_model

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
    "read_tokens",
    "to_plain",
]
