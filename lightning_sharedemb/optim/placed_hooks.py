"""Under placement, a model's hooks run on its own ranks only. The other holders of what it shares follow them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_sharedemb.optim.clipping import Clip
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.weight.weight import TableWeight


class _Checksum(NamedTuple):
    """Two sums of a gradient. Unlike a version counter, they show a write through ``data``."""

    magnitudes: float
    values: float
    rounding: float
    """Relative. Ranks may scale, clip and add the same numbers in different orders."""

    @classmethod
    def of(cls, grad: Tensor) -> Self:
        rounding = max(4 * torch.finfo(grad.dtype).eps, 1e-9)
        return cls(float(grad.abs().sum(dtype=torch.float64)), float(grad.sum(dtype=torch.float64)), rounding)

    def differs_from(self, other: Self) -> bool:
        difference = max(abs(self.magnitudes - other.magnitudes), abs(self.values - other.values))
        return difference > self.rounding * self.magnitudes


class PlacedHooks:
    """Repeats on all ranks what a placed model's hooks have done to shared parameters: freezing, clipping, clearing."""

    def __init__(self, control: Control, shared: Sequence[Tensor | None], layers: Mapping[int, str]) -> None:
        """``shared`` has the tables and shared parameters in one order, with ``None`` for those not held here.

        ``layers`` names those that are no tables, by their place.
        """
        self.clips: list[tuple[int, Clip]] = []
        """With the place of their optimizer. The first rank of its model lists them, until the others have followed."""
        self._control = control
        self._held = {number: parameter for number, parameter in enumerate(shared) if parameter is not None}
        self._layers = layers
        self._trainable = {number: parameter.requires_grad for number, parameter in self._held.items()}

    def follow_freezing(self) -> None:
        """What one rank has frozen or unfrozen, all have. Every rank calls it."""
        changed = {}
        for number, parameter in self._held.items():
            if parameter.requires_grad != self._trainable[number]:
                changed[number] = parameter.requires_grad
        for posted in self._control.gather(Point.FREEZING, changed):
            for number in posted.keys() & self._held.keys():
                self._trainable[number] = posted[number]
                self._held[number].requires_grad = posted[number]

    def follow_gradients(self, repeat_clip: Callable[[int, Clip], None]) -> None:
        """A gradient that one rank has clipped, dropped or zeroed, all have. Every rank calls it."""
        clips, self.clips = apply_to_collection(self.clips, Tensor, Tensor.cpu), []
        dropped = {number for number, parameter in self._held.items() if not _has_gradient(parameter)}
        zeroed = {number for number, parameter in self._held.items() if _is_zeroed(parameter)}
        for some_clips, some_dropped, some_zeroed in self._control.gather(Point.CLEARING, (clips, dropped, zeroed)):
            for place, clip in some_clips:
                repeat_clip(place, clip)
            for number, parameter in self._held.items():
                if number in some_dropped:
                    parameter.grad = None
                elif number in some_zeroed and parameter.grad is not None:
                    parameter.grad.zero_()

    def refuse_uneven_edits(self, stepped: Collection[Tensor]) -> None:
        """Each holder of a shared layer steps its own copy, so all need the same gradient. Every rank calls it."""
        if not self._layers:
            return
        held = {number: each for number, each in self._held.items() if number in self._layers and each in stepped}
        own = {number: _Checksum.of(each.grad) for number, each in held.items() if each.grad is not None}
        first: dict[int, _Checksum] = {}
        for posted in self._control.gather(Point.SHARED_GRADIENTS, own):
            for number, checksum in posted.items():
                if checksum.differs_from(first.setdefault(number, checksum)):
                    raise RuntimeError(
                        f"Under `placement`, a model's hook has changed the gradient of '{self._layers[number]}' on its"
                        " own ranks only, and others share that layer. Use `self.clip_gradients` or `loss_weights`, or"
                        " change it in a Trainer callback, which every rank runs."
                    )


def _has_gradient(parameter: Tensor) -> bool:
    if isinstance(parameter, TableWeight) and (gradient := parameter.table.gradient):
        return gradient.exists(parameter.table.number)
    return parameter.grad is not None


def _is_zeroed(parameter: Tensor) -> bool:
    if isinstance(parameter, TableWeight) and (gradient := parameter.table.gradient):
        return gradient.is_zeroed(parameter.table.number)
    return parameter.grad is not None and not parameter.grad.is_sparse and not parameter.grad.any()
