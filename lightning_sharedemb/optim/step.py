"""One optimizer step: gradients accumulate, are exchanged, and are applied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.optim import alike, clipping
from lightning_sharedemb.optim.exchange import Exchange
from lightning_sharedemb.optim.formulas import Settings
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.placed_hooks import PlacedHooks
from lightning_sharedemb.optim.state import localize_loaded
from lightning_sharedemb.optim.statistics import StepStatistics
from lightning_sharedemb.optim.updates import PreparedTable, Update
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.views import storage
from lightning_sharedemb.weight.weight import TableWeight

_Orders = dict[ManagedOptimizer, dict[int, Settings]]
"""How to update what each optimizer manages."""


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
        on_step: Callable[[], None],
        placed_hooks: PlacedHooks | None,
        tolerates_overflow: bool,
        is_automatic: bool,
    ) -> None:
        """With ``tolerates_overflow``, a gradient that is not finite is left to a GradScaler."""
        self.tables = tables
        self.optimizers: Sequence[ManagedOptimizer] = ()
        self.watchers: list[StepStatistics] = []
        self.losses_in_batch: set[str] = set()
        """The models that have one: on this rank, and in ``on_after_backward`` on any."""
        self.is_unfinished = False
        """Whether some weights may have stepped while others, Lightning's count or the schedulers have not."""
        self._transport = transport
        self._control = transport.control
        self.dense = dense
        self._errors = errors
        self._is_automatic = is_automatic
        self._on_step = on_step
        self._placed_hooks = placed_hooks
        self._exchange = Exchange(
            transport, tables, dense, errors, bool(placed_hooks), tolerates_overflow, is_automatic
        )
        self._prepared: dict[Table, PreparedTable] = {}
        self._never_zeroed: list[Table] = []
        self._is_in_batch = False
        self._is_accumulating = False
        """Whether this rank may have gradients that the others have not seen."""
        self._is_updating = False
        self._is_fenced = False
        """Whether the ranks have met for an update, and none can have read rows since."""
        self._is_collecting = False
        self._orders: _Orders = {}
        self._after_update: list[Callable[[], None]] = []
        self._held_signals: AbstractContextManager[None] | None = None
        for gradient in tables.groups:
            gradient.exchange_early = self._exchange_for_a_table

    @property
    def models_with_loss(self) -> set[str]:
        return self._exchange.models_with_loss

    @property
    def is_exchanged(self) -> bool:
        """A hook may have run a backward pass of its own since the exchange."""
        return not (self._is_accumulating or self.tables.any_unsent() or self.dense.own_parts.any_left())

    def manage(self, optimizers: Sequence[ManagedOptimizer]) -> None:
        self.optimizers = optimizers
        zeroed = {each.table for managed in optimizers if not managed.belongs_to_table for each in managed.tables}
        self._never_zeroed = [table for table in self.tables.tables if table not in zeroed]

    # Accumulating

    def begin_batch(self) -> None:
        self.end()
        self._is_in_batch = True
        self.losses_in_batch = set()
        self.dense.own_parts.count_batch()
        self.accumulate()
        self._errors.start_postponing()
        if self._placed_hooks:
            self._placed_hooks.follow_freezing()

    def accumulate(self) -> None:
        self._exchange.send_norms()
        self._is_accumulating = True

    def record_losses(self, models: Iterable[str]) -> None:
        self.losses_in_batch = set(models)
        self.models_with_loss.update(self.losses_in_batch)

    def follow_hooks(self) -> None:
        """Under placement, repeat on all ranks what models' hooks have done to shared gradients on some."""
        if self._placed_hooks:
            self._placed_hooks.follow_gradients(self._repeat_clip)

    def backward(self, run_backward: Callable[[], None], then_exchange: bool, is_plain: bool) -> None:
        """A rank that has no loss leaves it out. Unless ``is_plain``, it may go on to change the gradients."""
        self.accumulate()
        if then_exchange:  # The exchange reads it, before any weight steps and while the device runs backward.
            self._errors.copy_record()
        try:
            self._exchange.before_backward(of_tables=then_exchange, of_dense=then_exchange and is_plain)
            with self.dense.plain_pass(then_exchange) if is_plain else nullcontext():
                run_backward()
        finally:
            self._exchange.after_backward()
        self._is_accumulating = True  # also if it has clipped, and so made an exchange
        if not (then_exchange and self._is_automatic):
            self.dense.outlast_cuda_graphs()
        for gradient in self.tables.groups:
            gradient.end_pass(then_exchange)
        if then_exchange:
            self.exchange()

    # Exchanged

    def exchange(self, at_batch_end: bool = False) -> None:
        """Take table gradients to their owners and average dense ones, unless that has been done."""
        if self.is_exchanged:
            return
        self._exchange.run(Point.EXCHANGE.of(self._control.subject), at_batch_end)
        self._is_accumulating = False
        if self._placed_hooks:
            self.tables.show_norms()

    def exchange_for_clipping(self) -> None:
        """In addition to the step's own."""
        if not self.is_exchanged:
            self._exchange.run(Point.CLIPPING)
            self.share_norms()

    def overflow(self, tables: Iterable[Table]) -> Tensor:
        """For a GradScaler, which itself sees only the dense gradients on its own rank."""
        found = self.tables.overflow(tables)
        if self._placed_hooks:
            found = found | ~self._transport.add_up(Point.NORMS, self.dense.checksum()[None]).isfinite()[0]
        return found

    def unscale(
        self, original: Callable[..., Any], optimizer: Optimizer, factor: Tensor, flag: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """A GradScaler unscales the dense gradients, and we the tables. An overflow on any rank is one on all."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        tables = [parameter.table for parameter in parameters if isinstance(parameter, TableWeight)]
        shown = SimpleNamespace(param_groups=[{"params": list(map(fsdp.with_local_gradient, parameters))}])
        flags = self.tables.while_hidden(original, shown, factor, flag, allow_fp16)
        found = self.overflow(tables)
        self.tables.scale(tables, factor)
        if any(map(fsdp.holds, parameters)):
            found = found | (self.tables.norm_over_ranks(list(flags.values()), 1) > 0)
        flags[flag.device] = flags.get(flag.device, flag) + found.to(flag.device)
        return flags

    def share_norms(self) -> None:
        """Under placement, hooks and clipping run on some ranks only, so all agree on the norms beforehand."""
        if self._placed_hooks:
            self.tables.agree_on_norms()
            self.tables.show_norms()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around a model's hook that may use the gradients. What it does then holds on all ranks for later code."""
        self.share_norms()
        yield
        self.follow_hooks()

    def clip(
        self, optimizers: Sequence[ManagedOptimizer], limit: float, by_value: bool, order: float = 2
    ) -> list[clipping.Clip]:
        """Clip the gradients of each of some optimizers that have the same ranks. Only those ranks call it."""
        for managed in optimizers:
            if not by_value and self._control.rank not in managed.ranks:
                raise RuntimeError(
                    f"Under `placement`, only the ranks that run '{managed.model}' have all of its gradients. Clip them"
                    " by norm in that model's `configure_gradient_clipping`, and not in a Trainer callback."
                )
        with self._clipping():
            if by_value:
                clips = clipping.clip_by_value(optimizers, self.tables, limit)
            else:
                clips = clipping.clip_by_norm(optimizers, self.tables, limit, self._control.everyone, order)
        for managed, clip in zip(optimizers, clips):
            if self._placed_hooks and self._control.is_placed and managed.ranks[0] == self._control.rank:
                self._placed_hooks.clips.append((self.optimizers.index(managed), clip))
        return clips

    # Applied

    @contextmanager
    def updating(self, optimizers: Sequence[ManagedOptimizer], has_hooks: bool) -> Iterator[bool]:
        """Meet before any weight changes, so that an earlier error on one rank leaves all of them as they were.

        The meeting serves for every update in the block, unless users' code runs there (``has_hooks``) and may read
        rows. It gives whether that is so on any rank. From here until :meth:`end`, signals wait.
        """
        if self._is_updating or self._control.is_placed:
            if not (self._is_fenced or self._placed_hooks or self._transport.is_local):  # Users' code has run since.
                where = Point.UPDATE.of(f"the step of {self._describe(optimizers)}")
                alike.refuse_differences(self._control.combine(where, self._report(optimizers)))
            yield not self._is_fenced
            return
        try:
            with self._control.uninterrupted():
                hooks_may_read = self._begin_update(optimizers, has_hooks)
                self._is_updating = True
                self._is_fenced = not (hooks_may_read or self._placed_hooks)
                if not hooks_may_read:
                    yield False
                    self.is_unfinished = self._is_in_batch  # before a signal can act
            if hooks_may_read:
                yield True
                self.is_unfinished = self._is_in_batch
        finally:
            self._is_updating = self._is_fenced = False

    def count(self) -> None:
        """The step takes place, or a GradScaler has skipped it. Either way, counts and schedulers must follow."""
        if self._is_in_batch and self._held_signals is None:
            held = interrupts.held()
            held.__enter__()
            self._held_signals = held
        self.is_unfinished = True
        self._on_step()

    def apply(
        self, managed: ManagedOptimizer, settings: dict[int, Settings], afterwards: Callable[[], None] | None = None
    ) -> None:
        """Update what the optimizer manages. In :meth:`collecting`, that happens later."""
        if managed.manages_any:
            self._orders[managed] = settings
        if afterwards:
            self._after_update.append(afterwards)
        if self._is_collecting:
            return
        if self._placed_hooks:  # The ranks that do not run the model wait in `taking_turn`.
            with self._control.within(self._control.everyone, self._control.subject):
                self._meet_in_turn(updates=True)
                self._update()
        else:
            self._update()
        self._run_after_update()

    @contextmanager
    def taking_turn(self) -> Iterator[None]:
        """A placed model steps in the block. The other ranks make each update with it, before its code goes on."""
        self.share_norms()
        yield
        while self._meet_in_turn(updates=False):
            self._update()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Make one update of all that is applied in the block, by any rank."""
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False
        self.follow_hooks()
        self._update()
        self._run_after_update()

    def finish(self) -> set[ManagedOptimizer]:
        """Drop the table gradients that no model's ``zero_grad`` will. Returns the optimizers that had work."""
        self._exchange.send_norms()
        moved = set()
        for managed in self.optimizers:
            had_loss = managed.model in self.models_with_loss
            if had_loss or (managed.belongs_to_table and managed.tables[0].table.has_gradient):
                moved.add(managed)
        if self._never_zeroed:
            self.tables.clear(self._never_zeroed)
        self._exchange.models_with_loss = set()
        if self._placed_hooks:
            self._placed_hooks.clips.clear()  # A GradScaler may have skipped the update.
        self._errors.copy_record()
        return moved

    def mark_whole(self) -> None:
        self.is_unfinished = False

    def end(self) -> None:
        """Lightning has counted the step and moved the schedulers."""
        self._is_in_batch = False
        self.let_signals_act()

    def let_signals_act(self) -> None:
        held, self._held_signals = self._held_signals, None
        if held is not None:
            held.__exit__(None, None, None)

    def _exchange_for_a_table(self) -> None:
        """For a use of its gradient. What the caller has read of the dense ones by then was this rank's own part."""
        own = self.dense.own_parts.parameters
        self._exchange.run(Point.WHOLE_GRADIENT)
        self.dense.own_parts.measure(own)

    @contextmanager
    def _clipping(self) -> Iterator[None]:
        with Stage.CLIP.range(), torch.no_grad(), self.dense.changing_alike():
            for watcher in self.watchers:
                watcher.before_clipping()
            yield
            for watcher in self.watchers:
                watcher.after_clipping()

    def _repeat_clip(self, place: int, clip: clipping.Clip) -> None:
        if self._control.rank not in self.optimizers[place].ranks:
            with self._clipping():
                clipping.repeat(clip, self.optimizers[place], self.tables)

    def _begin_update(self, optimizers: Sequence[ManagedOptimizer], has_hooks: bool) -> bool:
        """Returns whether any rank has hooks."""
        for managed in optimizers:
            if managed.manages_any:
                self._read_before_update()
                break
        if not self._transport.is_local:
            own = self._exchange.hand_over_norms(), has_hooks, self._report(optimizers)
            norms, has_hooks, reports = self._meet_before_update(Point.UPDATE.of(self._describe(optimizers)), own)
            if norms is not None:
                self._exchange.take_norms(torch.from_numpy(norms))
            alike.refuse_differences(reports)
        self._errors.mark_update()
        self.count()
        return has_hooks

    def _describe(self, optimizers: Sequence[ManagedOptimizer]) -> str:
        return f"optimizers {list(map(self.optimizers.index, optimizers[:3]))}"

    def _report(self, optimizers: Sequence[ManagedOptimizer]) -> alike.Reports:
        if not self.is_exchanged:  # A hook has run a pass of its own, so another exchange follows.
            return {}
        return alike.report(optimizers, self.dense, self._control.rank, bool(self._placed_hooks))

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
            self._errors.raise_reported()
        return self._transport.fence(where, value)

    def _meet_in_turn(self, updates: bool) -> bool:
        """Returns whether an update follows. Otherwise the turn has ended."""
        self.follow_hooks()
        return self._control.combine(Point.UPDATE.of("a placed model"), updates)

    def _update(self) -> None:
        orders, self._orders = self._orders, {}
        if orders or self._placed_hooks:
            with Stage.UPDATE.range(), torch.no_grad(), self._uninterrupted_update():
                if not self._is_fenced:
                    self._read_before_update()
                    orders = self._agree_on(orders)
                for watcher in self.watchers:
                    watcher.before_update(orders)
                with self._placed_hooks.stepping_layers(orders) if self._placed_hooks else nullcontext():
                    update = Update(self._prepared)
                    for managed, settings in orders.items():
                        self._add(update, managed, settings)
                    with self._transport.changing():
                        update.launch()
                self._errors.copy_record(update.undo_counts)
                update.refuse_overflow()
                for watcher in self.watchers:
                    watcher.after_update()
            self._is_accumulating = False

    def _run_after_update(self) -> None:
        actions, self._after_update = self._after_update, []
        for action in actions:
            action()

    def _uninterrupted_update(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_fenced else self._control.uninterrupted()

    def _agree_on(self, orders: _Orders) -> _Orders:
        """The first rank of each model says how to update, since the other ranks do not see what its hooks do."""
        agreed, sent = {}, {}
        for number, managed in enumerate(self.optimizers):
            if managed in orders and managed.ranks == self._control.everyone:
                agreed[number] = orders[managed]
            elif managed in orders and managed.ranks[0] == self._control.rank:
                sent[number] = apply_to_collection(orders[managed], Tensor, Tensor.cpu)
        agreed |= self._meet_before_update(Point.UPDATE.of(f"optimizers {list(agreed)}"), sent)
        return {self.optimizers[number]: agreed[number] for number in sorted(agreed)}

    def _add(self, update: Update, managed: ManagedOptimizer, settings: dict[int, Settings]) -> None:
        if managed.ranks != self._control.everyone and settings.keys() != managed.settings().keys():
            raise RuntimeError(
                f"The optimizer of '{managed.model}' holds different tables on different ranks. Under `placement`, add"
                " parameter groups in `configure_optimizers` or in a Trainer callback, which run on every rank."
            )
        update.add(managed, settings)
