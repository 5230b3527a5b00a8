"""Refuse a change to a dense gradient of which each rank has only its own part."""

from collections import Counter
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


class Passes(NamedTuple):
    """How many backward passes are left in the ranks' parts, as pairs of a parameter's index and that count."""

    kept: set[tuple[int, int]]
    """Of parts that have not been cleared since the last exchange."""
    after_clearing: set[tuple[int, int]]

    def refuse_uneven_clearing(self) -> None:
        """A rank may clear a pass that only it has made, which leaves it as many as the others."""
        most = dict(sorted(self.kept)) if self.after_clearing else {}
        if any(count < most.get(index, 0) for index, count in self.after_clearing):
            raise RuntimeError(f"A gradient has been cleared on only some ranks, {_UNTIL_EXCHANGE}")


class OwnParts:
    """Follows gradients from a backward pass to their exchange. Meanwhile they may only be added to, or cleared.

    The mean of clipped parts is not the clipped mean. Checksums show a change, also one through ``data``.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_in_plain_pass = False
        """Whether the caller compares and measures around this pass, all gradients at once."""
        self._device = device
        self._checksums: dict[Tensor, Tensor] = {}
        """By parameter, as the last backward pass has left its gradient."""
        self._compared: list[tuple[list[Tensor], streams.HostCopy]] = []
        """Since the last exchange: some parameters, and for each whether its part was the same and whether zero."""

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._checksums)

    def any_left(self) -> bool:
        return any(each.grad is not None for each in self._checksums)

    def before_accumulating(self, parameter: Tensor, _: Tensor) -> None:
        """A gradient hook, for the passes that users' code runs."""
        if not self.is_in_plain_pass:
            self._follow(parameter)

    def measure(self, parameters: Iterable[Tensor]) -> None:
        self._checksums |= {each: self._checksum(each) for each in parameters if each.grad is not None}

    def compare(self, parameters: Iterable[Tensor]) -> None:
        """Stop following some gradients. It waits for no device."""
        before = {each: self._checksums.pop(each) for each in parameters if each in self._checksums}
        if before:
            old, new = torch.stack(list(before.values())), torch.stack(list(map(self._checksum, before)))
            is_same = torch.isclose(old, new, rtol=0, atol=0, equal_nan=True).all(1)
            self._compared.append((list(before), streams.HostCopy(torch.cat([is_same, new[:, 0] == 0]))))

    def refuse_changes(self, everything: Iterable[Tensor]) -> Passes | None:
        """As an exchange begins. The result has parameters by their index in ``everything``."""
        self.compare(self.parameters)
        compared, self._compared = self._compared, []
        if not compared:
            return None
        counts: Counter[Tensor] = Counter()
        cleared = set()
        for parameters, copy in compared:
            flags = copy.numbers()
            for parameter, is_same, is_zero in zip(parameters, flags, flags[len(parameters) :]):
                if is_same:
                    counts[parameter] += not is_zero
                elif is_zero:
                    counts[parameter] = 0
                    cleared.add(parameter)
                else:
                    raise RuntimeError(f"A gradient has been changed {_UNTIL_EXCHANGE}")
        passes = Passes(set(), set())
        for index, parameter in enumerate(everything):
            (passes.after_clearing if parameter in cleared else passes.kept).add((index, counts[parameter]))
        return passes

    @never_compiled
    def _follow(self, parameter: Tensor) -> None:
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
