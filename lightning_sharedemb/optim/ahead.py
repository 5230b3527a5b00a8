"""Send the tables' gradients to their owners while backward still runs."""

from collections.abc import Sequence

from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.transport.transport import Transport


class SumsAhead:
    """Starts the exchange after a pass's last lookup, if large dense layers came after that in the step before.

    It takes the lookup that brings their count to the highest so far for the last. A wrong guess only costs time.
    """

    def __init__(self, groups: Sequence[GroupGradient], transport: Transport, dense: DenseGradients) -> None:
        self.had_time = False
        """Whether such layers have followed the last lookup on this rank."""
        self.is_wanted = False
        """Whether they had on any rank, at the last exchange. So ranks that make the same lookups decide alike."""
        self._groups = groups
        self._transport = transport
        self._dense = dense
        self._lookups = self._most_lookups = 0
        for gradient in groups:
            gradient.outgoing.after_lookup = self._count

    def count_anew(self) -> None:
        self._lookups, self._most_lookups = 0, max(self._most_lookups, self._lookups)

    def _count(self) -> None:
        self._lookups += 1
        self.had_time = self._dense.awaits_gradients()
        if self.is_wanted and self._lookups == self._most_lookups:
            outgoing = {place: each.outgoing for place, each in enumerate(self._groups) if each.outgoing.leaves_soon}
            if leaving := {place: sums for place, each in outgoing.items() if (sums := each.sums())}:
                self._transport.send_ahead(leaving)
