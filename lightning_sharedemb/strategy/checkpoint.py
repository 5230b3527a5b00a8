"""Write and read one ordinary checkpoint file, with every table whole, while no rank holds a table in memory."""

import copy
import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.distributed.tensors import gather, whole_rows
from lightning_sharedemb.embedding.initializer import block_rows
from lightning_sharedemb.embedding.keyed.state import Deferred
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.embedding.views.view import TableView
from lightning_sharedemb.embedding.weight import TableWeight
from lightning_sharedemb.joint import compat
from lightning_sharedemb.optim.managed import ManagedOptimizer
from lightning_sharedemb.optim.state import Rows, saved_state
from lightning_sharedemb.storage import archive
from lightning_sharedemb.storage.checkpoint import KEY, read
from lightning_sharedemb.storage.mapped import spool


class CheckpointFiles(TorchCheckpointIO):
    """Writes beside the target and renames. Reads by mapping, and refuses a damaged file."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin that uses it. Pass one in `plugins`.")
        archive.save(checkpoint, path)

    @override
    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read(path, weights_only)


def optimizer_state(managed: ManagedOptimizer, control: Control) -> dict[str, Any]:
    """An optimizer's state as its model's first rank has it, with :class:`Rows` for shards. Every rank calls it."""
    saved, source = saved_state(managed), managed.ranks[0]
    if source == 0:
        return saved
    shards = {
        number: state
        for number, state in saved["state"].items()
        if any(isinstance(value, Rows | Deferred) for value in state.values())
    }
    sent = {}
    if control.rank == source:
        sent = {**saved, "state": {n: state for n, state in saved["state"].items() if n not in shards}}
    first = control.broadcast(Point.CHECKPOINT, move_data_to_device(sent, "cpu"), source)
    return {**first, "state": dict(sorted({**first["state"], **shards}.items()))}


def without_aliases_of_grown(state: dict[str, Any], root: nn.Module) -> dict[str, Any]:
    """A growable table loads its own rows. A layer that is tied to it would refuse their shape, so it gets itself."""
    modules = dict(root.named_modules(remove_duplicate=False))
    growable = {path: each for path, each in modules.items() if isinstance(each, SharedEmbedding) and each.growable}
    weights = {table.weight for path, table in growable.items() if f"{path}.weight" in state}
    state = copy.copy(state)
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if parameter in weights and name in state and name.removesuffix(".weight") not in growable:
            state[name] = parameter
    return state


def add_positions(checkpoint: dict[str, Any], control: Control, placement: Mapping[str, Sequence[int]] | None) -> None:
    """Lightning keeps only rank 0's position in a stateful loader. Where they differ, keep every rank's."""
    found = control.gather(Point.CHECKPOINT, pickle.dumps(compat.loader_states(checkpoint)))
    if len(set(found)) > 1:
        states = [pickle.loads(data) for data in found]
        checkpoint[KEY]["loaders"] = {"placement": _as_lists(placement), "states": states}


def take_own_positions(
    checkpoint: dict[str, Any], control: Control, placement: Mapping[str, Sequence[int]] | None
) -> None:
    saved, states = checkpoint.get(KEY, {}).get("loaders"), compat.loader_states(checkpoint)
    if saved is None or states is None:
        return
    if len(saved["states"]) == control.size and saved["placement"] == _as_lists(placement):
        states[:] = saved["states"][control.rank] or ()
    else:
        rank_zero_warn(
            f"The checkpoint has a position in the training loaders for each of {len(saved['states'])} ranks, and this"
            " run has other ranks or another placement. All take rank 0's position, so they may repeat or skip data."
            " To go on exactly where the run stopped, resume it on the same ranks."
        )


def _as_lists(placement: Mapping[str, Sequence[int]] | None) -> dict[str, list[int]]:
    return {name: sorted(ranks) for name, ranks in (placement or {}).items()}


def assemble(value: Any, control: Control, receiver: int, beside: Any, done: dict[Any, Any] | None = None) -> Any:
    """Replace each stand-in for sharded rows by a whole tensor that is mapped from a temporary file.

    Every rank calls it, and only ``receiver`` gets tensors. A table that stands under several keys is stored once.
    """
    done = {} if done is None else done
    if isinstance(value, TableWeight) and value.sharded:
        value = value.detach()
    if isinstance(value, TableView):
        if (table := value.table) is None:
            return value.ordinary("a checkpoint") if control.rank == receiver else None
        if id(table) not in done:
            done[id(table)] = _whole(Rows(table.rows, table), receiver, beside)
        return done[id(table)]
    if isinstance(value, Deferred):  # the others answer from their next meeting
        return value.whole(partial(spool, beside=beside), done) if control.rank == receiver else None
    if isinstance(value, Rows):
        return _whole(value, receiver, beside)
    if isinstance(value, dict | list):
        given = value
        keys = list(given) if isinstance(given, dict) else range(len(given))
        for key in keys:
            if (whole := assemble(given[key], control, receiver, beside, done)) is not given[key]:
                value = copy.copy(given) if value is given else value  # a callback may still be using it
                value[key] = whole
    return value


def _whole(rows: Rows, receiver: int, beside: Any) -> Tensor | None:
    local, table = rows
    control, shape = table.control, (table.count, *local.shape[1:])
    where = Point.CHECKPOINT.of(repr(table.name))
    if control.size == 1 and local.is_cpu and (local.is_sparse or local.untyped_storage().nbytes() == local.nbytes):
        return local

    def collect(chunks: Iterator[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return spool(chunks, shape, dtype, beside) if control.rank == receiver else deque(chunks, maxlen=0) or None

    if not local.is_sparse:
        return collect(whole_rows(control, where, local, table.row_map, receiver), shape, local.dtype)
    indices, values = torch_compat.sparse_parts(local)
    counts, step = control.gather(where, len(values)), block_rows(table.width)

    def parts(tensor: Tensor) -> Iterator[Tensor]:
        for start in range(0, max(counts), step):
            yield from (part.cpu() for part in gather(control, where, tensor[start : start + step], to=receiver))

    ids = collect(parts(table.row_map.ids(control.rank, indices[0])), (sum(counts),), torch.int64)
    values = collect(parts(values), (sum(counts), *shape[1:]), local.dtype)
    return None if ids is None else torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)
