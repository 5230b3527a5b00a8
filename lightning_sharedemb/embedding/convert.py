"""Lend embeddings to a run, and get them back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.module import SharedEmbedding, bag
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.patching import Forward, patched

M = TypeVar("M", bound=nn.Module)


@contextmanager
def claimed(embedding: Embedding, key: int, transport: Transport) -> Iterator[None]:
    """Put an embedding's weight under a run's control. Its modules stay the objects, and classes, that they were."""
    weight = TableWeight.take_over(embedding.weight)
    table = weight.table
    if table.shard is not None and table.world is not transport.world:
        raise RuntimeError(
            f"'{table.name}' is still sharded over {table.world.size} ranks. For a Trainer with others, build a new"
            " model and load a checkpoint, or first copy this one with `to_plain` on every rank."
        )
    if table.in_run:
        raise RuntimeError(f"'{table.name}' is in use by a run that has not ended. Call the model directly from there.")
    table.name, table.key, table.plain = embedding.name, key, embedding.plain
    table.transport, table.in_run = transport, True
    try:
        with ExitStack() as stack:
            for module in embedding.modules:
                if not isinstance(module, SharedEmbedding):
                    forward = Forward(module, partial(_same_weight, module, weight))
                    stack.enter_context(patched(module, forward=forward, local_rows=table.local_rows))
            yield
    finally:
        table.in_run, table.gradient = False, None
        if table.values is not None:  # the run ended before it allocated
            weight.become_whole(table.values)
        elif table.shard is None:
            table.transport = None
        elif transport.world.size == 1:
            weight.become_whole(table.rows)


def hand_back(weight: Tensor) -> None:
    """Make a plain embedding whole again after a run. Every rank calls it."""
    if isinstance(weight, TableWeight) and weight.table.plain and weight.table.shard is not None:
        weight.become_whole(weight.table.gather("the return"))


def to_plain(module: M) -> M:
    """A copy of ``module`` in which every table is a whole ``nn.Embedding``, for export and serving.

    While a table is sharded, every rank must call it. A copied ``SharedEmbedding`` keeps ``bag``, and a subclass of it
    stays that subclass.
    """
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        if isinstance(weight, TableWeight) and weight.sharded:
            whole = weight.table.gather("to_plain()").to(weight.device, weight.dtype)
            memo[id(weight)] = nn.Parameter(whole, weight.requires_grad)
    for part in module.modules():
        if isinstance(part, SharedEmbedding):
            memo.update({id(part.init): None, id(part.optimizer): None})
    result = copy.deepcopy(module, memo)
    for part in result.modules():
        if isinstance(part, EMBEDDINGS):
            if isinstance(part.weight, TableWeight):
                part.weight.materialize()
            if vars(part).pop("local_rows", None) is not None:
                del part.forward
        if type(part) is SharedEmbedding:
            del part.init, part.optimizer
            plain: nn.Embedding = part
            plain.__class__ = nn.Embedding
            vars(plain)["bag"] = partial(bag, plain)
    return result


def _same_weight(
    module: nn.Module, weight: TableWeight, original: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    if module.weight is not weight:
        raise RuntimeError(
            f"The weight of '{weight.table.name}' was replaced during the run, so it would no longer be trained."
            " Assign it before the run, or copy new values in with `weight.copy_` on every rank."
        )
    return original(*args, **kwargs)
