"""One optimizer step: gradients accumulate, are exchanged, and are applied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.optim import clipping
from lightning_sharedemb.optim.formulas import Settings
from lightning_sharedemb.optim.gradients import RunGradients, UnusualTables
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.optim.state import localize_loaded
from lightning_sharedemb.optim.updates import Updater
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.meetings import merge
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.sync.dense import Changes, DenseGradients
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.views import storage


class Phase(Enum):
    """How far a step has come."""

    ACCUMULATING = auto()
    """This rank may have gradients that the others have not seen."""
    EXCHANGED = auto()
    """Every ``.grad`` holds what one process would have, or this rank's rows of it."""
    APPLIED = auto()
    """Tables have been updated from those gradients."""


class ExchangeHeader(NamedTuple):
    """What the ranks tell each other at the meeting of an exchange."""

    dense: Changes | None
    models_with_loss: set[str]
    tables: UnusualTables | None

    def merge(self, other: "ExchangeHeader") -> "ExchangeHeader":
        tables = self.tables.merge(other.tables) if self.tables and other.tables else self.tables or other.tables
        return ExchangeHeader(merge(self.dense, other.dense), self.models_with_loss | other.models_with_loss, tables)


class _UpdateOrder(NamedTuple):
    """How to update what one optimizer manages. Without settings it has only been clipped."""

    settings: dict[int, Settings] | None
    clips: list[clipping.Clip]


