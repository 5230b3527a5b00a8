"""Every name of Lightning Fabric that this folder uses and that it does not document as stable."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_sharedemb.base.required import refuse_missing

from ..trainer.base.framework import REQUIREMENT, fabric
from ..trainer.base.private import Attribute, check_found, find, find_place, missing_attributes

ModuleWrapper = find("wrappers._FabricModule", fabric)
OptimizerWrapper = find("wrappers._FabricOptimizer", fabric)
LoaderWrapper = find("wrappers._FabricDataLoader", fabric)
SyncControl = find("strategies.strategy._BackwardSyncControl", fabric)
ScriptLauncher = find("strategies.launchers.subprocess_script._SubprocessScriptLauncher", fabric)
ProcessLauncher = find("strategies.launchers.multiprocessing._MultiProcessingLauncher", fabric)
convert_state = find("strategies.Strategy._convert_stateful_objects_in_state", fabric)
check_keys = find("strategies.strategy._validate_keys_for_strict_loading", fabric)
set_world_ranks = find("strategies.DDPStrategy._set_world_ranks", fabric)

SET_UP_LOADER = find_place("Fabric._setup_dataloader", fabric)
UNWRAP = find_place("fabric._unwrap_objects", fabric)
MOVE_MODEL = find_place("Fabric._move_model_to_device", fabric)
_, CHOOSE_SAMPLER = find_place("Fabric._get_distributed_sampler", fabric)
check_found()

launcher = Attribute(fabric.strategies.Strategy, "_launcher")
sync_control = Attribute(fabric.strategies.Strategy, "_backward_sync_control")
given_checkpoint_io = Attribute(fabric.strategies.Strategy, "_checkpoint_io")
backend = Attribute(fabric.strategies.DDPStrategy, "_process_group_backend")
strategy_of = Attribute(ModuleWrapper, "_strategy")
inner_loader = Attribute(LoaderWrapper, "_dataloader")
next_epoch = Attribute(LoaderWrapper, "_num_iter_calls")


def check_attributes(strategy: object) -> None:
    """Refuse a Lightning whose objects lack something that a loop would need."""
    refuse_missing(
        fabric, missing_attributes([strategy, LoaderWrapper(DataLoader(TensorDataset(torch.empty(0))))]), REQUIREMENT
    )
