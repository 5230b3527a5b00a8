"""One optimizer step: gradients accumulate, are exchanged, and are applied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding.errors import DeviceErrors
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.views import contents
from lightning_sharedemb.optim import clipping
from lightning_sharedemb.optim.formulas import Settings
from lightning_sharedemb.optim.gradients import TableGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.optim.updates import Updater
from lightning_sharedemb.profiling import Stage
from lightning_sharedemb.sync.dense import DenseGradients


class Phase(Enum):
    """How far a step has come."""

    ACCUMULATING = auto()
    """This rank may have gradients that the others have not seen."""
    EXCHANGED = auto()
    """Every ``.grad`` holds what one process would have, or this rank's rows of it."""
    APPLIED = auto()
    """Tables have been updated from those gradients."""


class _Order(NamedTuple):
    """How to update what one optimizer manages. Without settings it has only been clipped."""

    settings: dict[int, Settings] | None
    clips: list[clipping.Clip]


class Step:
    """A driver calls these methods in the order in which they stand here, on every rank unless one says otherwise."""

    def __init__(
        self,
        transport: Transport,
        tables: TableGradients,
        dense: DenseGradients,
        errors: DeviceErrors,
        placed_hooks: PlacedHooks | None,
        tolerates_overflow: bool,
    ) -> None:
        """With ``tolerates_overflow``, a gradient that is not finite is left to a GradScaler."""
        self.phase = Phase.APPLIED
        self.tables = tables
        self.optimizers: Sequence[ManagedOptimizer] = ()
        self.models_with_loss: set[str] = set()
        """In this step: on this rank, and after the exchange on any."""
        self._transport = transport
        self._control = transport.control
        self._dense = dense
        self._errors = errors
        self._placed_hooks = placed_hooks
        self._tolerates_overflow = tolerates_overflow
        self._updater = Updater()
        self._never_zeroed: list[Table] = []
        self._orders: dict[ManagedOptimizer, _Order] = {}
        self._after_update: list[Callable[[], None]] = []
        self._is_collecting = False
        tables.exchange_early_with(partial(self._exchange, Point.WHOLE_GRADIENT))

    def manage(self, optimizers: Sequence[ManagedOptimizer]) -> None:
        self.optimizers = optimizers
        zeroed = {each.table for managed in optimizers if not managed.belongs_to_table for each in managed.tables}
        self._never_zeroed = [table for table in self.tables.tables if table not in zeroed]

    # Accumulating

    def begin_batch(self) -> None:
        self.accumulate()
        self._errors.start_deferring()
        if self._placed_hooks:
            self._placed_hooks.follow_freezing()

    def accumulate(self) -> None:
        self.phase = Phase.ACCUMULATING

    def note_losses(self, models: Iterable[str]) -> None:
        self.models_with_loss.update(models)

    def follow_clearing(self) -> None:
        if self._placed_hooks:
            self._placed_hooks.follow_clearing()

    def backward(self, run_backward: Callable[[], None], then_exchange: bool) -> None:
        """A rank that has no loss leaves it out."""
        self.accumulate()
        self.tables.expect_exchange(then_exchange)
        try:
            run_backward()
        finally:
            self.tables.expect_exchange(False)
        if then_exchange:
            self.exchange()
        else:
            self.tables.fall_behind()

    # Exchanged

    def exchange(self, at_batch_end: bool = False) -> None:
        """Take table gradients to their owners and average dense ones, unless that has been done."""
        if self.phase is not Phase.ACCUMULATING:
            return
        self._exchange(Point.EXCHANGE.of(self._control.subject), at_batch_end)
        self.phase = Phase.EXCHANGED

    def overflow(self, tables: Iterable[Table]) -> Tensor:
        """For a GradScaler, which itself sees only the dense gradients on its own rank."""
        found = self.tables.overflow(tables)
        if self._placed_hooks:
            found = found | ~self._transport.add_up(Point.NORMS, self._dense.checksum()[None]).isfinite()[0]
        return found

    def share_norms(self) -> None:
        """Under placement, hooks and clipping run on some ranks only, so all agree on the norms beforehand."""
        if self._placed_hooks:
            self.tables.agree_on_norms()
            self.tables.show_norms()

    def clip(self, optimizers: Sequence[ManagedOptimizer], limit: float, by_value: bool) -> None:
        """Clip the gradients of each of some optimizers that have the same ranks. Only those ranks call it."""
        with Stage.CLIP.range(), torch.no_grad():
            if by_value:
                clips = clipping.clip_by_value(optimizers, self.tables, limit)
            else:
                clips = clipping.clip_by_norm(optimizers, self.tables, limit, self._control.everyone)
        for managed, clip in zip(optimizers, clips):
            if managed.manages_any and managed.ranks != self._control.everyone:
                self._orders.setdefault(managed, _Order(None, [])).clips.append(clip)

    # Applied

    def apply(
        self, managed: ManagedOptimizer, settings: dict[int, Settings], afterwards: Callable[[], None] | None = None
    ) -> None:
        """Update what the optimizer manages. In :meth:`collecting`, that happens later."""
        if managed.manages_any:
            clips = self._orders[managed].clips if managed in self._orders else []
            self._orders[managed] = _Order(settings, clips)
        if afterwards:
            self._after_update.append(afterwards)
        if not self._is_collecting:
            self._update()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Make one update of all that is applied in the block, by any rank."""
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False
        self.follow_clearing()
        self._update()

    def finish(self) -> set[ManagedOptimizer]:
        """Drop the table gradients that no model's ``zero_grad`` will. Returns the optimizers that had work."""
        moved = set()
        for managed in self.optimizers:
            if managed.model in self.models_with_loss or (
                managed.belongs_to_table and managed.tables[0].table.has_gradient
            ):
                moved.add(managed)
        self.tables.clear(self._never_zeroed)
        self.models_with_loss, self._orders = set(), {}
        self._errors.take_snapshot()
        return moved

    def _exchange(self, where: Where, at_batch_end: bool = False) -> None:
        with Stage.EXCHANGE.range(), torch.no_grad():
            self._errors.raise_from_snapshots()
            self._dense.equalize_renormalized()
            note = self._dense.changes(), self.models_with_loss, self.tables.prepare_exchange(at_batch_end)
            received, notes = self._transport.deliver(where, self.tables.take_outgoing(at_batch_end), note)
            changes, models, news = zip(*notes)
            self.models_with_loss = set().union(*models)
            self.tables.add(received)
            self._dense.average(changes)
            if received or any(changes):
                self.tables.agree_on_norms()  # and after this meeting nobody reads the mailboxes
                self._transport.recycle()
            if any(news):
                self.tables.follow(news)
            if (received or any(changes)) and not self._tolerates_overflow:
                self.tables.refuse_not_finite()

    def _update(self) -> None:
        orders, self._orders = self._orders, {}
        actions, self._after_update = self._after_update, []
        if orders or self._placed_hooks:
            with Stage.UPDATE.range(), torch.no_grad():
                if contents.are_any():
                    contents.before_update({table for table in self.tables.tables if table.has_gradient})
                # No rank may still be reading rows when the first one is written, nor read again before the last is.
                for managed, order in self._agree_on(orders).items():
                    self._add(managed, order)
                undo_counts = self._updater.launch()
                self._errors.take_snapshot(undo_counts)
                self._transport.fence(Point.UPDATE_END)
            self.phase = Phase.APPLIED
        for action in actions:
            action()

    def _agree_on(self, orders: dict[ManagedOptimizer, _Order]) -> dict[ManagedOptimizer, _Order]:
        """The first rank of each model says how to update, since the other ranks do not see what its hooks do."""
        if self._transport.is_local:
            return orders
        if self._transport.fence_waits:  # so an error that only this rank has found costs nothing to read
            self._errors.raise_noted()
        agreed, sent = {}, {}
        for number, managed in enumerate(self.optimizers):
            if managed in orders and managed.ranks == self._control.everyone:
                agreed[number] = orders[managed]
            elif managed in orders and managed.ranks[0] == self._control.rank:
                sent[number] = apply_to_collection(orders[managed], Tensor, Tensor.cpu)
        for posted in self._transport.fence(Point.UPDATE.of(f"optimizers {list(agreed)}"), sent):
            agreed.update(posted)
        return {self.optimizers[number]: agreed[number] for number in sorted(agreed)}

    def _add(self, managed: ManagedOptimizer, order: _Order) -> None:
        if self._control.rank not in managed.ranks:
            for clip in order.clips:
                clipping.repeat(clip, managed, self.tables)
        if order.settings is None:
            return
        if managed.ranks != self._control.everyone and order.settings.keys() != managed.settings().keys():
            raise RuntimeError(
                f"The optimizer of '{managed.model}' holds different tables on different ranks. Under `placement`, add"
                " parameter groups in `configure_optimizers` or in a Trainer callback, which run on every rank."
            )
        self._updater.add(managed, order.settings)
