"""The gradients of all of a run's tables, with one vector for their norms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import Forms, GroupGradient
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Deliveries, Transport


class News(NamedTuple):
    """What the ranks tell each other at an exchange, if anything is out of the ordinary."""

    forms: dict[int, Forms]
    """By the number of the group."""
    renormalized: set[int]
    """The tables that have been read with ``max_norm``."""


class TableGradients:
    """The gradients of all of a run's tables. A vector with a number for each follows the order of ``tables``."""

    def __init__(self, groups: Sequence[TableGroup], transport: Transport, errors: DeviceErrors) -> None:
        self.tables = [table for group in groups for table in group.tables]
        self.squared_norms = torch.zeros(len(self.tables), dtype=torch.float64, device=transport.device)
        """Of the whole gradients, as the ranks last agreed on them."""
        self._gradients = [group.gradient for group in groups if group.gradient is not None]
        self._sizes = [len(group.tables) for group in groups]
        self._transport = transport
        self._errors = errors

    def expect_exchange(self, expected: bool) -> None:
        for gradient in self._gradients:
            gradient.outgoing.expect_exchange(expected and not gradient.at_batch_end)

    def scale_those_at_batch_end(self, scale: float) -> None:
        for gradient in self._gradients:
            if gradient.at_batch_end:
                gradient.outgoing.set_scale(scale)

    def exchange_early_with(self, exchange: Callable[[], None]) -> None:
        for gradient in self._gradients:
            gradient.exchange_early_with(exchange)

    def fall_behind(self) -> None:
        for gradient in self._gradients:
            gradient.is_behind = True

    def piled_up_scorings(self) -> set[tuple[int, int]]:
        """The tables, by group and number, whose notes from ``cross_entropy`` outweigh the gradient that they give."""
        piled_up = set()
        for group, gradient in enumerate(self._gradients):
            for table in gradient.outgoing.piled_up_scorings():
                piled_up.add((group, table))
        return piled_up

    def resolve_scorings(self, tables: set[tuple[int, int]]) -> None:
        """Every rank calls it, with what :meth:`piled_up_scorings` has given on any of them."""
        for group, table in sorted(tables):
            self._gradients[group].resolve_scorings(table)

    def prepare_exchange(self, at_batch_end: bool) -> News | None:
        forms = {}
        for number, gradient in self._due(at_batch_end):
            if some := gradient.prepare_exchange():
                forms[number] = some
        renormalized = max_norm.pending_among(self.tables)
        return News(forms, renormalized) if forms or renormalized else None

    def add_scorings(self, news: News | None) -> bool:
        """Let the owners compute what ``cross_entropy`` has noted, and return whether it has. Every rank calls it."""
        if news is None:
            return False
        were_scored = False
        for number in sorted(news.forms):
            if tables := news.forms[number].scored:
                self._gradients[number].add_scorings(tables)
                were_scored = True
        return were_scored

    def follow(self, news: News | None) -> None:
        """Act on what the ranks have told each other at an exchange. Every rank calls it."""
        if news is None:
            return
        for number in sorted(news.forms):
            self._gradients[number].follow(news.forms[number])
        max_norm.apply_pending(self.tables, news.renormalized)

    def take_outgoing(self, at_batch_end: bool) -> Deliveries:
        outgoing = {}
        for number, gradient in self._due(at_batch_end):
            if sums := gradient.outgoing.take():
                outgoing[number] = sums
        return outgoing

    def add(self, received: Deliveries) -> None:
        for number, sums in received.items():
            self._gradients[number].add(sums)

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
                gradient.remember_norms(norms.tolist())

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
                gradient.hide(True)
            yield
        finally:
            for gradient in self._gradients:
                gradient.hide(False)

    def _due(self, at_batch_end: bool) -> Iterator[tuple[int, GroupGradient]]:
        """The gradients that an exchange takes, with the numbers of their groups."""
        for number, gradient in enumerate(self._gradients):
            if at_batch_end or not gradient.at_batch_end:
                yield number, gradient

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
        seat = table.seated()
        if seat.group.gradient is not None:
            numbers.setdefault(seat.group.gradient, set()).add(seat.number)
    return numbers
