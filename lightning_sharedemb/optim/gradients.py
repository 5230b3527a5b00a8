"""The gradients of all of a run's tables, with one vector for their norms."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Deliveries, Transport


class UnusualTables(NamedTuple):
    """The tables, by their place in the run, that an exchange must do more for than to add up sums."""

    dense: set[int]
    """The gradient would be dense in one process."""
    whole: set[int]
    """User code has gathered or assigned the gradient."""
    scored: set[int]
    """``cross_entropy`` has scored samples against it."""
    renormalized: set[int]
    """It has been read with ``max_norm``."""

    def merge(self, other: "UnusualTables") -> "UnusualTables":
        return UnusualTables(*[ours | theirs for ours, theirs in zip(self, other)])


class RunGradients:
    """The gradients of all of a run's tables. A vector with a number for each follows the order of ``tables``."""

    def __init__(
        self, groups: Mapping[TableGroup, Sequence[Table]], transport: Transport, errors: DeviceErrors
    ) -> None:
        self.tables = [table for tables in groups.values() for table in tables]
        self.squared_norms = torch.zeros(len(self.tables), dtype=torch.float64, device=transport.device)
        """Of the whole gradients, as the ranks last agreed on them."""
        self._gradients = [group.gradient for group in groups if group.gradient is not None]
        self._sizes = [len(tables) for tables in groups.values()]
        self._first_places = list(accumulate(self._sizes, initial=0))
        self._by_place = [(each, table) for each, size in zip(self._gradients, self._sizes) for table in range(size)]
        """Each table's gradient, and its number there."""
        self._transport = transport
        self._errors = errors

    def expect_exchange(self, expected: bool) -> None:
        for gradient in self._gradients:
            gradient.outgoing.leaves_soon = expected and not gradient.at_batch_end

    def scale_those_at_batch_end(self, scale: float) -> None:
        for gradient in self._gradients:
            if gradient.at_batch_end:
                gradient.outgoing.scale = scale

    def exchange_early_with(self, exchange: Callable[[], None]) -> None:
        for gradient in self._gradients:
            gradient.exchange_early = exchange

    def fall_behind(self) -> None:
        for gradient in self._gradients:
            gradient.is_behind = True

    def piled_up_scorings(self) -> set[int]:
        """The places of the tables whose scorings outweigh the gradient that they give."""
        groups = zip(self._gradients, self._first_places)
        return {first + table for gradient, first in groups for table in gradient.outgoing.piled_up_scorings()}

    def resolve_scorings(self, places: set[int]) -> None:
        """Every rank calls it, with what :meth:`piled_up_scorings` has given on any of them."""
        for gradient, table in self._at(places):
            gradient.resolve_scorings(table)

    # An exchange, in this order

    def take_outgoing(self, at_batch_end: bool) -> tuple[Deliveries, UnusualTables | None]:
        """This rank's sums, and what it must tell the others."""
        outgoing = {}
        unusual = UnusualTables(set(), set(), set(), max_norm.pending_among(self.tables))
        for number, (gradient, first) in enumerate(zip(self._gradients, self._first_places)):
            if gradient.at_batch_end and not at_batch_end:
                continue
            gradient.is_behind = False
            whole = gradient.resend_whole()
            if whole or gradient.outgoing.dense:  # a scored table is dense too
                unusual.whole.update(first + table for table in whole)
                unusual.dense.update(first + table for table in gradient.outgoing.dense)
                unusual.scored.update(first + table for table in gradient.outgoing.scored_tables())
                gradient.outgoing.dense = set()
            if sums := gradient.outgoing.take():
                outgoing[number] = sums
        return outgoing, unusual if any(unusual) else None

    def add_scorings(self, places: set[int]) -> None:
        """Let the owners compute the gradient of what ``cross_entropy`` has scored. Every rank calls it."""
        for gradient, table in self._at(places):
            gradient.add_scorings(table)

    def add(self, received: Deliveries) -> None:
        for number, sums in received.items():
            self._gradients[number].add(sums)

    def follow(self, unusual: UnusualTables) -> None:
        """Give each gradient the form that it had on any rank, and apply ``max_norm``. Every rank calls it."""
        for gradient, table in self._at(unusual.dense):
            gradient.mark_dense(table)
        for gradient, table in self._at(unusual.whole):
            gradient.make_whole(table)
        max_norm.apply_pending(self.tables, unusual.renormalized)

    # Norms and clipping

    def own_squared_norms(self) -> Tensor:
        """Of this rank's rows."""
        if not self._gradients:
            return self.squared_norms
        own = [gradient.squared_norms() for gradient in self._gradients]
        return own[0] if len(own) == 1 else torch.cat(own)

    def agree_on_norms(self, has_met: bool = False) -> None:
        """Every rank calls it. Afterwards they have met, even if there are no tables."""
        if not self._gradients:
            self._transport.control.barrier(Point.NORMS)
            return
        self.squared_norms = self._transport.add_up(Point.NORMS, self.own_squared_norms(), has_met)

    def take_norms(self, squared_norms: Tensor) -> None:
        """The sum of the ranks' own, if another meeting has carried them."""
        self.squared_norms = squared_norms

    def show_norms(self) -> None:
        """Let ``weight.grad.norm()`` give the agreed norms, on ranks that cannot meet the others for them."""
        if self._gradients:
            for gradient, norms in zip(self._gradients, self.squared_norms.cpu().split(self._sizes)):
                gradient.agreed_norms = norms.tolist()

    def refuse_not_finite(self) -> None:
        if self._gradients:
            self._errors.checked(self._not_finite, self._transport.device, kernels.check_finite, self.squared_norms)

    def overflow(self, tables: Iterable[Table]) -> Tensor:
        """Whether the gradient of any of ``tables`` was not finite."""
        arrived = [table for table in tables if table.has_gradient]
        return (self.mask(arrived) & ~self.squared_norms.isfinite()).any()

    def mask(self, tables: Iterable[Table]) -> Tensor:
        chosen = set(tables)
        return constant(tuple([table in chosen for table in self.tables]), torch.bool, self._transport.device)

    def scale(self, tables: Sequence[Table], factor: Tensor) -> None:
        """``factor`` is a scalar, or has a number for every table of the run."""
        self._edit(Tensor.mul_, tables, torch.where(self.mask(tables), factor.to(self._transport.device), 1))

    def clamp(self, tables: Sequence[Table], limit: float) -> None:
        limits = torch.full_like(self.squared_norms, torch.inf).masked_fill_(self.mask(tables), limit)
        self._edit(lambda values, most: values.clamp_(-most, most), tables, limits)

    def clear(self, tables: Iterable[Table]) -> None:
        for gradient, numbers in by_group(tables).items():
            gradient.clear(numbers)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """In the block, the tables show no gradient."""
        try:
            for gradient in self._gradients:
                gradient.is_hidden = True
            yield
        finally:
            for gradient in self._gradients:
                gradient.is_hidden = False

    def _at(self, places: set[int]) -> list[tuple[GroupGradient, int]]:
        return [self._by_place[place] for place in sorted(places)]

    def _edit(self, operation: Callable[[Tensor, Tensor], object], tables: Sequence[Table], numbers: Tensor) -> None:
        if chosen := by_group(tables):
            for gradient, own_numbers in zip(self._gradients, numbers.split(self._sizes)):
                if gradient in chosen:
                    gradient.edit(operation, own_numbers, chosen[gradient])

    def _not_finite(self, place: int, _: int) -> Exception:
        return RuntimeError(
            f"The gradient of '{self.tables[place].name}' is not finite. The table was not changed.\n"
            "Look for NaN or infinity in the loss and the data, or lower the learning rate."
        )


def by_group(tables: Iterable[Table]) -> dict[GroupGradient, set[int]]:
    """The tables' numbers, under the gradient of their group."""
    numbers: dict[GroupGradient, set[int]] = {}
    for table in tables:
        if (gradient := table.gradient) is not None:
            numbers.setdefault(gradient, set()).add(table.number)
    return numbers
