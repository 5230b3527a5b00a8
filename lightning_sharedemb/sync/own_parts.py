"""Refuse a change to a dense gradient of which each rank has only its own part."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import streams, torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.sync.overlap import Version

_UNTIL_EXCHANGE = (
    "while each rank had only its own part of it: between batches that accumulate, under `sync_grad=False` or"
    " `no_backward_sync`, or after a `loss.backward()` of your own. Clip with `clip_gradients`. Make any other change"
    " in `on_after_backward`, or after a `manual_backward` or `fabric.backward` that exchanges the gradients."
)


_Pass = tuple[int, int]
"""The end of a backward pass. Batches count from the last exchange, and passes from the start of the batch."""


class _Moment(NamedTuple):
    """A :data:`_Pass` as it is known at the exchange."""

    batch: int
    passes: int
    later_passes: int
    """The rest of the rank's passes in that batch."""

    def is_surely_by(self, other: "_Moment") -> bool:
        """A rank may add or leave out a pass. So within a batch, the order must hold as counted from either end."""
        if self.batch != other.batch:
            return self.batch < other.batch
        return self.passes <= other.passes and self.later_passes >= other.later_passes


class Clearing(NamedTuple):
    """What the ranks have done with their parts, as pairs of a parameter's index and a moment."""

    kept_since: set[tuple[int, _Moment]]
    cleared_after: set[tuple[int, _Moment]]

    def refuse_uneven(self) -> None:
        """A rank that has no part yet shows no sign of clearing, so only a part that it had by then counts."""
        cleared = defaultdict(list)
        for index, moment in self.cleared_after:
            cleared[index].append(moment)
        if any(since.is_surely_by(moment) for index, since in self.kept_since for moment in cleared.get(index, ())):
            raise RuntimeError(f"A gradient has been cleared on only some ranks, {_UNTIL_EXCHANGE}")


class OwnParts:
    """Follows gradients from a backward pass to their exchange. Meanwhile they may only be added to, or cleared.

    The mean of clipped parts is not the clipped mean. Checksums show a change, also one through ``data``.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_in_plain_pass = False
        """Whether the caller compares and measures around this pass, all gradients at once."""
        self._device = device
        self._checksums: dict[Tensor, tuple[Tensor, _Pass]] = {}
        """By parameter, as the last backward pass has left its gradient."""
        self._compared: list[tuple[dict[Tensor, _Pass], streams.HostCopy]] = []
        """Since the last exchange: some parameters, and for each whether its part was the same and whether zero."""
        self._passes = [0]
        """How many there have been in each batch since the last exchange."""
        self._last_followed: int | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._checksums)

    def any_left(self) -> bool:
        return any(each.grad is not None for each in self._checksums)

    def count_batch(self) -> None:
        self._passes.append(0)

    def count_pass(self) -> None:
        self._passes[-1] += 1

    def before_accumulating(self, parameter: Tensor, _: Tensor) -> None:
        """A gradient hook, for the passes that users' code runs."""
        if not self.is_in_plain_pass:
            self._follow(parameter)

    def measure(self, parameters: Iterable[Tensor]) -> None:
        now = len(self._passes) - 1, self._passes[-1]
        self._checksums |= {each: (self._checksum(each), now) for each in parameters if each.grad is not None}

    def compare(self, parameters: Iterable[Tensor]) -> None:
        """Stop following some gradients. It waits for no device."""
        before = {each: self._checksums.pop(each) for each in parameters if each in self._checksums}
        if before:
            checksums, moments = zip(*before.values())
            old, new = torch.stack(checksums), torch.stack(list(map(self._checksum, before)))
            is_same = torch.isclose(old, new, rtol=0, atol=0, equal_nan=True).all(1)
            self._compared.append((dict(zip(before, moments)), streams.HostCopy(torch.cat([is_same, new[:, 0] == 0]))))

    def refuse_changes(self, everything: Iterable[Tensor]) -> Clearing | None:
        """As an exchange begins. The result has parameters by their index in ``everything``."""
        self.compare(self.parameters)
        compared, passes, self._compared, self._passes = self._compared, self._passes, [], [0]
        if not compared:
            return None
        kept: dict[Tensor, _Moment] = {}
        cleared: dict[Tensor, _Moment] = {}
        for moments, copy in compared:
            flags = copy.numbers()
            for (parameter, (batch, number)), is_same, is_zero in zip(moments.items(), flags, flags[len(moments) :]):
                if not (is_same or is_zero):
                    raise RuntimeError(f"A gradient has been changed {_UNTIL_EXCHANGE}")
                moment = _Moment(batch, number, passes[batch] - number)
                if not is_same:
                    kept.pop(parameter, None)
                    cleared[parameter] = moment
                elif not is_zero:
                    kept.setdefault(parameter, moment)
        indices = {parameter: index for index, parameter in enumerate(everything)}
        return Clearing(*({(indices[each], moment) for each, moment in some.items()} for some in (kept, cleared)))

    @never_compiled
    def _follow(self, parameter: Tensor) -> None:
        if self._last_followed != (number := torch_compat.backward_pass_number()):
            self._last_followed = number
            self.count_pass()
        settled = None if parameter.grad is None or parameter in self._checksums else Version(parameter.grad)
        self.compare([parameter])
        torch_compat.after_backward(partial(self._after_pass, parameter, settled))

    @never_compiled
    def _after_pass(self, parameter: Tensor, settled: Version | None) -> None:
        """``autograd.grad`` runs the hook too, and adds nothing."""
        if not (settled and parameter.grad is not None and settled.is_that_of(parameter.grad)):
            self.measure([parameter])

    @torch.no_grad()
    def _checksum(self, parameter: Tensor) -> Tensor:
        """Its gradient's norm and sum. The same values give the same bits, so a comparison needs no tolerance."""
        if (grad := parameter.grad) is None:
            return torch.zeros(2, dtype=torch.float32, device=self._device)
        values = torch_compat.sparse_parts(grad)[1] if grad.is_sparse else grad
        values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).float()
        return torch.stack([torch.linalg.vector_norm(values), values.sum()]).to(self._device)
