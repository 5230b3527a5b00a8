"""Lend embeddings to a run, and get them back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding import graph
from lightning_sharedemb.embedding.discovery import OWN_EMBEDDINGS, Embedding, has_own_forward
from lightning_sharedemb.embedding.features import Input
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.keyed.weight import KeyedWeight
from lightning_sharedemb.embedding.lookup import look_up_one
from lightning_sharedemb.embedding.module import SharedEmbedding, bag, is_plain_lookup
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.views import contents
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.patching import Forward, patched

M = TypeVar("M", bound=nn.Module)


@contextmanager
def claimed(embedding: Embedding, control: Control) -> Iterator[Table]:
    """Put an embedding's weight under a run's control. Its modules stay the objects, and classes, that they were."""
    weight = TableWeight.take_over(embedding.weight)
    table = weight.table
    table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected)
    try:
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
        if (whole := table.release()) is not None:
            weight.become_whole(whole)


def hand_back(weight: Tensor) -> None:
    """Make a plain embedding whole again after a run. Every rank calls it."""
    if isinstance(weight, TableWeight) and weight.table.plain and weight.sharded and not weight.table.stays_sharded:
        contents.before_change([weight.table])
        weight.become_whole(weight.table.gather(Point.RETURN))


def to_plain(module: M) -> M:
    """A copy of ``module`` in which every table is a whole ``nn.Embedding``, for export and serving.

    While a table is sharded, every rank must call it. A copied ``SharedEmbedding`` keeps ``bag``, and a subclass of it
    stays that subclass. A ``KeyedEmbedding`` has no plain form, so its copy is one that has all keys in this process.
    """
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        if isinstance(weight, TableWeight) and weight.sharded and not isinstance(weight, KeyedWeight):
            whole = weight.table.gather(Point.TO_PLAIN).to(weight.device, weight.dtype)
            memo[id(weight)] = nn.Parameter(whole, weight.requires_grad)
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, SharedEmbedding):
                stack.enter_context(patched(part, init=None, optimizer=None))
            elif isinstance(part, KeyedEmbedding):
                stack.enter_context(patched(part, optimizer=None))
        result = copy.deepcopy(module, memo)
    for part in result.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            if isinstance(part.weight, TableWeight):
                part.weight.materialize()
            vars(part).pop("local_rows", None)
            if getattr(part.forward, "func", None) is type(part).forward:  # what a run's own `forward` is copied as
                del part.forward
        if type(part) is SharedEmbedding:
            del part.init, part.optimizer
            vars(part).pop("growable", None)
            plain: nn.Embedding = part
            plain.__class__ = nn.Embedding
            vars(plain)["bag"] = partial(bag, plain)
    return result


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