class Step:
    """Takes a run's gradients through each optimizer step: they accumulate, are exchanged, and are applied.

    A driver calls these methods in the order in which they stand here, on every rank unless one says otherwise.
    """

    def __init__(
        self,
        transport: Transport,
        tables: RunGradients,
        dense: DenseGradients,
        errors: DeviceErrors,
        wait_for_kernels: Callable[[], None],
        note_step: Callable[[], None],
        placed_hooks: PlacedHooks | None,
        tolerates_overflow: bool,
        is_automatic: bool,
    ) -> None:
        """With ``tolerates_overflow``, a gradient that is not finite is left to a GradScaler."""
        self.phase = Phase.APPLIED
        self.tables = tables
        self.optimizers: Sequence[ManagedOptimizer] = ()
        self.models_with_loss: set[str] = set()
        """In this step: on this rank, and after the exchange on any."""
        self.is_unfinished = False
        """Whether some weights may have stepped while others, Lightning's count or the schedulers have not."""
        self._transport = transport
        self._control = transport.control
        self._dense = dense
        self._errors = errors
        self._wait_for_kernels = wait_for_kernels
        self._note_step = note_step
        self._placed_hooks = placed_hooks
        self._tolerates_overflow = tolerates_overflow
        self._updater = Updater()
        self._numbers: dict[ManagedOptimizer, int] = {}
        self._never_zeroed: list[Table] = []
        self._orders: dict[ManagedOptimizer, _UpdateOrder] = {}
        self._after_update: list[Callable[[], None]] = []
        self._is_collecting = False
        needs_norms = tolerates_overflow or placed_hooks or errors.is_asynchronous or transport.is_local
        self._norms_can_wait = is_automatic and not needs_norms
        self._own_norms: Tensor | None = None
        """From the exchange, until the next meeting carries them."""
        self._is_in_batch = False
        self._is_updating = False
        self._hooks_may_read = False
        self._until_counted = ExitStack()
        self._holds_signals = False
        tables.exchange_early_with(partial(self._exchange, Point.WHOLE_GRADIENT))

    def manage(self, optimizers: Sequence[ManagedOptimizer]) -> None:
        self.optimizers = optimizers
        self._numbers = {managed: number for number, managed in enumerate(optimizers)}
        zeroed = {each.table for managed in optimizers if not managed.belongs_to_table for each in managed.tables}
        self._never_zeroed = [table for table in self.tables.tables if table not in zeroed]

    # Accumulating

    def begin_batch(self) -> None:
        self.end()
        self._is_in_batch = True
        self.accumulate()
        self._errors.start_deferring()
        if self._placed_hooks:
            self._placed_hooks.follow_freezing()

    def accumulate(self) -> None:
        self._send_norms()
        self.phase = Phase.ACCUMULATING

    def note_losses(self, models: Iterable[str]) -> None:
        self.models_with_loss.update(models)

    def follow_clearing(self) -> None:
        if self._placed_hooks:
            self._placed_hooks.follow_clearing()

    def backward(self, run_backward: Callable[[], None], then_exchange: bool, is_plain: bool) -> None:
        """A rank that has no loss leaves it out. Unless ``is_plain``, it may go on to change the gradients."""
        self.accumulate()
        if then_exchange:  # The exchange reads it, before any weight steps and while the device runs backward.
            self._errors.take_snapshot()
        try:
            self.tables.expect_exchange(then_exchange)
            self._dense.expect_exchange(then_exchange and is_plain)
            run_backward()
        finally:
            self.tables.expect_exchange(False)
            self._dense.expect_exchange(False)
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
        if self._placed_hooks:
            self.tables.show_norms()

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
                self._orders.setdefault(managed, _UpdateOrder(None, [])).clips.append(clip)

    # Applied

    @contextmanager
    def updating(self, optimizers: Sequence[ManagedOptimizer], has_hooks: bool) -> Iterator[None]:
        """Meet before any weight changes, so that an earlier error on one rank leaves all of them as they were.

        The meeting serves for every update in the block, unless users' code runs there (``has_hooks``) and may read
        rows. From here until :meth:`end`, signals wait.
        """
        if self._is_updating or self._control.is_placed:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self._control.uninterrupted())
            where = Point.UPDATE.of(f"optimizers {[self._numbers[managed] for managed in optimizers[:3]]}")
            if any(managed.manages_any for managed in optimizers):
                self._read_before_update()
            own_norms = None if self._own_norms is None else self._own_norms.numpy()
            self._own_norms = None
            norms, self._hooks_may_read = self._meet_before_update(where, (own_norms, has_hooks))
            self._take_norms(norms)
            self._errors.note_update()
            self.count()
            if self._hooks_may_read:
                stack.close()
            self._is_updating = True
            try:
                yield
            finally:
                self._is_updating = False
            self.is_unfinished = self._is_in_batch

    def count(self) -> None:
        """The step takes place, or a GradScaler has skipped it. Either way, counts and schedulers must follow."""
        if self._is_in_batch and not self._holds_signals:
            self._until_counted.enter_context(interrupts.held())
            self._holds_signals = True
        self.is_unfinished = True
        self._note_step()

    def apply(
        self, managed: ManagedOptimizer, settings: dict[int, Settings], afterwards: Callable[[], None] | None = None
    ) -> None:
        """Update what the optimizer manages. In :meth:`collecting`, that happens later."""
        if managed.manages_any:
            clips = self._orders[managed].clips if managed in self._orders else []
            self._orders[managed] = _UpdateOrder(settings, clips)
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
        self._send_norms()
        moved = set()
        for managed in self.optimizers:
            had_loss = managed.model in self.models_with_loss
            if had_loss or (managed.belongs_to_table and managed.tables[0].table.has_gradient):
                moved.add(managed)
        self.tables.clear(self._never_zeroed)
        self.models_with_loss = set()
        self._orders = {}
        self._errors.take_snapshot()
        return moved

    def note_whole(self) -> None:
        self.is_unfinished = False

    def end(self) -> None:
        """Lightning has counted the step and moved the schedulers."""
        self._is_in_batch = False
        self.let_signals_act()

    def let_signals_act(self) -> None:
        self._holds_signals = False
        self._until_counted.close()

    def _exchange(self, where: Where, at_batch_end: bool = False) -> None:
        control, transport = self._control, self._transport
        with Stage.EXCHANGE.range(), torch.no_grad(), control.uninterrupted():
            self._send_norms()
            self._errors.raise_from_snapshots()
            self._dense.equalize_renormalized()
            changes = self._dense.changes()
            outgoing, unusual = self.tables.take_outgoing(at_batch_end)
            received, header = transport.deliver(
                where, outgoing, ExchangeHeader(changes, self.models_with_loss, unusual)
            )
            changes, self.models_with_loss, unusual = header
            has_gradients = bool(received or (changes and (changes.dense or changes.sparse)))
            if unusual and unusual.scored:
                self.tables.add_scorings(unusual.scored)
                has_gradients = True
            with control.committed() if transport.sums_on_device else nullcontext():
                self._dense.average(changes)
                self.tables.add(received)
                if has_gradients and self._norms_can_wait:
                    self._own_norms = self.tables.own_squared_norms()
                elif has_gradients:
                    self.tables.agree_on_norms(has_met=not self._dense.needs_meetings(changes))
                    transport.recycle()
            self._dense.plan(changes)
            if unusual:
                self.tables.follow(unusual)
            if has_gradients and not (self._norms_can_wait or self._tolerates_overflow):
                self.tables.refuse_not_finite()

    def _send_norms(self) -> None:
        """For norms that no update has carried."""
        if self._own_norms is not None:
            own, self._own_norms = self._own_norms, None
            self._take_norms(self._control.combine(Point.NORMS, own.numpy()))

    def _take_norms(self, summed: np.ndarray | None) -> None:
        """The ranks have met since the exchange, so nobody reads the send buffers any more."""
        if summed is not None:
            self._transport.recycle()
            self.tables.take_norms(torch.from_numpy(summed))
            self.tables.refuse_not_finite()

    def _read_before_update(self) -> None:
        """What needs other ranks' shards as they are now."""
        for managed in self.optimizers:
            localize_loaded(managed)
        if storage.are_any():
            with torch.no_grad():
                storage.before_update({table for table in self.tables.tables if table.has_gradient})

    def _meet_before_update(self, where: Where, value: Any) -> Any:
        """No rank may still be reading rows when the first one is written."""
        if self._transport.is_local:
            return value
        if self._transport.fence_waits:  # so an error that only this rank has found costs nothing to read
            self._errors.raise_noted()
        return self._transport.fence(where, value)

    def _update(self) -> None:
        orders, self._orders = self._orders, {}
        actions, self._after_update = self._after_update, []
        if orders or self._placed_hooks:
            with Stage.UPDATE.range(), torch.no_grad(), self._control.uninterrupted():
                if self._placed_hooks or self._hooks_may_read or not self._is_updating:
                    self._read_before_update()
                    orders = self._agree_on(orders)
                for managed, order in orders.items():
                    self._add(managed, order)
                with self._transport.changing():
                    undo_counts = self._updater.launch()
                self._errors.take_snapshot(undo_counts)
                self._updater.refuse_overflow()
            self.phase = Phase.APPLIED
        if actions:
            self._wait_for_kernels()  # Hooks may read optimizer state that a GPU is writing to host memory.
        for action in actions:
            action()

    def _agree_on(self, orders: dict[ManagedOptimizer, _UpdateOrder]) -> dict[ManagedOptimizer, _UpdateOrder]:
        """The first rank of each model says how to update, since the other ranks do not see what its hooks do."""
        agreed, sent = {}, {}
        for number, managed in enumerate(self.optimizers):
            if managed in orders and managed.ranks == self._control.everyone:
                agreed[number] = orders[managed]
            elif managed in orders and managed.ranks[0] == self._control.rank:
                sent[number] = apply_to_collection(orders[managed], Tensor, Tensor.cpu)
        agreed |= self._meet_before_update(Point.UPDATE.of(f"optimizers {list(agreed)}"), sent)
        return {self.optimizers[number]: agreed[number] for number in sorted(agreed)}

    def _add(self, managed: ManagedOptimizer, order: _UpdateOrder) -> None:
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
