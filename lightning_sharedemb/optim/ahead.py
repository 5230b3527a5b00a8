"""Send the tables' gradients to their owners while backward still runs."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.transport.transport import Transport


class LastPass(NamedTuple):
    """What a rank says at the exchange about its last backward pass. The meeting merges them."""

    counts: set[int]
    """Of the lookups that it has reached."""
    had_time: bool
    """Whether large dense layers came after the last."""
    has_direct_calls: bool


class SumsAhead:
    """Starts the exchange after a pass's last lookup, if large dense layers came after that in the step before.

    It expects as many lookups as every rank has had in each of the last two steps. A wrong guess only costs time.
    """

    def __init__(self, groups: Sequence[GroupGradient], transport: Transport, dense: DenseGradients) -> None:
        self._groups = groups
        self._transport = transport
        self._dense = dense
        self._lookups = 0
        self._had_time = False
        self._last_counts: set[int] = set()
        self._expected: int | None = None
        for gradient in groups:
            gradient.outgoing.after_lookup = self._count

    def begin_pass(self) -> None:
        self._lookups, self._had_time = 0, False

    def report(self, has_direct_calls: bool) -> LastPass:
        """A rank that is in a direct call of ``torch.distributed`` would miss our meeting."""
        report = LastPass({self._lookups}, self._had_time, has_direct_calls)
        self._lookups, self._had_time = 0, False
        return report

    def follow(self, merged: LastPass) -> None:
        """The ranks decide by what all have reported, and so alike."""
        is_steady = len(merged.counts) == 1 and merged.counts == self._last_counts
        self._expected = min(merged.counts) if is_steady and merged.had_time and not merged.has_direct_calls else None
        self._last_counts = merged.counts

    def _count(self) -> None:
        self._lookups += 1
        self._had_time = self._dense.awaits_gradients()
        if self._lookups == self._expected:
            outgoing = {place: each.outgoing for place, each in enumerate(self._groups) if each.outgoing.leaves_soon}
            if leaving := {place: sums for place, each in outgoing.items() if (sums := each.sums())}:
                self._transport.send_ahead(leaving)
