"""Lend embeddings to a run, and get them back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, overload

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharedemb.base.patching import Forward, patched
from lightning_sharedemb.embedding import outside_runs
from lightning_sharedemb.embedding.discovery import OWN_EMBEDDINGS, Embedding, has_own_forward
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding, bag, is_plain_lookup
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import graph, whole
from lightning_sharedemb.table.features import Input
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.keyed.weight import KeyedWeight
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.weight import TableWeight

M = TypeVar("M", bound=nn.Module)


@contextmanager
def claimed(embedding: Embedding, control: Control) -> Iterator[Table]:
    """Put an embedding's weight under a run's control. Its modules stay the objects, and classes, that they were."""
    precision = embedding.share_precision()
    weight = TableWeight.take_over(embedding.weight)
    table = weight.table
    table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected, precision)
    table.lazy = embedding.lazy
    guarded = [module for module in embedding.modules if isinstance(module, SharedEmbedding)]
    try:
        for each in guarded:
            outside_runs.lift(each)
        with ExitStack() as stack:
            stack.enter_context(graph.collecting(table, weight))
            for module in embedding.modules:
                if not isinstance(module, OWN_EMBEDDINGS):
                    around = partial(_forward, module, weight, has_own_forward(module))
                    stack.enter_context(patched(module, forward=Forward(module, around)))
                    vars(module)["local_rows"] = table.local_rows
                    stack.callback(delattr, module, "local_rows")
            yield table
    finally:
        if (rows := table.release()) is not None:
            weight.become_whole(rows)
        for each in guarded:
            outside_runs.guard(each)


def hand_back(weight: Tensor) -> None:
    """Make a plain embedding whole again after a run. Every rank calls it."""
    if not isinstance(weight, TableWeight):
        return
    table = weight.table
    if table.plain and weight.sharded and not table.stays_sharded:
        storage.before_change([table])
        weight.become_whole(whole.gather(table, Point.RETURN))


@overload
def to_plain(module: M, rank: None = None) -> M: ...


@overload
def to_plain(module: M, rank: int) -> M | None: ...


def to_plain(module: M, rank: int | None = None) -> M | None:
    """A copy of ``module`` in which every table is a whole ``nn.Embedding``, for export and serving.

    While a table is sharded, every rank must call it. With a ``rank``, only that one builds the copy, and the others
    get ``None``. A copied ``SharedEmbedding`` keeps ``bag``, and a subclass of it stays that subclass. A
    ``KeyedEmbedding`` has no plain form, so its copy is one that has all keys in this process.
    """
    weights = [weight for weight in module.parameters() if isinstance(weight, TableWeight) and weight.sharded]
    control = max((weight.table.control for weight in weights), key=lambda each: each.size, default=Control())
    with control.together():
        is_receiver = _is_receiver(rank, control)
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


def _plain_copy(module: M, memo: dict[int, Any]) -> M:
    """``memo`` has the whole weights, by the ``id`` of those that they replace."""
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, SharedEmbedding):
                stack.enter_context(patched(part, init=None, optimizer=None))
            elif isinstance(part, KeyedEmbedding):
                stack.enter_context(patched(part, optimizer=None))
        result = copy.deepcopy(module, memo)
    for part in result.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            _detach_from_run(part)
        if type(part) is SharedEmbedding:
            _turn_into_embedding(part)
    return result


def _detach_from_run(module: nn.Embedding | nn.EmbeddingBag) -> None:
    """Give a copied module an ordinary weight, and take away what :func:`claimed` has added to the original."""
    if isinstance(module.weight, TableWeight):
        module.weight.materialize()
    vars(module).pop("local_rows", None)
    if getattr(module.forward, "func", None) is type(module).forward:  # what a run's own `forward` is copied as
        del module.forward


def _turn_into_embedding(module: SharedEmbedding) -> None:
    """Change its class to ``nn.Embedding``. Of our methods it keeps ``bag``. It is sparse only if it was lazy."""
    module.sparse = module.sparse and module.lazy
    del module.init, module.optimizer, module.lazy, module.growable, module.row_precision
    outside_runs.lift(module)
    plain: nn.Embedding = module
    plain.__class__ = nn.Embedding
    vars(plain)["bag"] = partial(bag, plain)


def _forward(
    module: nn.Embedding | nn.EmbeddingBag,
    weight: TableWeight,
    is_own: bool,
    original: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """A plain module's ``forward`` during a run. The usual calls skip torch's dispatch, which would end here too."""
    is_usual = not (is_own or kwargs) and len(args) == 1 and is_plain_lookup(module)
    if not is_usual or module.weight is not weight or weight.table.first_values is not None:
        return original(*args, **kwargs)
    mode = module.mode if isinstance(module, nn.EmbeddingBag) else None
    return look_up_one(weight.feature(module.padding_idx, mode), Input(args[0]))
