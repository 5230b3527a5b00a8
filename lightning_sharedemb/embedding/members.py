"""How a collection reads each of its tables: together with the others, or by calling its module."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharedemb import kernels
from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding, can_trace, has_sparse_gradient, is_plain_lookup
from lightning_sharedemb.kernels.arguments import BagRange, IdRange
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.table.errors import DeviceErrors, is_asynchronous
from lightning_sharedemb.table.features import Feature, Input, bad_id, bad_offsets, check_offsets
from lightning_sharedemb.weight.functional import pool_rows
from lightning_sharedemb.weight.weight import TableWeight

AnyEmbedding = nn.Embedding | nn.EmbeddingBag | KeyedEmbedding
Name = str | int
"""A feature's key in a mapping, or its place in a list."""

_KNOWN_FORWARDS = (nn.Embedding.forward, nn.EmbeddingBag.forward, SharedEmbedding.forward, KeyedEmbedding.forward)


def can_be_traced(table: nn.Module) -> bool:
    """Whether a compiler can keep a collection's lookups in this table in its graph."""
    is_ours = isinstance(table, SharedEmbedding | KeyedEmbedding) or hasattr(table, "local_rows")
    return not is_ours or can_trace(table)


def sharded_feature(name: Name, table: AnyEmbedding, mode: str | None) -> Feature | None:
    """The feature, if its table is sharded and a call of its module would do no more than read rows."""
    weight = torch_compat.own_parameters(table).get("weight")
    if isinstance(weight, TableWeight) and weight.table.first_values is None and _only_reads_rows(table):
        if torch.compiler.is_dynamo_compiling():
            return weight.feature(table.padding_idx, mode, name)
        return weight.bound(table.padding_idx, mode, name).feature
    return None


def call(name: Name, table: AnyEmbedding, mode: str | None, given: Input) -> Tensor:
    """Read a feature through torch, whose own errors do not say which feature was at fault."""
    if torch.compiler.is_compiling():
        return _call(table, mode, given)
    if isinstance(table, KeyedEmbedding):
        if given.ids.is_cpu:
            check_offsets(given, f"the feature {name!r}")
        return _call(table, mode, given)
    if is_asynchronous(given.ids.device):  # where torch's error would end the process's use of the GPU
        return _call(table, mode, _checked(name, table, given))
    check_offsets(given, f"the feature {name!r}")
    try:
        return _call(table, mode, given)
    except (IndexError, RuntimeError):
        _checked(name, table, given)
        raise


def raise_for_all_ranks() -> None:
    """A report of bad input holds back only this rank's update, so with other ranks it cannot wait for the next step.

    It costs nothing after a lookup on NCCL, which has just read the record.
    """
    if not torch.compiler.is_compiling() and DeviceErrors.postponing and Control.active and Control.active.size > 1:
        DeviceErrors.postponing.raise_reported()


def _only_reads_rows(table: AnyEmbedding) -> bool:
    if "forward" in vars(table):
        return False
    return type(table).forward in _KNOWN_FORWARDS and is_plain_lookup(table) and not torch_compat.has_call_hooks(table)


def _call(table: AnyEmbedding, mode: str | None, given: Input) -> Tensor:
    ids, offsets, weights, _ = given
    if mode is None:
        return table(ids)
    if isinstance(table, nn.EmbeddingBag):
        return table(ids, offsets, weights)
    if _only_reads_rows(table) and mode != "max" and not isinstance(table, KeyedEmbedding):  # torch has no sparse "max"
        options: dict[str, Any] = {"offsets": offsets, "per_sample_weights": weights, "mode": mode}
        sparse = has_sparse_gradient(table)
        return F.embedding_bag(ids, table.weight, padding_idx=table.padding_idx, sparse=sparse, **options)
    return pool_rows(table(ids), given, mode, table.padding_idx)


def _checked(name: Name, table: nn.Embedding | nn.EmbeddingBag, given: Input) -> Input:
    """Check on the device. Since the error may come later, bad ids and offsets are replaced by harmless ones."""
    ids, offsets, weights, include_last_offset = given
    where = f"the feature {name!r}"
    count = int(table.num_embeddings)
    n = ids.numel()
    errors = DeviceErrors.postponing or DeviceErrors(ids.device)

    def explain_id(item: int, value: int) -> Exception:
        return bad_id(where, value, count, is_sharded=False)

    def explain_offsets(item: int, value: int) -> Exception:
        return bad_offsets(where, n)

    id_range = IdRange(end=1, table_rows=count, start=0, padding=-1)
    flat = ids.long().contiguous().view(-1)
    rows = errors.checked(explain_id, ids.device, kernels.locate, flat, (id_range,))
    if offsets is not None and len(offsets) > include_last_offset:
        bags = len(offsets) - include_last_offset
        bag_range = BagRange(first_bag=0, bags=bags, first_id=0, ids=n, first_offset=0, offsets=len(offsets))
        arguments = rows.clone(), offsets.long().contiguous(), (bag_range,)
        errors.checked(explain_offsets, ids.device, kernels.bound_bags, *arguments)
        offsets = F.pad(offsets[1:].clamp(0, n).cummax(0).values, (1, 0))
    return Input(rows.clamp_(min=0).view_as(ids), offsets, weights, include_last_offset)
