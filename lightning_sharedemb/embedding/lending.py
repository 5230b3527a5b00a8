"""Lend embeddings to a run, and get them back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from lightning_sharedemb.embedding import outside_runs
from lightning_sharedemb.embedding.discovery import OWN_EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import graph, whole
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.weight import TableWeight


@contextmanager
def claimed(embedding: Embedding, control: Control) -> Iterator[Table]:
    """Put an embedding's weight under a run's control. Its modules stay the objects, and classes, that they were."""
    precision = embedding.share_precision()
    weight = TableWeight.take_over(embedding.weight)
    table = weight.table
    table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected, precision)
    table.lazy = embedding.lazy
    weight.show_rows()
    guarded = [module for module in embedding.modules if isinstance(module, SharedEmbedding)]
    try:
        for each in guarded:
            outside_runs.lift(each)
        with ExitStack() as stack:
            stack.enter_context(graph.collecting(table, weight))
            for module in embedding.modules:
                if not isinstance(module, OWN_EMBEDDINGS):
                    vars(module)["local_rows"] = table.local_rows
                    stack.callback(delattr, module, "local_rows")
            yield table
    finally:
        if (rows := table.release()) is not None:
            weight.become_whole(rows)
        else:
            weight.show_rows()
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


def refuse_lost_tie(table: Table, root: nn.Module) -> None:
    """Before training: whether ``weight.data = x`` was meant to share memory with another of the model's tensors."""
    assert table.assigned is not None
    memory, others = table.assigned(), []
    if isinstance(memory, Table):
        others = [] if memory is table else [memory.name]
    elif memory is not None:
        tensors = (*root.named_parameters(), *root.named_buffers())
        plain = [(name, each) for name, each in tensors if type(each) in (Tensor, nn.Parameter) and not each.is_sparse]
        others = [name for name, each in plain if each.untyped_storage() is memory]
    if others:
        raise RuntimeError(
            f"`.data` of '{table.name}' was assigned from '{others[0]}'. In torch that ties the two, but a sharded"
            " table shares no memory, so training would part them. To tie them, give both layers the same parameter"
            " before the run. To copy the values, use `copy_`."
        )
    table.assigned = None
