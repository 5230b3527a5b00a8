"""The sums of several groups, laid out for one all-to-all of addresses and one of values."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.transport.all_to_all import Transfer
from lightning_sharedemb.transport.transport import RowSums, Transport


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
    """The exchange of some parts of one dtype. It allocates when it is made, and sends in :meth:`run`."""

    def __init__(self, transport: Transport, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._addresses = _Stream(transport, parts, of_values=False)
        self._values = _Stream(transport, parts, of_values=True)

    def run(self) -> None:
        self._addresses.run()
        self._values.run()

    def arrived(self) -> Iterator[tuple[int, RowSums]]:
        """The sums for this rank, each with the number of its group."""
        for (part, addresses), (_, values) in zip(self._addresses.arrived(), self._values.arrived()):
            yield part.group, RowSums(addresses, values.view(-1, part.width), part.tables)


class _Stream:
    """One all-to-all of a shipment: its addresses or its values, as one vector in the order of the owners."""

    def __init__(self, transport: Transport, parts: Sequence[Part], of_values: bool) -> None:
        control = transport.control
        self._control = control
        self._parts = parts
        self._arriving: list[list[int]] = [[] for _ in control.everyone]
        """The elements that each rank sends here, by part."""
        self._kept: list[tuple[Part, Tensor]] = []
        """What this rank has for itself, if that does not travel."""
        vectors: list[tuple[Part, Tensor, list[int]]] = []  # each with its elements for each owner
        sent = [0] * control.size
        most = 0
        for part in parts:
            per_row = part.width if of_values else 1
            most += part.most * per_row
            for sender, rows in enumerate(part.received):
                self._arriving[sender].append(rows * per_row)
            for sums in part.own:
                vector = sums.values.view(-1) if of_values else sums.addresses
                sizes = [rows * per_row for rows in sums.counts or ()]
                vectors.append((part, vector, sizes))
                for owner in control.everyone:
                    sent[owner] += sizes[owner]

        if len(vectors) == 1:  # it is in the order of the owners already
            _, self._flat, _ = vectors[0]
        else:
            split_vectors = []
            for part, vector, sizes in vectors:
                by_owner = vector.split(sizes)
                split_vectors.append(by_owner)
                self._kept.append((part, by_owner[control.rank]))
            sent[control.rank] = 0
            self._arriving[control.rank] = [0] * len(parts)
            self._flat = transport.outbox((sum(sent),), parts[0].dtype if of_values else torch.int64)
            leaving: list[Tensor] = []
            for owner, slices in enumerate(zip(*split_vectors)):
                if owner != control.rank:
                    leaving.extend(slices)
            if leaving:
                torch.cat(leaving, out=self._flat)
        self._transfer = Transfer(self._flat, sent, [sum(sizes) for sizes in self._arriving], most)

    def run(self) -> None:
        self._transfer.run(self._control, self._flat)

    def arrived(self) -> list[tuple[Part, Tensor]]:
        """Each sender's vector for each part, in the order of the senders."""
        result = self._transfer.result
        if len(self._parts) == 1 and not self._kept:
            return [(self._parts[0], result)]
        vectors = result.split(list(chain.from_iterable(self._arriving)))
        found = list(zip(cycle(self._parts), vectors))
        before = self._control.rank * len(self._parts)
        return [*found[:before], *self._kept, *found[before:]]
