"""Which models of a JointModule get a hook, and with which arguments."""

import inspect
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_sharedemb.joint.loaders import NoBatch
from lightning_sharedemb.joint.model import Member

_STAGES = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}
Routes = list[tuple[Member, tuple[Any, ...]]]


class PerModel(dict[str, Any]):
    """One value for each model, as opposed to a batch or an output that happens to be a dict."""


class Router:
    def __init__(self, run: Any) -> None:
        self.run = run
        self.outputs: dict[str, Any] = {}
        """What the models that ran the last training batch returned."""
        self._copies: tuple[Any, PerModel] = (None, PerModel())
        self._takes_index: dict[tuple[str, str], bool] = {}

    def route(self, hook: str, *args: Any) -> Routes:
        """For a hook of a LightningModule or a Callback, less a callback's first two arguments."""
        here = [member for member in self.run.members if member.here]
        stage = _STAGES.get(hook.split("_")[1]) if hook.startswith("on_") else None
        if stage and hook.endswith("_batch_start"):
            batch, index, *loader = args
            return [(m, (own, index, *_loader_index(m))) for m, own in self.batches(stage, batch, *loader)]
        if stage and hook.endswith("_batch_end"):
            outputs, batch, index, *loader = args
            outputs = PerModel(self.outputs) if stage == "train" else outputs
            found = self.batches(stage, batch, loader[0] if loader else 0, ended=True)
            return [(m, (_part(outputs, m), own, index, *_loader_index(m))) for m, own in found]
        if stage and stage != "train" and "_model_" not in hook:
            fed = {member for route in self.run.data.routes.get(stage, ()) for member in route.members}
            return [(member, args) for member in here if member in fed]
        if hook in ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"):
            return self._optimizing(hook, here, args)
        return [(member, args) for member in here]

    def batches(self, stage: str, batch: Any, loader: int = 0, ended: bool = False) -> Iterator[tuple[Member, Any]]:
        """The models that this batch is for, each with its part."""
        routes = self.run.data.routes[stage]
        if stage != "train":
            members = routes[loader].members
        else:
            members = list(dict.fromkeys(member for route in routes for member in route.members))
            turns = members[0].turns
            turn = turns and turns[self.run.trainer.global_step % len(turns)]
            members = [m for m in members if (m.name in self.outputs if ended else not turn or m.name == turn)]
            batch = PerModel(batch) if routes[0].keyed else batch
        members = [member for member in members if member.here]
        if len(members) > 1 and not isinstance(batch, PerModel | NoBatch | None):
            batch = self._one_each(batch, members)
        for member in members:
            own = _part(batch, member)
            if own is not None and not isinstance(own, NoBatch):
                member.batch, member.loader_index = own, routes[loader].number
                yield member, own

    def step(self, member: Member, hook: str, batch: Any, index: int) -> Any:
        if (member.name, hook) not in self._takes_index:
            method = getattr(member.module, hook)
            if "dataloader_iter" in inspect.signature(method).parameters:
                raise ValueError(
                    f"{member.name}.{hook} takes `dataloader_iter`. In a JointModule it must take a batch."
                )
            self._takes_index[member.name, hook] = is_param_in_hook_signature(method, "batch_idx", min_args=2)
        return member.call(hook, batch, *[index][: self._takes_index[member.name, hook]], *_loader_index(member))

    def _one_each(self, batch: Any, members: list[Member]) -> PerModel:
        """Models may change their batch in place, so all but the first get a copy."""
        if self._copies[0] is not batch:
            copies = {member.name: apply_to_collection(batch, Tensor, Tensor.clone) for member in members[1:]}
            self._copies = batch, PerModel({members[0].name: batch, **copies})
        return self._copies[1]

    def end_batch(self) -> None:
        self._copies = None, PerModel()
        for member in self.run.members:
            member.batch = member.loader_index = None

    def _optimizing(self, hook: str, here: list[Member], args: tuple[Any, ...]) -> Routes:
        if not self.run.trainer.lightning_module.automatic_optimization:
            return [(member, args) for member in here if member.depth]  # the one whose training_step is running
        had_loss = self.run.training.exchange.had_loss
        if hook.endswith("backward"):
            return [(member, args) for member in here if self.outputs.get(member.name)]
        zeroing = hook == "on_before_zero_grad"
        return [(member, (member.optimizers[0],)) for member in here if zeroing or member.name in had_loss]


def _part(value: Any, member: Member) -> Any:
    return value.get(member.name) if isinstance(value, PerModel) else value


def _loader_index(member: Member) -> tuple[int, ...]:
    return () if member.loader_index is None else (member.loader_index,)
