"""The transport for any ranks: rows and gradients travel by ``all_to_all_single``, on gloo or NCCL alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks import groups
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport.all_to_all import (
    Announcement,
    Flight,
    allocating,
    announce,
    find_sizes,
    start_all_to_all,
)
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.server import Server
from lightning_sharedemb.transport.shipment import Part, pack
from lightning_sharedemb.transport.transport import (
    Answer,
    Deliveries,
    Request,
    RowMemory,
    RowSums,
    Served,
    Transport,
    as_one,
)

_Key = tuple[torch.dtype, int, int, tuple[int, ...]]
"""The dtype of a group's sums, its number, its width and the shape of an address."""
_Manifest = tuple[dict[_Key, Announcement], dict[int, frozenset[int]]]
"""How many rows the ranks have for each other, and the tables that each group's sums are the gradient of."""


class _Delivery(NamedTuple):
    """Sums that have set out. What is ``received`` has its values once the ``flights`` have ended."""

    sent: Deliveries
    received: dict[int, list[RowSums]]
    flights: list[Flight]

    def is_of(self, outgoing: Deliveries) -> bool:
        """Sums are never changed in place on their way out."""
        if outgoing.keys() != self.sent.keys():
            return False
        return all(list(map(id, some)) == list(map(id, outgoing[group])) for group, some in self.sent.items())

    def wait(self, control: Control) -> None:
        try:
            for flight in self.flights:
                flight.wait(control)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        for flight in self.flights:
            groups.abandon(flight.group, flight.work)


class Collective(Transport):
    """The transport in which each rank keeps its rows on its own device, and sends them to the ranks that ask."""

    overlaps_backward = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("collective", control, device)
        self.sums_on_device = _sums_on(device)
        self._server = Server.of(control)
        self._ahead: _Delivery | None = None

    @override
    def allocate(self, height: int, width: int, dtype: torch.dtype) -> RowMemory:
        return RowMemory(buffers.allocate((height, width), dtype, self.device))

    @override
    def serve(self, store: Served) -> int:
        key = self._server.new_key()
        self._server.stores[key] = store
        return key

    @override
    def fetch(self, requests: Sequence[Request]) -> list[Tensor]:
        return self._server.fetch(requests)

    @override
    def ask_owners(self, store: Served, answer: Answer, questions: Sequence[Message]) -> list[Message]:
        return self._server.ask(store, answer, questions)

    @override
    def deliver(self, where: Where, outgoing: Deliveries, header: Any) -> tuple[Deliveries, Any]:
        """All groups travel together: one exchange of counts, and one of addresses and of values for each dtype."""
        control, ahead, self._ahead = self.control, self._ahead, None
        counts, manifest = self._describe(outgoing)
        has_changed = ahead is None or not ahead.is_of(outgoing)
        with control.uninterrupted():
            manifest, has_changed, header = control.combine(where, (manifest, has_changed, header))
            if ahead is not None:
                with control.committed():
                    ahead.wait(control)
                if not has_changed:
                    return ahead.received, header
            return self._send(outgoing, counts, manifest, waits=True).received, header

    @override
    def send_ahead(self, outgoing: Deliveries) -> None:
        if self._abandon not in self.control.waiting.on_failure:
            self.control.waiting.on_failure.append(self._abandon)
        if self._ahead is None:
            counts, manifest = self._describe(outgoing)
            with self.control.uninterrupted():
                are_all_here, manifest = self.control.try_to_combine(Point.SUMS_AHEAD, manifest)
                if are_all_here:
                    self._ahead = self._send(outgoing, counts, manifest, waits=False)

    @override
    def close(self) -> None:
        self._abandon(False)
        if self._abandon in self.control.waiting.on_failure:
            self.control.waiting.on_failure.remove(self._abandon)

    @override
    def average(self, vectors: Sequence[Tensor], ranks: Ranks) -> None:
        with as_one(vectors) as flat:
            self.control.run(Point.DENSE_SUM, dist.all_reduce, flat.div_(len(ranks)), ranks=ranks)

    @override
    def add_up(self, where: Where, vector: Tensor, has_met: bool = False) -> Tensor:
        if not self.sums_on_device:
            return super().add_up(where, vector)
        total = vector.clone()
        commitment = self.control.committed() if has_met else self.control.announced(where)
        with commitment:
            self.control.run(where, dist.all_reduce, total)
        return total

    def _describe(self, outgoing: Deliveries) -> tuple[dict[_Key, list[int]], _Manifest]:
        """This rank's count of rows for each owner, and what it tells the others."""
        counts, announced, tables = {}, {}, {}
        for group, some in outgoing.items():
            if some:
                key = some[0].values.dtype, group, some[0].values.shape[1], tuple(some[0].addresses.shape[1:])
                counts[key] = list(map(sum, zip(*[sums.counts or () for sums in some])))
                announced[key] = announce(self.control, counts[key])
                tables[group] = frozenset().union(*[sums.tables for sums in some])
        return counts, (announced, tables)

    def _send(self, outgoing: Deliveries, counts: dict[_Key, list[int]], manifest: _Manifest, waits: bool) -> _Delivery:
        """All ranks have just merged their manifests."""
        control, (announced, tables) = self.control, manifest
        delivery = _Delivery({group: list(some) for group, some in outgoing.items()}, {}, [])
        if not announced:
            return delivery
        addresses: dict[torch.dtype, dict[int, Part]] = {}
        values: dict[torch.dtype, dict[int, Part]] = {}
        size = 0
        for (dtype, group, width, shape), sizes in find_sizes(control, announced, counts).items():
            some = outgoing.get(group, ())
            addresses.setdefault(dtype, {})[group] = Part(shape, sizes, [(s.addresses, s.counts) for s in some])
            values.setdefault(dtype, {})[group] = Part((width,), sizes, [(s.values, s.counts) for s in some])
            size += sizes.most * width
        shipments = []
        with allocating(control, "sums", size) as sending:
            for dtype in values:
                of_addresses = pack(control.rank, list(addresses[dtype].values()), torch.int64, self.device)
                of_values = pack(control.rank, list(values[dtype].values()), dtype, self.device)
                shipments += [of_addresses, of_values]
                for group, *arrived in zip(values[dtype], of_addresses.arrived, of_values.arrived):
                    delivery.received[group] = [RowSums(at, sums, tables[group]) for at, sums in zip(*arrived)]
            with sending:
                for source, target, sizes, _ in shipments:
                    if flight := start_all_to_all(control, source, target, sizes):
                        delivery.flights.append(flight)
                if waits:
                    delivery.wait(control)
        return delivery

    def _abandon(self, _: bool) -> None:
        """After a failure, or at the end of the run. What all ranks have started ends by itself."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.abandon()


def _sums_on(device: torch.device) -> bool:
    return device.type != "cpu"
