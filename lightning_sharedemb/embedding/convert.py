"""Copy a model with ordinary embeddings in place of its tables."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch import nn

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.embedding import outside_runs
from lightning_sharedemb.embedding.keyed.module import PLAIN_KEYS, KeyedEmbedding
from lightning_sharedemb.embedding.keyed.plain import PlainKeys
from lightning_sharedemb.embedding.module import SharedEmbedding, bag
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import whole
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.keyed.weight import KeyedWeight
from lightning_sharedemb.weight.weight import TableWeight

M = TypeVar("M", bound=nn.Module)


@overload
def to_plain(module: M, rank: None = None) -> M: ...


@overload
def to_plain(module: M, rank: int) -> M | None: ...


@never_compiled
def to_plain(module: M, rank: int | None = None) -> M | None:
    """A copy of ``module`` in which every table is a whole ``nn.Embedding``, for export and serving.

    While a table is sharded, every rank must call it. With a ``rank``, only that one builds the copy, and the others
    get ``None``. A copied ``SharedEmbedding`` keeps ``bag``, and a subclass of it stays that subclass. A
    ``KeyedEmbedding`` stays one, which has all its keys in ordinary tensors.
    """
    if fsdp.is_in(module):
        raise TypeError(
            "to_plain cannot copy layers that are under FSDP. Save a checkpoint, and load it into the model without"
            " `fully_shard`."
        )
    weights = [weight for weight in module.parameters() if isinstance(weight, TableWeight) and weight.sharded]
    control = max((weight.table.control for weight in weights), key=lambda each: each.size, default=Control())
    with control.together():
        is_receiver = _is_receiver(rank, control)
        control.share_models(Point.TO_PLAIN)
        memo: dict[int, Any] = {}
        for weight in weights:
            if isinstance(weight, KeyedWeight):
                continue
            is_spread = weight.table.control.size > 1
            if is_spread or is_receiver:
                blocks = whole.blocks(weight.table, Point.TO_PLAIN)
                rows = blocks.gather(rank if is_spread else None, weight.table.store.dtype)
                if rows is not None:
                    memo[id(weight)] = nn.Parameter(rows.to(weight.device, weight.dtype), weight.requires_grad)
        result = _plain_copy(module, memo) if is_receiver else None
        if rank is not None:  # the others answer from here while a keyed table is read
            control.barrier(Point.TO_PLAIN)
    return result


def _is_receiver(rank: int | None, control: Control) -> bool:
    """Tables that are whole again no longer know their ranks, but the process group does."""
    if rank is None:
        return True
    own, size = control.rank, control.size
    if size == 1 and dist.is_available() and dist.is_initialized():
        own, size = dist.get_rank(), dist.get_world_size()
    if isinstance(rank, bool) or rank not in range(size):
        raise ValueError(f"to_plain got rank={rank!r}, and the ranks are 0 to {size - 1}. Name one, or leave it out.")
    named = set(control.gather(Point.TO_PLAIN, rank))
    if len(named) > 1:
        raise ValueError(f"The ranks give to_plain different ranks, {sorted(named)}. Give all the same.")
    return own == rank


@torch.inference_mode(False)
def _plain_copy(module: M, memo: dict[int, Any]) -> M:
    """``memo`` has the whole weights, by the ``id`` of those that they replace."""
    keyed = {id(weight): weight for weight in module.parameters() if isinstance(weight, KeyedWeight)}
    plain_keys = {}
    for key, weight in keyed.items():
        memo[key] = nn.Parameter(weight.new_empty(weight.shape), weight.requires_grad)
        plain_keys[memo[key]] = PlainKeys.of_table(weight.table, memo[key])
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, SharedEmbedding):
                stack.enter_context(patched(part, init=None, optimizer=None))
            elif isinstance(part, KeyedEmbedding):
                stack.enter_context(patched(part, optimizer=None))
        result = copy.deepcopy(module, memo)
    for part in list(result.modules()):
        if isinstance(part, KeyedEmbedding) and part.weight in plain_keys:
            part.add_module(PLAIN_KEYS, plain_keys[part.weight])
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            _detach_from_run(part)
        if type(part) is SharedEmbedding:
            _turn_into_embedding(part)
    return result


def _detach_from_run(module: nn.Embedding | nn.EmbeddingBag) -> None:
    """Give a copied module an ordinary weight, and take away what a run has added to the original."""
    if isinstance(module.weight, TableWeight):
        module.weight.materialize()
    vars(module).pop("local_rows", None)


def _turn_into_embedding(module: SharedEmbedding) -> None:
    """Change its class to ``nn.Embedding``. Of our methods it keeps ``bag``."""
    del module.init, module.optimizer, module.may_be_sparse, module.growable, module.row_precision
    outside_runs.lift(module)
    plain: nn.Embedding = module
    plain.__class__ = nn.Embedding
    vars(plain)["bag"] = partial(bag, plain)
