"""Refuse a change to a dense gradient of which each rank has only its own part."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from lightning_sharedemb.base import streams, torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.sync.overlap import Version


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
        self._were_changed: list[streams.HostCopy] = []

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
        self._checksums |= {each: _checksum(each.grad).to(self._device) for each in parameters if each.grad is not None}

    def compare(self, parameters: Iterable[Tensor]) -> None:
        """Stop following some gradients. It waits for no device."""
        before = {each: self._checksums.pop(each) for each in parameters if each in self._checksums}
        if now := {each: _checksum(each.grad).to(self._device) for each in before if each.grad is not None}:
            old, new = (torch.stack([some[each] for each in now]) for some in (before, now))
            is_same = torch.isclose(old, new, rtol=0, atol=0, equal_nan=True).all(1) | (new[:, 0] == 0)
            self._were_changed.append(streams.HostCopy(~is_same))

    def refuse_changes(self) -> None:
        """As an exchange begins."""
        self.compare(self.parameters)
        found, self._were_changed = self._were_changed, []
        if any(any(some.numbers()) for some in found):
            raise RuntimeError(
                "A gradient has been changed while each rank had only its own part of it: between batches that"
                " accumulate, under `sync_grad=False` or `no_backward_sync`, or after a `loss.backward()` of your own."
                " Clip with `clip_gradients`. Make any other change in `on_after_backward`, or after a"
                " `manual_backward` or `fabric.backward` that exchanges the gradients."
            )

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
def _checksum(grad: Tensor) -> Tensor:
    """The norm and the sum. The same values give the same bits, so a comparison needs no tolerance."""
    values = torch_compat.sparse_parts(grad)[1] if grad.is_sparse else grad
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).float()
    return torch.stack([torch.linalg.vector_norm(values), values.sum()])
