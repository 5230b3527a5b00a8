"""Give values to a model that was built on the ``meta`` device, without ever making a sharded table whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.transport import Transport
from lightning_sharedemb.embedding import allocation, metadata
from lightning_sharedemb.embedding.discovery import EMBEDDINGS, Embedding
from lightning_sharedemb.embedding.errors import DeviceErrors
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.embedding.weight import TableWeight

from .checks import check_memory


def has_meta_tensors(root: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers()))


def materialize(root: nn.Module, embeddings: Sequence[Embedding] = (), transport: Transport | None = None) -> None:
    """Call each layer's ``reset_parameters``, in the order of ``modules()``. With a transport, every rank calls it.

    A tied tensor gets its values once: from its embedding if it has one, else from the first layer that holds it.
    """
    layers = {module: path or type(root).__name__ for path, module in root.named_modules()}
    owners: dict[Tensor, nn.Module] = {}
    for module in sorted(layers, key=lambda module: not isinstance(module, EMBEDDINGS)):
        for tensor in _own_tensors(module):
            if tensor.is_meta:
                owners.setdefault(tensor, module)
    unset = set(owners.values())
    resets = {module: _reset_of(module, path) for module, path in layers.items() if module in unset}
    sharded = [each for each in embeddings if each.why_whole is None and each.weight.is_meta]
    if transport is not None and transport.control.size > 1:
        _shard(sharded, transport)
    for module, reset in resets.items():
        own = [tensor for tensor in _own_tensors(module) if owners.get(tensor) is module]
        in_memory = [tensor for tensor in own if tensor.is_meta]
        for tensor in in_memory:
            torch_compat.replace_memory(tensor, _unset(tensor))
        with _only(module, own), torch.no_grad():
            reset()
        if any(tensor.isnan().any() for tensor in in_memory):
            raise ValueError(
                f"'{layers[module]}' was built on the meta device, and its reset_parameters leaves a parameter or"
                " buffer without values. Set all of them there, or build that layer on the CPU."
            )


def _reset_of(module: nn.Module, path: str) -> Callable[[], None]:
    if reset := torch_compat.reset_method(module):
        return reset
    raise ValueError(
        f"'{path}' was built on the meta device, and {type(module).__name__} has no reset_parameters to give it values."
        " Add that method, or build only the large layers on meta."
    )


def _shard(embeddings: Sequence[Embedding], transport: Transport) -> None:
    """Leave the tables as an earlier run would, with NaN in their rows."""
    control = transport.control
    alike: dict[tuple[int, torch.dtype], list[Table]] = {}
    shares = (math.ceil(each.weight.nbytes / control.size) for each in embeddings)
    check_memory(control, transport.storage_device, sum(shares))
    for embedding in embeddings:
        weight = embedding.weight
        torch_compat.replace_memory(weight, metadata.placeholder(weight.shape, weight.new_empty(0, device="cpu")))
        table = TableWeight.take_over(weight).table
        table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected)
        table.stays_sharded = True
        alike.setdefault((table.width, weight.dtype), []).append(table)
    for (_, dtype), tables in alike.items():
        group = allocation.make_group(tables, dtype, False, transport, DeviceErrors(transport.device))
        group.store.memory.own.fill_(torch.nan)
        for number, table in enumerate(group.tables):
            table.become_sharded(group.seat(number), None)
            table.release()


def _unset(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu")


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


@contextmanager
def _only(module: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """In the block, the module's other tensors are on meta, where nothing can overwrite their values."""
    shown = set(map(id, tensors))
    hidden = []
    for holder in (torch_compat.own_parameters(module), torch_compat.own_buffers(module)):
        for name, tensor in holder.items():
            if tensor is not None and id(tensor) not in shown:
                hidden.append((holder, name, tensor))
                holder[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    try:
        yield
    finally:
        for holder, name, tensor in hidden:
            holder[name] = tensor
