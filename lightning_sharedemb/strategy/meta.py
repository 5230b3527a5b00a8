"""Give values to a model that was built on the ``meta`` device, without ever making a sharded table whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding import allocation, metadata
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.embedding.errors import DeviceErrors
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.weight import TableWeight

from .checks import check_memory
from .resets import Resets


def has_meta_tensors(root: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers()))


def materialize(root: nn.Module, embeddings: Sequence[Embedding] = (), transport: Transport | None = None) -> None:
    """Shard the tables that are on meta, and initialise all that is. With a transport, every rank calls it."""
    resets = Resets(root)
    if transport is not None and not _may_get_other_values(root):
        resets.refuse_other_writes()
    if transport is not None and transport.control.size > 1:
        _shard([each for each in embeddings if each.why_whole is None and each.weight.is_meta], transport)
    resets.run(transport.control if transport else Control())


def _may_get_other_values(root: Any) -> bool:
    """Whether a checkpoint follows, or an ``on_fit_start`` of the user's, which may repeat an initialisation."""
    hooks = [each.on_fit_start for each in (*root.modules(), *root.trainer.callbacks) if hasattr(each, "on_fit_start")]
    packages = {str(hook.__module__).partition(".")[0] for hook in hooks}
    return bool(root.trainer.ckpt_path or packages - {"lightning", "pytorch_lightning", "lightning_sharedemb"})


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
        group = allocation.make_group(tables, dtype, False, transport, DeviceErrors(transport.device))
        group.store.memory.own.fill_(torch.nan)
        for number, table in enumerate(group.tables):
            table.become_sharded(group.seat(number), None)
            table.release()
