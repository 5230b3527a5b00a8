"""Under placement, a model's hooks run on its own ranks only. The other holders of what it shares follow them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_sharedemb.optim.clipping import Clip
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.weight.weight import TableWeight


class _Checksum(NamedTuple):
    """Two sums of a tensor. Unlike a version counter, they show a write through ``data``."""

    magnitudes: float
    values: float
    rounding: float
    """Relative. Ranks may scale, clip and add the same numbers in different orders."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        rounding = max(4 * torch.finfo(tensor.dtype).eps, 1e-9)
        return cls(float(tensor.abs().sum(dtype=torch.float64)), float(tensor.sum(dtype=torch.float64)), rounding)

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
        self._as_stepped: dict[int, _Checksum] = {}
        """Of the layers' weights after their last update."""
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

    @contextmanager
    def stepping_layers(self, optimizers: Iterable[ManagedOptimizer]) -> Iterator[None]:
        """Each holder of a shared layer steps its own copy, so all need the same weights and gradient."""
        stepped = {each for managed in optimizers for each, _ in managed.shared}
        held = {number: each for number, each in self._held.items() if number in self._layers and each in stepped}
        if self._layers:
            self._refuse_uneven_edits(held)
        yield
        self._as_stepped |= {number: _Checksum.of(each) for number, each in held.items()}

    def _refuse_uneven_edits(self, held: Mapping[int, Tensor]) -> None:
        """Copies may drift apart by rounding. So weights count only at first, or if some copies have changed."""
        own = {}
        for number, each in held.items():
            weights, last = _Checksum.of(each), self._as_stepped.get(number)
            own[number, "weights"] = weights, last and weights != last
            if each.grad is not None:
                own[number, "gradient"] = _Checksum.of(each.grad), None
        first: dict[tuple[int, str], tuple[_Checksum, bool | None]] = {}
        for posted in self._control.gather(Point.SHARED_GRADIENTS, own):
            for (number, part), (checksum, has_changed) in posted.items():
                other, other_has_changed = first.setdefault((number, part), (checksum, has_changed))
                if checksum.differs_from(other) and (has_changed is None or has_changed != other_has_changed):
                    raise RuntimeError(
                        f"Under `placement`, a model's hook has changed the {part} of '{self._layers[number]}' on its"
                        " own ranks only, and others share that layer. Make the change in a Trainer callback, which"
                        " every rank runs. For a gradient, `self.clip_gradients` and `loss_weights` work too."
                    )


def _has_gradient(parameter: Tensor) -> bool:
    if isinstance(parameter, TableWeight) and (gradient := parameter.table.gradient):
        return gradient.exists(parameter.table.number)
    return parameter.grad is not None


def _is_zeroed(parameter: Tensor) -> bool:
    if isinstance(parameter, TableWeight) and (gradient := parameter.table.gradient):
        return gradient.is_zeroed(parameter.table.number)
    return parameter.grad is not None and not parameter.grad.is_sparse and not parameter.grad.any()
