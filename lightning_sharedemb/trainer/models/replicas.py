"""Keep each rank's copy of a model's parameters and buffers equal to that of its first rank."""

from collections.abc import Collection

from torch import Tensor, nn

from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.buffers import common_buffers
from lightning_sharedemb.sync.values import equalize

from ..base.framework import move_data_to_device
from .model import Models


def equalize_weights(models: Models, sharded: Collection[Tensor]) -> None:
    """On every rank, those that do not run the model too."""
    seen = set(sharded)
    for model in models:
        control = model.control
        idle = tuple(rank for rank in control.everyone if rank not in model.ranks)
        buffers = common_buffers(control, model.module, control.everyone, model.ranks[0], idle, sparse=True)
        values = [value for value in (*model.module.parameters(), *buffers) if value not in seen]
        seen.update(values)
        equalize(control, Point.WEIGHTS, values, model.ranks[0], control.everyone)


def equalize_buffers(models: Models) -> None:
    """On the ranks that run each model."""
    for model in models:
        if model.runs_here:
            buffers = common_buffers(model.control, model.module, model.ranks)
            equalize(model.control, Point.BUFFERS, buffers, model.ranks[0], model.ranks)


def copy_buffers_to_absent(models: Models) -> None:
    """From each model's first rank that had a batch, to those that had none."""
    for model in models:
        if model.absent and model.runs_here:
            control, source = model.control, model.present[0]
            buffers = common_buffers(control, model.module, model.ranks, source, model.absent)
            if control.rank in model.present:  # the others that had a batch keep their own values
                buffers = [buffer.detach().clone() for buffer in buffers]
            equalize(control, Point.BUFFERS, buffers, source, model.ranks)


def copy_extra_state(models: Models) -> None:
    """To the ranks that do not run each model."""
    for model in models:
        parts = [part for part in model.module.modules() if type(part).get_extra_state is not nn.Module.get_extra_state]
        states = []
        if model.control.rank == model.ranks[0]:
            states = move_data_to_device([part.get_extra_state() for part in parts], "cpu")
        states = model.control.broadcast(Point.EXTRA_STATE, states, model.ranks[0])
        if not model.runs_here:
            for part, state in zip(parts, states):
                part.set_extra_state(state)
