"""Give the ranks the same buffers. A model may register, set, resize, cast or remove one at any time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.sync.values import equalize

_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class _BufferSpec:
    """A buffer, apart from its values. One that is ``None`` has no shape."""

    is_saved: bool
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    is_strided: bool = True
    same_as: str | None = None
    """An earlier buffer that is the same tensor."""
    is_cpu: bool = field(default=True, compare=False)
    """If not, a copy goes to the device of its module."""


class ChangedBuffers:
    """Keeps the buffers of some models equal to rank 0's, where nothing tells when an evaluation begins."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._versions = self._describe(self._buffers())

    def may_differ(self) -> bool:
        """Small ones are not worth a guess, since a write through ``.data`` leaves no trace."""
        buffers = self._buffers()
        is_small = sum(buffer.numel() * buffer.itemsize for buffer in buffers) <= _SMALL_BYTES
        return (bool(buffers) and is_small) or self._describe(buffers) != self._versions

    def equalize(self, control: Control) -> None:
        """Every rank calls it. A graph that has saved a buffer stays valid."""
        for model in self._models:
            buffers = [buffer.data for buffer in common_buffers(control, model, control.everyone)]
            equalize(control, Point.BUFFERS, buffers, 0, control.everyone)
        self._versions = self._describe(self._buffers())

    def _buffers(self) -> list[Tensor]:
        return [buffer for model in self._models for buffer in model.buffers()]

    def _describe(self, buffers: Sequence[Tensor]) -> list[tuple[int, int]]:
        return [(id(buffer), 0 if buffer.is_inference() else torch_compat.version(buffer)) for buffer in buffers]


def modules_outside_metrics(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Named modules, less torchmetrics, whose state belongs to each rank."""
    if not isinstance(module, Metric):
        yield path, module
        for name, child in module.named_children():
            yield from modules_outside_metrics(child, f"{path}.{name}" if path else name)


@torch.inference_mode(False)  # or training could not use a buffer that arrives during evaluation
def common_buffers(
    control: Control, module: nn.Module, ranks: Ranks, source: int | None = None, idle: Ranks = (), sparse: bool = False
) -> list[Tensor]:
    """Give ``ranks`` the kinds of buffer that ``source`` has, and return those whose values can now be copied.

    The source is the first rank by default. The ``idle`` ranks have not run the model lately, so their shapes count for
    nothing. A cache, which is a buffer that is not saved, is left as it is wherever it differs and has a value.
    Sparse buffers travel here, whole: those of another kind, and with ``sparse`` all of them.
    """
    source = ranks[0] if source is None else source
    parts = dict(modules_outside_metrics(module))
    found = dict(zip(ranks, control.gather(Point.BUFFERS, describe(module), ranks)))
    wanted = found[source]
    left_alone = set()
    differing = set()
    for rank, own in found.items():
        for name in own.keys() | wanted.keys():
            if own.get(name) == wanted.get(name):
                continue
            if name in own and own[name].shape is not None and not own[name].is_saved:
                left_alone.add(name)
            else:
                differing.add((name, rank))
    if sparse:
        differing.update(product([name for name in wanted.keys() - left_alone if not wanted[name].is_strided], idle))
    if differing:
        _refuse_other_shapes({rank: found[rank] for rank in ranks if rank == source or rank not in idle})
        names = sorted({name for name, _ in differing if name in wanted and wanted[name].shape is not None})
        sent = {name: _buffer(parts, name).detach().to("cpu", copy=True) for name in names if control.rank == source}
        sent = control.broadcast(Point.BUFFERS, sent, source, ranks)
        for name in wanted | found[control.rank]:
            if (name, control.rank) in differing:
                _adopt(parts, name, wanted.get(name), sent.get(name), getattr(module, "device", "cpu"))
    common = [name for name, each in wanted.items() if each.shape is not None and not each.same_as]
    return [_buffer(parts, name) for name in common if name not in left_alone]


def describe(module: nn.Module) -> dict[str, _BufferSpec]:
    """Its buffers outside torchmetrics, by name."""
    specs = {}
    first_names: dict[int, str] = {}
    for path, part in modules_outside_metrics(module):
        for key, buffer in torch_compat.own_buffers(part).items():
            name, is_saved = f"{path}.{key}".lstrip("."), torch_compat.is_persistent(part, key)
            specs[name] = _BufferSpec(is_saved)
            if buffer is not None:
                shape, is_strided = tuple(buffer.shape), buffer.layout is torch.strided
                same_as = first_names.get(id(buffer))
                specs[name] = _BufferSpec(is_saved, shape, buffer.dtype, is_strided, same_as, buffer.is_cpu)
                first_names.setdefault(id(buffer), name)
    return specs


def prepare_to_load(module: nn.Module, wanted: dict[str, _BufferSpec], state: Mapping[str, Any]) -> None:
    """Give ``module`` the saved buffers of a copy that has changed them, from its description and its state dict."""
    parts, own = dict(modules_outside_metrics(module)), describe(module)
    for name in wanted | own:
        new = wanted.get(name)
        if new == own.get(name) or not (new or own[name]).is_saved or name.rpartition(".")[0] not in parts:
            continue
        if new is None or new.shape is None or name in state:
            _adopt(parts, name, new, state.get(name), "cpu")


def _refuse_other_shapes(found: dict[int, dict[str, _BufferSpec]]) -> None:
    """Ranks that have each computed another shape hold parts of the value, so none of them has the model's."""
    for name in sorted(set().union(*found.values())):
        shapes = [own[name].shape if name in own and own[name].is_saved else None for own in found.values()]
        if len(set(shapes) - {None}) > 1:
            raise ValueError(
                f"The buffer '{name}' has the shapes {shapes} on ranks {list(found)}, so it cannot be kept equal."
                " Give it one shape, or register it with persistent=False."
            )


def _buffer(parts: dict[str, nn.Module], name: str) -> Tensor:
    path, _, key = name.rpartition(".")
    return torch_compat.own_buffers(parts[path])[key]


@torch.inference_mode(False)
def _adopt(
    parts: dict[str, nn.Module], name: str, wanted: _BufferSpec | None, values: Tensor | None, device: Any
) -> None:
    path, _, key = name.rpartition(".")
    if path not in parts:
        raise ValueError(
            f"The buffer '{name}' cannot be copied, because this rank has no layer '{path}'. Add layers on every rank,"
            " such as in `setup`."
        )
    part = parts[path]
    if hasattr(part, key) and (wanted is None or key not in torch_compat.own_buffers(part)):
        delattr(part, key)
    if wanted is None:
        return
    if wanted.same_as:
        values = _buffer(parts, wanted.same_as)
    elif values is not None:
        values = values.to("cpu" if wanted.is_cpu else device, copy=True)
    part.register_buffer(key, values, persistent=wanted.is_saved)
