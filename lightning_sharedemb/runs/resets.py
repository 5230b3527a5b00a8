"""Run the methods that initialise the layers of a model on ``meta``, and check that they set every value."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.weight.weight import TableWeight

_MARKS = (0xA5, 0x5A)
"""Bytes that stand for no value in an integer or a bool, as NaN does in a float."""


class _Slot(NamedTuple):
    """The place of a parameter or a buffer, which a method may fill with another tensor."""

    layer: nn.Module
    name: str

    @property
    def holder(self) -> dict[str, Any]:
        parameters = torch_compat.own_parameters(self.layer)
        return parameters if self.name in parameters else torch_compat.own_buffers(self.layer)

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.name]


class Resets:
    """Each layer's ``reset_parameters``, children first as in their constructors, and Transformers' initialisation.

    A tied tensor gets its values once: from its embedding if it has one, else from the first layer that holds it.
    """

    def __init__(self, root: nn.Module) -> None:
        self._paths = {layer: path or type(root).__name__ for path, layer in root.named_modules()}
        owners: dict[Tensor, _Slot] = {}
        for slot in sorted(_slots(root), key=lambda slot: not isinstance(slot.layer, EMBEDDINGS)):
            if slot.tensor.is_meta:
                owners.setdefault(slot.tensor, slot)
        self._unset = dict.fromkeys(owners.values())
        self._holders = {slot.layer for slot in self._unset}
        self._methods = list(dict(self._find_methods(root, in_transformer=False)).items())
        reached = {layer for module, _ in self._methods for layer in module.modules()}
        for layer, _ in self._unset:
            if layer not in reached:
                raise ValueError(
                    f"'{self._paths[layer]}' was built on the meta device, and {type(layer).__name__} has no"
                    " reset_parameters to give it values. Add that method, or build only the large layers on meta."
                )

    def lost_writes(self) -> dict[str, Tensor]:
        """The tensors of torch's layers that were written to after their construction, where no method repeats that."""
        lost = {}
        within = {layer for module, _ in self._methods for child in module.children() for layer in child.modules()}
        for module, methods in self._methods:
            if module in within or not methods[-1].__module__.startswith("torch.nn."):
                continue
            with _only(module, ()):
                methods[-1]()
                usual = {slot: torch_compat.version(slot.tensor) for slot in _slots(module) if slot.layer is module}
            for slot, writes in usual.items():
                if slot in self._unset and torch_compat.version(slot.tensor) > writes:
                    lost[f"{slot.name} of '{self._paths[module]}'"] = slot.tensor
        return lost

    def run(self, control: Control) -> None:
        """Every rank calls it. An integer may equal a mark by chance, so the methods then run again with another."""
        for layer in self._holders:
            if isinstance(layer, nn.RNNBase):
                torch_compat.change_tensors(layer, _allocate)
        random_state = torch.get_rng_state()
        marked: dict[_Slot, Any] = {slot: True for slot in self._unset if not _has_nan(slot.tensor.dtype)}
        for mark in _MARKS:
            torch.set_rng_state(random_state)
            for slot in self._unset:
                _fill(slot.tensor, mark)
            for module, methods in self._methods:
                with _only(module, self._unset), torch.no_grad():
                    for method in methods:
                        method()
            self._refuse_unset([slot for slot in self._unset if _holds_nan(slot.tensor)])
            marked = {slot: before & _is_marked(slot.tensor, mark) for slot, before in marked.items()}
            marked = {slot: where for slot, where in marked.items() if where.any()}
            if not control.agree(Point.FIRST_VALUES, bool(marked))[0]:
                return
        self._refuse_unset(list(marked))

    def _find_methods(self, module: nn.Module, in_transformer: bool) -> Iterator[tuple[nn.Module, list[Any]]]:
        if self._holders.isdisjoint(module.modules()):
            return
        methods: list[Callable[[], None]] = []
        if _is_transformer(module) and not in_transformer:  # which passes the call on to the models within it
            methods.append(partial(_initialize_transformer, module))
        for child in module.children():
            yield from self._find_methods(child, in_transformer or bool(methods))
        if reset := torch_compat.reset_method(module):
            methods.append(reset)
        if methods:
            yield module, methods

    def _refuse_unset(self, slots: Sequence[_Slot]) -> None:
        if slots:
            raise ValueError(
                f"'{self._paths[slots[0].layer]}' was built on the meta device, and reset_parameters leaves its"
                f" '{slots[0].name}' without values. Set every parameter and buffer there, or build it on the CPU."
            )


def _is_transformer(module: nn.Module) -> bool:
    """Whether it is a model of Hugging Face's Transformers, which is not imported just to find out."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _initialize_transformer(model: Any) -> None:
    for layer in model.modules():
        vars(layer).pop("_is_hf_initialized", None)  # with which it would pass over the layer
    model.initialize_weights()


def _slots(module: nn.Module) -> Iterator[_Slot]:
    for layer in module.modules():
        for holder in (torch_compat.own_parameters(layer), torch_compat.own_buffers(layer)):
            yield from (_Slot(layer, name) for name, tensor in holder.items() if tensor is not None)


@contextmanager
def _only(module: nn.Module, shown: Collection[_Slot]) -> Iterator[None]:
    """In the block, the other tensors of the module and its children are on meta, where writes have no effect."""
    hidden = {slot: slot.tensor for slot in _slots(module) if slot not in shown}
    for slot, tensor in hidden.items():
        slot.holder[slot.name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    try:
        yield
    finally:
        for slot, tensor in hidden.items():
            slot.holder[slot.name] = tensor


def _has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _allocate(tensor: Tensor) -> None:
    if tensor.is_meta:
        torch_compat.replace_memory(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))


def _fill(tensor: Tensor, mark: int) -> None:
    """A sharded table starts with NaN in its rows."""
    _allocate(tensor)
    if not _has_nan(tensor.dtype):
        tensor.untyped_storage().fill_(mark)  # type: ignore[attr-defined]
    elif not isinstance(tensor, TableWeight):
        tensor.detach().fill_(torch.nan)


def _holds_nan(tensor: Tensor) -> bool:
    if isinstance(tensor, TableWeight):
        rows = tensor.table.rows
        return rows.numel() > 0 and bool(rows.max().isnan())  # with no mask of the shard's size
    return bool(tensor.isnan().any())


def _is_marked(tensor: Tensor, mark: int) -> Tensor:
    return (tensor.contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize) == mark).all(1)
