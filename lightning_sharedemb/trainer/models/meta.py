"""Give values to a model that was built on the ``meta`` device, without ever making a sharded table whole."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.table import allocation
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight import metadata
from lightning_sharedemb.weight.weight import TableWeight

from ..base.checks import check_memory
from .resets import Resets


def has_meta_tensors(root: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers()))


def materialize(root: Any, embeddings: Sequence[Embedding] = (), transport: Transport | None = None) -> None:
    """Shard the tables that are on meta, and initialise all that is. With a transport, every rank calls it."""
    resets = Resets(root)
    lost = resets.lost_writes() if transport is not None and not root.trainer.ckpt_path else {}
    if lost and not _has_on_fit_start(root):
        raise _lost(next(iter(lost)))
    if transport is not None and transport.control.size > 1:
        _shard([each for each in embeddings if each.why_whole is None and each.weight.is_meta], transport)
    control = transport.control if transport else Control()
    resets.run(control)
    if lost and root.trainer.state.fn == "fit" and all(0 in each.ranks for each in root.trainer.strategy.run.models):
        _check_after_on_fit_start(root, lost, control)


def _has_on_fit_start(root: Any) -> bool:
    """One of the user's, which may repeat an initialisation."""
    hooks = [each.on_fit_start for each in (*root.modules(), *root.trainer.callbacks) if hasattr(each, "on_fit_start")]
    packages = {str(getattr(hook, "func", hook).__module__).partition(".")[0] for hook in hooks}
    return bool(packages - {"lightning", "pytorch_lightning", "lightning_sharedemb"})


def _check_after_on_fit_start(root: Any, lost: Mapping[str, Tensor], control: Control) -> None:
    """On rank 0, it must change each tensor but the constant ones, which it may have given the same values again."""
    drawn = {name: each for name, each in lost.items() if (own := _own(each)).numel() and own.max() != own.min()}
    before = {name: fingerprint.of_values([_own(each)]) for name, each in drawn.items()}
    original, stack = root.on_fit_start, ExitStack()

    def on_fit_start() -> None:
        stack.close()
        original()
        same = [name for name, each in drawn.items() if fingerprint.of_values([_own(each)]) == before[name]]
        if same := control.broadcast(Point.FIRST_VALUES, same):
            raise _lost(same[0])

    stack.enter_context(patched(root, on_fit_start=on_fit_start))


def _own(tensor: Tensor) -> Tensor:
    return tensor.table.rows if isinstance(tensor, TableWeight) else tensor.detach()


def _lost(name: str) -> ValueError:
    return ValueError(
        f"The {name} was initialised on the meta device, which keeps no values. Move that initialisation to a"
        " reset_parameters method of the model, or repeat it in on_fit_start."
    )


def _shard(embeddings: Sequence[Embedding], transport: Transport) -> None:
    """Leave the tables as an earlier run would, with NaN in their rows."""
    control = transport.control
    alike: dict[tuple[int, torch.dtype], list[Table]] = {}
    shares = (math.ceil(each.weight.nbytes / control.size) for each in embeddings)
    check_memory(control, transport.storage_device, sum(shares))
    for embedding in embeddings:
        weight = embedding.weight
        torch_compat.replace_memory(weight, metadata.placeholder(weight.shape, weight.new_empty(0, device="cpu")))
        table = TableWeight.take_over(weight).table
        table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected)
        table.stays_sharded = True
        alike.setdefault((table.width, weight.dtype), []).append(table)
    for (_, dtype), tables in alike.items():
        allocation.keep_unset(tables, dtype, transport)
