"""The sums of several groups, laid out for one all-to-all of addresses and one of values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.distributed.all_to_all import Transfer
from lightning_sharedemb.distributed.transport import RowSums, Transport


class Part(NamedTuple):
    """One group's sums of one dtype."""

    group: int
    width: int
    dtype: torch.dtype
    tables: frozenset[int]
    """Those that any rank has a gradient for."""
    most: int
    """The most rows between any two ranks."""
    own: Sequence[RowSums]
    received: list[int]
    """The rows that each rank has for this one."""


class Shipment:
    """It allocates when it is made. The parts have one dtype."""

    def __init__(self, transport: Transport, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._addresses = _Stream(transport, parts, of_values=False)
        self._values = _Stream(transport, parts, of_values=True)

    def run(self) -> None:
        self._addresses.run()
        self._values.run()

    def arrived(self) -> Iterator[tuple[int, RowSums]]:
        """With the number of their group."""
        for (part, addresses), (_, values) in zip(self._addresses.arrived(), self._values.arrived()):
            yield part.group, RowSums(addresses, values.view(-1, part.width), part.tables)


class _Stream:
    """The addresses or the values, in the order of the owners."""

    def __init__(self, transport: Transport, parts: Sequence[Part], of_values: bool) -> None:
        self._control, self._parts = transport.control, parts
        rank, everyone = transport.control.rank, transport.control.everyone
        units = [part.width if of_values else 1 for part in parts]
        self._sizes = [[part.received[other] * unit for part, unit in zip(parts, units)] for other in everyone]
        vectors, splits = [], []
        for part, unit in zip(parts, units):
            for sums in part.own:
                vectors.append((part, sums.values.view(-1) if of_values else sums.addresses))
                splits.append([count * unit for count in sums.counts or ()])
        sent = [sum(split[owner] for split in splits) for owner in everyone]
        self._kept: list[tuple[Part, Tensor]] = []
        if len(vectors) == 1:  # it is in the order of the owners already
            self._flat = vectors[0][1]
        else:
            pieces = [vector.split(split) for (_, vector), split in zip(vectors, splits)]
            self._kept = [(part, some[rank]) for (part, _), some in zip(vectors, pieces)]
            sent[rank], self._sizes[rank] = 0, [0] * len(parts)
            self._flat = transport.outbox((sum(sent),), parts[0].dtype if of_values else torch.int64)
            if leaving := [some[owner] for owner in everyone if owner != rank for some in pieces]:
                torch.cat(leaving, out=self._flat)
        most = sum(part.most * unit for part, unit in zip(parts, units))
        self._transfer = Transfer(self._flat, sent, [sum(sizes) for sizes in self._sizes], most)

    def run(self) -> None:
        self._transfer.run(self._control, self._flat)

    def arrived(self) -> list[tuple[Part, Tensor]]:
        """In the order of the senders."""
        result = self._transfer.result
        if len(self._parts) == 1 and not self._kept:
            return [(self._parts[0], result)]
        pieces = result.split([size for sizes in self._sizes for size in sizes])
        found = list(zip([*self._parts] * len(self._sizes), pieces))
        before = self._control.rank * len(self._parts)
        return [*found[:before], *self._kept, *found[before:]]
