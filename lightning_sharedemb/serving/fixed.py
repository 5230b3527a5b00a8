"""Publishing and serving a table that has a row for each id."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding import outside_runs
from lightning_sharedemb.embedding.module import SharedEmbedding, nearest
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.serving.holders import HeldTable, ServedTensors
from lightning_sharedemb.serving.manifest import TableEntry
from lightning_sharedemb.serving.retired import retire
from lightning_sharedemb.serving.sources import FixedSource, PartSource
from lightning_sharedemb.store.precision import check_range
from lightning_sharedemb.table import whole
from lightning_sharedemb.transport.row_map import RowMap
from lightning_sharedemb.weight.packed import PackedRows, PackedWeight
from lightning_sharedemb.weight.weight import TableWeight

_PACKED = "packed_rows"
"""The submodule that brings packed rows into a model, so that they move and are exported with it."""


class HeldFixed(HeldTable):
    """When it is served, its weight is an ordinary parameter, or else stands for packed rows."""

    has_keys = False

    @override
    @contextmanager
    def hidden(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, attribute in set(self.holders.values()):
                if attribute in torch_compat.own_parameters(module):
                    stack.enter_context(torch_compat.without_parameter(module, attribute))
            yield

    @override
    def state_names(self) -> set[str]:
        return {name.removesuffix(holder.attribute) + f"{_PACKED}.values" for name, holder in self.holders.items()}

    @override
    def source(self, bits: int | None) -> PartSource:
        weight = self.weight
        if isinstance(weight, PackedWeight):
            if weight.rows.bits is not None:
                raise self._is_served_already()
            weight = weight.rows.values
        storage_dtype = getattr(self.module, "storage_dtype", None)
        if isinstance(weight, TableWeight) and weight.sharded:
            table = weight.table
            shard = whole.blocks(table, Point.PUBLISH).local
            control, row_map, all_rows = table.control, table.row_map, table.store.whole(table.number)
        else:
            shard = all_rows = weight.detach()
            control, row_map = Control(), RowMap(len(shard))
            check_range(shard, storage_dtype, self.name)
        rows = self._encoding(storage_dtype or shard.dtype, bits)
        indices = {name: getattr(holder.module, "padding_idx", None) for name, holder in self.holders.items()}
        padding = {name: int(index) for name, index in indices.items() if index is not None}
        entry = TableEntry(tuple(self.holders), rows, self.growable, padding, None)
        return FixedSource(entry, control, row_map, shard, all_rows)

    @override
    def served(self) -> ServedTensors | None:
        weight = self.weight
        if isinstance(weight, TableWeight) or any(holder.weight is not weight for holder in self.holders.values()):
            return None
        return ServedTensors(weight.rows.values if isinstance(weight, PackedWeight) else weight, None)

    @override
    def serve(self, entry: TableEntry, tensors: ServedTensors) -> None:
        """With ``max_norm``, torch's lookup would change an ordinary parameter, which then differs from the folder."""
        rows, like = tensors.rows, torch.empty(0, dtype=self.weight.dtype, device=self.device)
        has_limit = any(getattr(holder.module, "max_norm", None) is not None for holder in self.holders.values())
        packed = None
        if rows.dtype != like.dtype or has_limit:
            packed = PackedRows(rows, entry.rows.width, entry.rows.bits, like)
        old = {id(holder.weight): holder.weight for holder in self.holders.values()}
        for module, _ in self.holders.values():
            if isinstance(module, SharedEmbedding):
                outside_runs.lift(module)
        self.weight = _parameter_of(rows, self.weight) if packed is None else PackedWeight(packed)
        for weight in old.values():
            if weight is not self.weight:
                retire(weight.rows.values if isinstance(weight, PackedWeight) else weight)
        for name, (module, attribute) in self.holders.items():
            parameters, modules = torch_compat.own_parameters(module), torch_compat.own_modules(module)
            (vars(module) if packed is None else parameters).pop(attribute, None)
            (parameters if packed is None else vars(module))[attribute] = self.weight
            if isinstance(module, nn.Linear):
                module.out_features = len(rows)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                if module.num_embeddings != len(rows) and module.padding_idx is not None:  # It may be the last row.
                    module.padding_idx = entry.padding.get(name, module.padding_idx)
                module.num_embeddings = len(rows)
                modules.pop(_PACKED, None)
                if packed is not None:
                    modules[_PACKED] = packed
                if not hasattr(module, "nearest"):
                    vars(module)["nearest"] = partial(nearest, module)


def _parameter_of(rows: Tensor, old: Tensor) -> Tensor:
    """The ``old`` one if it can take the rows, so that whatever else holds it follows."""
    if isinstance(old, TableWeight):
        old.become_whole(rows)
    elif type(old) is nn.Parameter and not (old.is_meta or old.is_inference()):
        old.data = rows
    else:
        return nn.Parameter(rows, requires_grad=False)
    return old.requires_grad_(False)
