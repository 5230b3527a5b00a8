"""The state that ``fabric.save`` writes and ``fabric.load`` restores."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharedemb.files import paths
from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.optim.state import load_state
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import entries
from lightning_sharedemb.runs.checks import have_nan
from lightning_sharedemb.runs.sampling import sampler_of
from lightning_sharedemb.transport import fsdp

from ..trainer.loaders.position import is_stateful
from .run import LoopRun


def unwrap(original: Callable[[Any], Any], given: Any) -> Any:
    """Fabric copies each state dict in a state without its metadata, in which a 16-bit table keeps its rounding."""
    result = original(given)
    for name, value in given.items() if isinstance(given, dict) else ():
        if isinstance(value, OrderedDict):
            vars(result[name]).update(vars(value))
    return result


def meet_to_save(run: LoopRun, path: Any) -> None:
    """While an error is being handled, the others learn of it first, and only a whole step replaces a file."""
    control, driver, error = run.control, run.last_driver, sys.exception()
    if error is not None:
        control.waiting.report(error)
    flaw = None
    if driver is not None and driver.holds_half_a_step:
        flaw = "An optimizer's step has failed halfway, so some weights have changed and others have not."
    elif error is not None and not (driver and driver.steps) and control.rank == 0 and _exists(path):
        flaw = "The loop has failed before its first step, so its models may be untrained or only partly restored."
    elif error is not None and any(any(have_nan(model).values()) for model in run.models.values()):
        flaw = "The loop has failed with NaN in a weight or a buffer."
    if flaw := next(filter(None, control.gather(Point.FABRIC_SAVE, flaw)), None):
        raise RuntimeError(f"{flaw} Nothing was saved. Resume from an earlier checkpoint.")


def complete(checkpoint: dict[str, Any], state: Mapping[str, Any], run: LoopRun) -> None:
    """Add what the objects of ``state`` leave out: a table's rounding, and the other ranks' places in a loader."""
    for name, value in state.items():
        added = None
        if isinstance(value, nn.Module) and name in checkpoint:
            entries.complete(part := {"state_dict": checkpoint[name]}, value)
            checkpoint[name], added = part["state_dict"], part.get(KEY)
        elif isinstance(value, DataLoader) and is_stateful(value):
            places = run.control.gather(Point.FABRIC_SAVE, checkpoint[name])
            added = {"places": places, "epoch": int(getattr(sampler_of(value), "epoch", 0))}
        if added:
            checkpoint[KEY] = {"entries": {**checkpoint.get(KEY, {}).get("entries", {}), name: added}}


def restore(checkpoint: dict[str, Any], state: dict[str, Any], strict: bool, run: LoopRun) -> None:
    """Take the entries of ``state`` out of the checkpoint. Models come first, since optimizer state follows keys."""
    added = checkpoint.pop(KEY, {}).get("entries", {})
    for name in sorted(
        state.keys() & checkpoint.keys(), key=lambda key: (not isinstance(state[key], nn.Module), str(key))
    ):
        value, saved = state[name], checkpoint.pop(name)
        if isinstance(value, DataLoader) and is_stateful(value):
            _restore_place(value, added.get(name, {"places": [saved], "epoch": 0}), run)
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            restore_one(value, saved, strict, run, added.get(name, {}))
        else:
            state[name] = saved


def restore_one(value: Any, saved: dict[str, Any], strict: bool, run: LoopRun, added: Mapping[str, Any]) -> None:
    driver = run.last_driver
    if isinstance(value, nn.Module):
        with fsdp.loading(value):
            value.load_state_dict(entries.without_aliases_of_grown(saved, value), strict=strict)
        entries.restore_rounding({"state_dict": saved, KEY: added}, value)
    elif isinstance(value, Optimizer) and driver and (managed := driver.optimizers.find(value)):
        driver.follow_changes()
        load_state(managed, saved, run.control.rank, driver.dense.is_held_here)
    else:
        value.load_state_dict(saved)


def _restore_place(loader: Any, added: Mapping[str, Any], run: LoopRun) -> None:
    if len(added["places"]) != run.control.size:
        raise ValueError(
            f"The checkpoint has a loader's place for {len(added['places'])} ranks, and this run has"
            f" {run.control.size}. Resume on as many, or leave the loader out of the state to start its epoch again."
        )
    loader.load_state_dict(added["places"][run.control.rank])
    if isinstance(sampler := sampler_of(loader), DistributedSampler):
        sampler.set_epoch(added["epoch"])


def _exists(path: Any) -> bool:
    filesystem, name = paths.resolve(path)
    return filesystem.exists(name)
