"""The namespace of Lightning that this module has been loaded for, and what the package takes from it.

Lightning is published twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, and the classes of one are unknown
to the other. So ``lightning_sharedemb.pytorch_lightning`` loads this folder a second time, under its own name.
Its modules import each other relatively, and get Lightning from here alone.
"""

import logging
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torchmetrics

from lightning_sharedemb.base.required import missing_from_module, missing_from_object, refuse_missing

from . import lightning_names

if TYPE_CHECKING or not __name__.startswith("lightning_sharedemb.pytorch_lightning."):
    import lightning.fabric as fabric
    import lightning.pytorch as pl

    REQUIREMENT = f"lightning{lightning_names.TESTED}"
    _OTHER, _PACKAGE_FOR_OTHER = "pytorch_lightning", "lightning_sharedemb.pytorch_lightning"
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pl

    REQUIREMENT = f"pytorch-lightning{lightning_names.TESTED}"
    _OTHER, _PACKAGE_FOR_OTHER = "lightning.pytorch", "lightning_sharedemb"

refuse_missing(pl, missing_from_module(pl, lightning_names.OF_LIGHTNING), REQUIREMENT)
_missing_from_metrics = missing_from_object(torchmetrics.SumMetric(), "Metric", lightning_names.OF_A_METRIC)
refuse_missing(torchmetrics, _missing_from_metrics, "torchmetrics>=1.6,<2")

ClosureResult = pl.loops.optimization.automatic.ClosureResult
CombinedLoader = pl.utilities.CombinedLoader
LightningOptimizer = pl.core.optimizer.LightningOptimizer
LRSchedulerConfig = pl.utilities.types.LRSchedulerConfig
ManualResult = pl.loops.optimization.manual.ManualResult
RunningStage = pl.trainer.states.RunningStage
TrainerFn = pl.trainer.states.TrainerFn
is_overridden = pl.utilities.model_helpers.is_overridden
is_param_in_hook_signature = pl.utilities.signature_utils.is_param_in_hook_signature
move_data_to_device = fabric.utilities.move_data_to_device
rank_zero_info = pl.utilities.rank_zero_info
rank_zero_warn = pl.utilities.rank_zero_warn
reset_seed = fabric.utilities.seed.reset_seed
sized_len = fabric.utilities.data.sized_len

log = logging.getLogger(f"{pl.__name__}.sharedemb")
"""For what any rank may say. It follows the level and the handlers of Lightning's own log."""


def other_namespace() -> ModuleType | None:
    """If the program has imported it."""
    return sys.modules.get(_OTHER)


def refuse_other_namespace(given: object, what: str, ours: str) -> None:
    """Refuse an object of the other namespace. ``what`` says what it is, and ``ours`` names the class that got it."""
    if any(cls.__module__.startswith(f"{_OTHER}.") for cls in type(given).__mro__):
        raise TypeError(
            f"{what} comes from the `{_OTHER}` namespace, and this {ours} is the one for `{pl.__name__}`. The two"
            f" cannot be mixed. Use `from {_PACKAGE_FOR_OTHER} import {ours}`."
        )
