"""The transport for any ranks: rows and gradients travel by ``all_to_all_single``, on gloo or NCCL alike."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.transport.all_to_all import all_to_all, allocating, announce, find_sizes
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


class Collective(Transport):
    """The transport in which each rank keeps its rows on its own device, and sends them to the ranks that ask."""

    overlaps_backward = True

    def __init__(self, control: Control, device: torch.device) -> None:
        super().__init__("collective", control, device)
        self.sums_on_device = _sums_on(device)
        self._server = Server.of(control)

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
        control = self.control
        counts, announced, tables = {}, {}, {}
        for group, some in outgoing.items():
            if some:
                key = some[0].values.dtype, group, some[0].values.shape[1]
                counts[key] = list(map(sum, zip(*[sums.counts or () for sums in some])))
                announced[key] = announce(control, counts[key])
                tables[group] = frozenset().union(*[sums.tables for sums in some])
        with control.uninterrupted():
            announced, tables, header = control.combine(where, (announced, tables, header))
            if not announced:
                return {}, header
            addresses: dict[torch.dtype, dict[int, Part]] = {}
            values: dict[torch.dtype, dict[int, Part]] = {}
            size = 0
            for (dtype, group, width), sizes in find_sizes(control, announced, counts).items():
                some = outgoing.get(group, ())
                addresses.setdefault(dtype, {})[group] = Part((), sizes, [(s.addresses, s.counts) for s in some])
                values.setdefault(dtype, {})[group] = Part((width,), sizes, [(s.values, s.counts) for s in some])
                size += sizes.most * width
            shipments, received = [], {}
            with allocating(control, "sums", size) as sending:
                for dtype in values:
                    of_addresses = pack(control.rank, list(addresses[dtype].values()), torch.int64, self.device)
                    of_values = pack(control.rank, list(values[dtype].values()), dtype, self.device)
                    shipments += [of_addresses, of_values]
                    for group, *arrived in zip(values[dtype], of_addresses.arrived, of_values.arrived):
                        received[group] = [RowSums(at, sums, tables[group]) for at, sums in zip(*arrived)]
                with sending:
                    for source, target, sizes, _ in shipments:
                        all_to_all(control, source, target, sizes)
        return received, header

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


def _sums_on(device: torch.device) -> bool:
    return device.type != "cpu"
