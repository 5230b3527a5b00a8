"""The namespace of Lightning that this module has been loaded for, and what the package takes from it.

Lightning is published twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, and the classes of one are unknown
to the other. So ``lightning_sharedemb.pytorch_lightning`` loads this folder and ``fabric`` a second time.
Their modules import each other relatively, and get Lightning from here alone.
"""

import logging
import sys
from typing import TYPE_CHECKING

_TESTED = ">=2.5,<2.7"

if TYPE_CHECKING or not __name__.startswith("lightning_sharedemb.pytorch_lightning."):
    import lightning.fabric as fabric
    import lightning.pytorch as pl

    REQUIREMENT = f"lightning{_TESTED}"
    PACKAGE, _PACKAGE_FOR_OTHER = "lightning_sharedemb", "lightning_sharedemb.pytorch_lightning"
    _OTHER_TRAINER, _OTHER_FABRIC = "pytorch_lightning", "lightning_fabric"
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pl

    REQUIREMENT = f"pytorch-lightning{_TESTED}"
    PACKAGE, _PACKAGE_FOR_OTHER = "lightning_sharedemb.pytorch_lightning", "lightning_sharedemb"
    _OTHER_TRAINER, _OTHER_FABRIC = "lightning.pytorch", "lightning.fabric"

CombinedLoader = pl.utilities.CombinedLoader
LRSchedulerConfig = pl.utilities.types.LRSchedulerConfig
RunningStage = pl.trainer.states.RunningStage
TrainerFn = pl.trainer.states.TrainerFn
move_data_to_device = fabric.utilities.move_data_to_device
rank_zero_info = pl.utilities.rank_zero_info
rank_zero_warn = pl.utilities.rank_zero_warn
reset_seed = fabric.utilities.seed.reset_seed
sized_len = fabric.utilities.data.sized_len

log = logging.getLogger(f"{pl.__name__}.sharedemb")
"""For what any rank may say. It follows the level and the handlers of Lightning's own log."""


def is_lightnings_own(part: object) -> bool:
    """Of a plugin, or of one of its methods."""
    return getattr(part, "__module__", "").startswith((f"{pl.__name__}.", f"{fabric.__name__}."))


def admit_strategy(ours: type) -> None:
    """Any other Trainer or Fabric would call it an invalid name. Now that goes on, and gets our error instead."""
    for name in (pl.__name__, fabric.__name__, _OTHER_TRAINER, _OTHER_FABRIC):
        if (strategies := sys.modules.get(f"{name}.strategies")) is not None:
            strategies.Strategy.register(ours)


def refuse_other_namespace(given: object, what: str, ours: str, of_fabric: bool = False) -> None:
    """Refuse an object of the other namespace. ``what`` says what it is, and ``ours`` names the class that got it."""
    own, other = (fabric, _OTHER_FABRIC) if of_fabric else (pl, _OTHER_TRAINER)
    if any(cls.__module__.startswith(f"{other}.") for cls in type(given).__mro__):
        raise TypeError(
            f"{what} comes from the `{other}` namespace, and this {ours} is the one for `{own.__name__}`. The two"
            f" cannot be mixed. Use `from {_PACKAGE_FOR_OTHER}{'.fabric' * of_fabric} import {ours}`."
        )
