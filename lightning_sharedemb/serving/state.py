"""All of a model's state but its tables, as the tensors of one file."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharedemb.serving.tables import portable
from lightning_sharedemb.weight.views.view import TableView

_OTHERS = "."
"""No entry of a state dict has this name. It holds what safetensors cannot, as the bytes of ``torch.save``."""


def to_file(state: Mapping[str, Any], module: nn.Module) -> dict[str, Tensor]:
    """Of a state of the ``module``."""
    tensors, others = {}, {}
    for name, value in state.items():
        value = value.ordinary("publish()") if isinstance(value, TableView) else value
        if isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter):
            raise TypeError(
                f"'{name}' is a {type(value).__name__}, which a server could not load. Nothing was published. Load a"
                " checkpoint into a model of ordinary tensors, and publish that."
            )
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided
        if is_dense and not (value.is_quantized or value.is_complex()):
            tensors[portable(name)] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        else:
            others[portable(name)] = value
    for name in [portable(name) for name, _ in module.named_parameters()]:
        if name in tensors and tensors[name].isnan().any():
            raise ValueError(f"'{name}' is not finite: it holds nan. Nothing was published. Resume from a checkpoint.")
    if others:
        torch.save(others, data := io.BytesIO())
        tensors[_OTHERS] = torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
        try:
            of_file(tensors)
        except pickle.UnpicklingError as error:
            raise TypeError(
                f"Some of {list(others)} hold objects that a server could not load safely. Nothing was published. Keep"
                " a module's extra state to tensors, numbers, strings, and lists and dicts of those."
            ) from error
    return tensors


def of_file(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = dict(tensors)
    if _OTHERS in state:
        state |= torch.load(io.BytesIO(state.pop(_OTHERS).numpy()), map_location="cpu", weights_only=True)
    return state
