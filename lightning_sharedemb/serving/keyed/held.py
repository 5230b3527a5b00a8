"""Publishing and serving a keyed table."""

from contextlib import AbstractContextManager

import torch
from torch import nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.keyed.module import PLAIN_KEYS, KeyedEmbedding, options_of, plain_keys_of
from lightning_sharedemb.embedding.keyed.plain import PACKED_NAME, PlainKeys
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.serving.holders import HeldTable, ServedTensors
from lightning_sharedemb.serving.keyed.source import KeyedSource
from lightning_sharedemb.serving.manifest import Draw, TableEntry
from lightning_sharedemb.serving.retired import retire
from lightning_sharedemb.serving.sources import PartSource
from lightning_sharedemb.table import whole
from lightning_sharedemb.table.keyed.state import ALL_NAMES
from lightning_sharedemb.weight.packed import PackedRows


class HeldKeyed(HeldTable):
    """When it is served, it has plain keys."""

    has_keys = True
    module: KeyedEmbedding

    @override
    def hidden(self) -> AbstractContextManager[None]:
        return whole.saving()

    @override
    def state_names(self) -> set[str]:
        return {name.removesuffix("weight") + each for name in self.holders for each in (*ALL_NAMES, PACKED_NAME)}

    @override
    def source(self, bits: int | None) -> PartSource:
        plain = plain_keys_of(self.module)
        if plain is None:
            table = self.module.weight.table
            table.store.flush()
            shard = table.store.own(table.number)
            control, seed, keys, rows = table.store.control, table.seed, shard.stored.keys(), shard.rows
        elif plain.rows.bits is None:
            control, seed, keys, rows = Control(), plain.seed, plain.keys, plain.rows.values
        else:
            raise self._is_served_already()
        first_values = Draw(seed, options_of(self.module).init_std)
        entry = TableEntry(tuple(self.holders), self._encoding(rows.dtype, bits), False, {}, first_values)
        return KeyedSource(entry, control, keys, rows)

    @override
    def served(self) -> ServedTensors | None:
        plain = plain_keys_of(self.module)
        if plain is None or any(plain_keys_of(holder.module) is not plain for holder in self.holders.values()):
            return None
        return ServedTensors(plain.rows.values, plain.keys)

    @override
    def serve(self, entry: TableEntry, tensors: ServedTensors) -> None:
        assert entry.first_values is not None and tensors.keys is not None
        like = torch.empty(0, entry.rows.width, dtype=self.weight.dtype, device=self.device)
        rows = PackedRows(tensors.rows, entry.rows.width, entry.rows.bits, like)
        options = options_of(self.module)._replace(init_std=entry.first_values.init_std)
        plain = PlainKeys(options, entry.first_values.seed, tensors.keys, rows, entry.rows.trained_dtype)
        self.weight = nn.Parameter(like, requires_grad=False)
        for module, attribute in self.holders.values():
            old, weight = plain_keys_of(module), torch_compat.own_parameters(module)[attribute]
            if old is not plain:
                for tensor in [weight] if old is None else [old.keys, old.rows.values, old.levels]:
                    retire(tensor)
                torch_compat.own_parameters(module)[attribute] = self.weight
                module.add_module(PLAIN_KEYS, plain)
