"""Take the tables' gradients to their owners, average the dense ones, and agree on the norms."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base.profiling import Stage
from lightning_sharedemb.optim import alike
from lightning_sharedemb.optim.ahead import LastPass, SumsAhead
from lightning_sharedemb.optim.gradients import RunGradients
from lightning_sharedemb.ranks.meetings import merge
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.sync.dense import Changes, DenseGradients
from lightning_sharedemb.sync.own_parts import Clearing
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import UnusualTables
from lightning_sharedemb.transport.transport import Transport


class ExchangeHeader(NamedTuple):
    """What the ranks tell each other at the meeting of an exchange."""

    dense: Changes | None
    models_with_loss: set[str]
    unusual: dict[int, UnusualTables]
    """By the place of their group."""
    renormalized: set[str]
    """The tables that have been read with ``max_norm``."""
    last_pass: LastPass | None
    clearing: Clearing | None
    kept: set[alike.KeptTables]

    def merge(self, other: "ExchangeHeader") -> "ExchangeHeader":
        return ExchangeHeader(
            merge(self.dense, other.dense),
            self.models_with_loss | other.models_with_loss,
            merge(self.unusual, other.unusual) if other.unusual else self.unusual,
            self.renormalized | other.renormalized,
            merge(self.last_pass, other.last_pass),
            merge(self.clearing, other.clearing),
            self.kept | other.kept,
        )


class Exchange:
    """The part of a step between backward and the update. What it need not do in a run is settled as it is built."""

    def __init__(
        self,
        transport: Transport,
        tables: RunGradients,
        dense: DenseGradients,
        errors: DeviceErrors,
        is_split: bool,
        tolerates_overflow: bool,
        is_automatic: bool,
    ) -> None:
        """``is_split`` says whether some models run on only some ranks."""
        self.models_with_loss: set[str] = set()
        """In this step: on this rank, and after the exchange on any."""
        self._transport = transport
        self._tables = tables
        self._dense = dense
        self._errors = errors
        self._tolerates_overflow = tolerates_overflow
        self._is_split = is_split
        self._is_alone = transport.is_local and not dense.has_custom_sync
        may_overlap = transport.overlaps_backward and not is_split  # A meeting would hold up placed models.
        self._ahead = SumsAhead(tables.groups, transport, dense) if may_overlap else None
        self._direct_calls: int | None = None
        self._has_direct_calls = False
        """Whether user code has called ``torch.distributed`` in a backward pass."""
        needs_norms = tolerates_overflow or is_split or errors.is_asynchronous or transport.is_local
        self._norms_can_wait = is_automatic and not needs_norms
        """Whether the meeting before the update carries them, which spares the exchange one."""
        self._own_norms: Tensor | None = None
        """Squared, from the exchange until the ranks add them up."""

    def before_backward(self, of_tables: bool, of_dense: bool) -> None:
        """The flags say whether an exchange of those gradients comes next."""
        self._expect(of_tables, of_dense)
        if self._ahead:
            self._ahead.begin_pass()
        if self._transport.overlaps_backward:
            self._direct_calls = self._transport.control.groups.count_direct_calls()

    def after_backward(self) -> None:
        self._expect(of_tables=False, of_dense=False)
        if self._transport.overlaps_backward:
            now = self._transport.control.groups.count_direct_calls()
            self._has_direct_calls |= now is None or now != self._direct_calls

    def run(self, where: Where, at_batch_end: bool = False) -> None:
        with Stage.EXCHANGE.range():
            if self._is_alone:
                self._alone(at_batch_end)
            else:
                with torch.no_grad(), self._transport.control.uninterrupted():
                    self._with_others(where, at_batch_end)

    def hand_over_norms(self) -> np.ndarray | None:
        """This rank's squared norms, if they have waited for a meeting. Their sum goes to :meth:`take_norms`."""
        own, self._own_norms = self._own_norms, None
        return None if own is None else own.numpy()

    def send_norms(self) -> None:
        """For norms that no update has carried."""
        if self._own_norms is not None:
            own, self._own_norms = self._own_norms, None
            self.take_norms(self._tables.add_up(own))

    def take_norms(self, summed: Tensor) -> None:
        """The ranks have met since the exchange, so nobody reads the send buffers any more."""
        self._transport.recycle()
        self._tables.squared_norms = summed
        if not self._tolerates_overflow:
            self._tables.refuse_not_finite()

    def _expect(self, of_tables: bool, of_dense: bool) -> None:
        for gradient in self._tables.groups:
            gradient.outgoing.leaves_soon = of_tables and not gradient.at_batch_end
        if not self._is_alone:
            self._dense.expect_exchange(of_dense, self._has_direct_calls)

    def _alone(self, at_batch_end: bool) -> None:
        """A lone rank owns every row, so its sums have arrived."""
        tables = self._tables
        self._errors.raise_from_copies()
        outgoing, unusual = tables.take_outgoing(at_batch_end)
        for place, some in unusual.items():
            tables.groups[place].add_to_every_row(some)
        for place, sums in outgoing.items():
            tables.groups[place].add(sums)
        self._finish(unusual, max_norm.pending_among(tables.tables))
        if (outgoing or unusual) and not self._tolerates_overflow:
            tables.refuse_own_not_finite()

    def _with_others(self, where: Where, at_batch_end: bool) -> None:
        transport, tables, dense = self._transport, self._tables, self._dense
        self.send_norms()
        self._errors.raise_from_copies()
        clearing = dense.own_parts.refuse_changes(dense.holders)
        dense.equalize_renormalized()
        changes = dense.changes()
        kept = set() if self._is_split else {alike.kept_tables(tables)}
        outgoing, unusual = tables.take_outgoing(at_batch_end)
        renormalized = max_norm.pending_among(tables.tables)
        last_pass = self._ahead.report(self._has_direct_calls) if self._ahead else None
        header = ExchangeHeader(changes, self.models_with_loss, unusual, renormalized, last_pass, clearing, kept)
        received, header = transport.deliver(where, outgoing, header)
        changes, self.models_with_loss, unusual, renormalized, last_pass, clearing, kept = header
        if self._ahead and last_pass:
            self._ahead.follow(last_pass)
        for place in sorted(unusual):
            tables.groups[place].add_to_every_row(unusual[place])
        norms = None
        with transport.control.committed() if transport.sums_on_device else nullcontext():
            dense.average(changes)
            for place, sums in received.items():
                tables.groups[place].add(sums)
            if received or unusual or (changes and (changes.dense or changes.sparse)):
                if self._norms_can_wait:
                    self._own_norms = tables.own_squared_norms()
                else:
                    norms = tables.add_up(tables.own_squared_norms(), not dense.needs_meetings(changes))
        dense.plan(changes)
        self._finish(unusual, renormalized)
        if norms is not None:
            self.take_norms(norms)
        if clearing:
            clearing.refuse_uneven()
        if len(kept) > 1:
            alike.refuse_uneven_tables(kept, unusual)

    def _finish(self, unusual: dict[int, UnusualTables], renormalized: set[str]) -> None:
        for place in sorted(unusual):
            self._tables.groups[place].follow(unusual[place])
        if renormalized:
            max_norm.apply_named(self._tables.tables, renormalized)
