"""The gradients of all of a run's tables, with one vector for their norms."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_sharedemb import kernels
from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import GroupGradient, UnusualTables
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Deliveries, Transport

T = TypeVar("T")


class RunGradients:
    """The gradients of all of a run's tables. A vector with a number for each follows the order of ``tables``."""

    def __init__(
        self, groups: Mapping[TableGroup, Sequence[Table]], transport: Transport, errors: DeviceErrors
    ) -> None:
        self.tables = [table for tables in groups.values() for table in tables]
        self.squared_norms = torch.zeros(len(self.tables), dtype=torch.float64, device=transport.device)
        """Of the whole gradients, as the ranks last agreed on them. A lone rank takes them only if it needs them."""
        self.groups = [group.gradient for group in groups if group.gradient is not None]
        """The gradient of each. Between ranks, a group is given by its place here."""
        self._sizes = [len(tables) for tables in groups.values()]
        self._explanations = [partial(_not_finite, tables) for tables in groups.values()]
        self._transport = transport
        self._errors = errors

    def any_unsent(self) -> bool:
        """Whether this rank has a gradient that the next exchange would take."""
        return not all(gradient.at_batch_end or gradient.outgoing.is_empty for gradient in self.groups)

    def scale_those_at_batch_end(self, scale: float) -> None:
        for gradient in self.groups:
            if gradient.at_batch_end:
                gradient.outgoing.scale = scale

    def piled_up_scorings(self) -> set[tuple[int, int]]:
        """The group and number of each table whose scorings outweigh the gradient that they give."""
        return {(place, table) for place, each in enumerate(self.groups) for table in each.outgoing.piled_up_scorings()}

    def resolve_scorings(self, piled_up: set[tuple[int, int]]) -> None:
        """Every rank calls it, with what :meth:`piled_up_scorings` has given on any of them."""
        for place, table in sorted(piled_up):
            self.groups[place].resolve_scorings(table)

    def take_outgoing(self, at_batch_end: bool) -> tuple[Deliveries, dict[int, UnusualTables]]:
        """This rank's sums for an exchange, and what it must tell the others."""
        outgoing, told = {}, {}
        for place, gradient in enumerate(self.groups):
            if at_batch_end or not gradient.at_batch_end:
                sums, unusual = gradient.take_outgoing()
                if sums:
                    outgoing[place] = sums
                if unusual:
                    told[place] = unusual
        return outgoing, told

    # Norms and clipping

    def own_squared_norms(self) -> Tensor:
        """Of this rank's rows."""
        own = [gradient.squared_norms() for gradient in self.groups] or [self.squared_norms]
        return own[0] if len(own) == 1 else torch.cat(own)

    def add_up(self, own: Tensor, has_met: bool = False) -> Tensor:
        """Every rank calls it with its own squared norms. Afterwards they have met, even if there are no tables."""
        if self.groups:
            return self._transport.add_up(Point.NORMS, own, has_met)
        self._transport.control.barrier(Point.NORMS)
        return own

    def norm_over_ranks(self, own: Sequence[Tensor], order: float) -> Tensor:
        """Of the tensors that all ranks pass, taken as one vector."""
        control = self._transport.control
        norms = self.squared_norms.new_zeros(control.size)
        norms[control.rank] = torch.nn.utils.get_total_norm([each for each in own if each.numel()], order)
        return torch.linalg.vector_norm(self._transport.add_up(Point.NORMS, norms), order)

    def agree_on_norms(self) -> None:
        """Of the gradients as they are now. Every rank calls it."""
        self.squared_norms = self.add_up(self.own_squared_norms())

    def show_norms(self) -> None:
        """Let ``weight.grad.norm()`` give the agreed norms, on ranks that cannot meet the others for them."""
        if self.groups:
            for gradient, norms in zip(self.groups, self.squared_norms.cpu().sqrt().split(self._sizes)):
                gradient.agreed_norms = dict(enumerate(norms.tolist()))

    def known_squared_norms(self, tables: Iterable[Table]) -> Tensor:
        """For ranks that cannot meet the others. Those of the other tables are zero."""
        norms = {table: table.gradient.known_norm(table.number) for table in tables if table.gradient}
        return self.squared_norms.new_tensor([norms.get(table, 0) ** 2 for table in self.tables])

    def refuse_not_finite(self) -> None:
        if self.groups:
            explain = partial(_not_finite, self.tables)
            self._errors.checked(explain, self._transport.device, kernels.check_finite, self.squared_norms)

    def refuse_own_not_finite(self) -> None:
        """For a lone rank, which needs no norms for that."""
        for gradient, explain in zip(self.groups, self._explanations):
            self._errors.checked(explain, self._transport.device, gradient.check_finite)

    def overflow(self, tables: Iterable[Table]) -> Tensor:
        """Whether the gradient of any of ``tables`` is not finite now, after any edits. Every rank calls it."""
        if self.groups:
            self.agree_on_norms()
        arrived = [table for table in tables if table.has_gradient]
        return (self._mask(arrived) & ~self.squared_norms.isfinite()).any()

    def scale(self, tables: Sequence[Table], factor: Tensor) -> None:
        """``factor`` is a scalar, or has a number for every table of the run."""
        self._edit(Tensor.mul_, tables, torch.where(self._mask(tables), factor.to(self._transport.device), 1))

    def clamp(self, tables: Sequence[Table], limit: float) -> None:
        limits = torch.full_like(self.squared_norms, torch.inf).masked_fill_(self._mask(tables), limit)
        self._edit(lambda values, most: values.clamp_(-most, most), tables, limits)

    def clear(self, tables: Iterable[Table]) -> None:
        for gradient, numbers in by_group(tables).items():
            gradient.clear(numbers)

    def while_hidden(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function to which the tables show no gradient."""
        try:
            for gradient in self.groups:
                gradient.is_hidden = True
            return function(*args, **kwargs)
        finally:
            for gradient in self.groups:
                gradient.is_hidden = False

    def _mask(self, tables: Iterable[Table]) -> Tensor:
        chosen = set(tables)
        return constant(tuple([table in chosen for table in self.tables]), torch.bool, self._transport.device)

    def _edit(self, operation: Callable[[Tensor, Tensor], object], tables: Sequence[Table], numbers: Tensor) -> None:
        if chosen := by_group(tables):
            for gradient, own_numbers in zip(self.groups, numbers.split(self._sizes)):
                if gradient in chosen:
                    gradient.edit(operation, own_numbers, chosen[gradient])


def _not_finite(tables: Sequence[Table], place: int, _: int) -> Exception:
    return RuntimeError(
        f"The gradient of '{tables[place].name}' is not finite. The table was not changed.\n"
        "Look for NaN or infinity in the loss and the data, or lower the learning rate."
    )


def by_group(tables: Iterable[Table]) -> dict[GroupGradient, set[int]]:
    """The tables' numbers, under the gradient of their group."""
    numbers: dict[GroupGradient, set[int]] = {}
    for table in tables:
        if (gradient := table.gradient) is not None:
            numbers.setdefault(gradient, set()).add(table.number)
    return numbers
