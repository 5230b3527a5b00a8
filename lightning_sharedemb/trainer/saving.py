"""Save a state with every table whole, while no rank holds a table in memory."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.memory import format_bytes
from lightning_sharedemb.files import paths
from lightning_sharedemb.files.checkpoint import mapped, together, writer
from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.files.replacing import explaining_full_target, replacing
from lightning_sharedemb.optim.state import Rows
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.table import max_norm
from lightning_sharedemb.table.keyed.state import Deferred
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.sharded import ById, ByKey, KeyOrder, Sharded
from lightning_sharedemb.weight.views.view import TableView
from lightning_sharedemb.weight.weight import TableWeight


def holders(state: Any) -> Control | None:
    """The ranks that the tables in a state are sharded over. A Trainer that has not run yet does not know them."""
    for value in torch_compat.leaves(state.get("state_dict", {}), lambda value: isinstance(value, Deferred)):
        if isinstance(value, TableView | Deferred) and value.table and value.table.control.size > 1:
            return value.table.control
    return None


def save(state: Any, control: Control, path: PathLike, follow_link: bool) -> None:
    """Replace the file at rank 0's ``path``. Every rank calls it, and any of them may find the disk full."""
    with explaining_full_target(path):
        write(state, control, 0, partial(replacing, path, follow_link))


def write(state: Any, control: Control, owner: int, open_file: Callable[[], AbstractContextManager[IO[bytes]]]) -> None:
    """Write an archive to the file that the rank ``owner`` opens. Every rank calls it."""
    outline = _Outline(state, control, owner)
    if control.rank != owner:
        together.fill(control, owner, outline.tensors, None, ())
        return
    blanks = mapped.map_tensors(mapped.NO_FILE, outline.tensors)
    with open_file() as file:
        skeleton = writer.Skeleton(outline.filled(blanks), file, blanks)
        skeleton.seal(together.fill(control, owner, outline.tensors, file, skeleton.gaps))


def spooled(state: Any, control: Control, beside: PathLike) -> Any:
    """For a plugin, on rank 0: the state with ordinary tensors, mapped from a temporary file. Every rank calls it."""
    outline, local = _Outline(state, control, 0), paths.local_path(beside)
    if not outline.tensors:
        return outline.filled([])
    folder, remedy = tempfile.gettempdir(), paths.SET_TMPDIR
    if local is not None:
        folder, remedy = os.path.dirname(local), "Free some space there, or save to another disk."
    gaps = mapped.side_by_side(outline.tensors)
    with paths.explaining_full_disk(f"write a temporary file of {format_bytes(gaps[-1].stop)} in {folder}", remedy):
        if control.rank == 0:
            os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) if control.rank == 0 else nullcontext() as file:
            together.fill(control, 0, outline.tensors, file, gaps)
            if file is None:
                return None
            return outline.filled(mapped.map_tensors(file.fileno(), outline.tensors))


class _Sparse(NamedTuple):
    """Optimizer state that has rows for only some ids."""

    ids: Sharded
    values: Sharded
    shape: tuple[int, ...]


class _Outline:
    """A state, and the sharded ``tensors`` in it. Every rank makes one. A table under several keys is there once."""

    def __init__(self, state: Any, control: Control, owner: int) -> None:
        self.tensors: list[Sharded] = []
        self._control = control
        self._is_owner = control.rank == owner
        self._seen: dict[Table | Deferred, Any] = {}
        self._orders: dict[Deferred, KeyOrder] = {}
        self._state = _replaced(state, self._outline_of)
        control.barrier(Point.CHECKPOINT)

    def filled(self, tensors: list[Tensor]) -> Any:
        """The state with ordinary tensors in place of the sharded ones."""
        return _replaced(self._state, partial(_filled, dict(zip(self.tensors, tensors))))

    def _outline_of(self, value: Any) -> Any:
        if isinstance(value, TableWeight) and value.sharded:
            value = value.detach()
        if isinstance(value, TableView):
            if (table := value.table) is None:
                return value.ordinary("a checkpoint") if self._is_owner else None
            if table not in self._seen:
                max_norm.apply_together(table, _where(table, "weight"))
                self._seen[table] = self._by_id(Rows(table.rows, table, "weight"), table.readable_shards())
            return self._seen[table]
        if isinstance(value, Deferred):
            if value not in self._seen:
                self._seen[value] = self._by_key(value)
            return self._seen[value]
        if isinstance(value, Rows):
            return self._sparse(value) if value.local.is_sparse else self._by_id(value)
        return value

    def _by_id(self, rows: Rows, shards: list[Tensor] | None = None) -> Any:
        local, table, name = rows
        fills_its_memory = local.is_cpu and local.untyped_storage().nbytes() == local.nbytes
        if table.control.size == 1 and (fills_its_memory or self._control.size > 1):
            return local
        return self._add(ById(table.control, _where(table, name), local, table.row_map, shards))

    def _by_key(self, deferred: Deferred) -> Any:
        table, keys = deferred.table, deferred._replace(column=None)
        if table.group.control.size != self._control.size:  # no run has had it
            return deferred.whole()
        if keys not in self._orders:
            row_bytes = table.width * table.dtype.itemsize
            self._orders[keys] = KeyOrder(table.group.control, _where(table, keys.label), keys.local(), row_bytes)
        return self._add(ByKey(self._orders[keys], _where(table, deferred.label), deferred.local()))

    def _sparse(self, rows: Rows) -> Any:
        local, table, name = rows
        if table.control.size == 1:
            return local
        indices, values = torch_compat.sparse_parts(local)
        ids, where = table.row_map.ids(table.control.rank, indices[0]), _where(table, name)
        order = KeyOrder(table.control, where, ids, table.width * values.itemsize)
        shape = table.count, *local.shape[1:]
        return _Sparse(self._add(ByKey(order, where, ids)), self._add(ByKey(order, where, values)), shape)

    def _add(self, tensor: Sharded) -> Sharded:
        """Ranks whose hooks have left other tensors in the state, or the same in another order, find out here."""
        self._control.barrier(tensor.where)
        self.tensors.append(tensor)
        return tensor


def _where(table: Table, part: str) -> Where:
    return Point.CHECKPOINT.of(f"{table.name!r} ({part})")


def _filled(tensors: Mapping[Sharded, Tensor], value: Any) -> Any:
    if isinstance(value, _Sparse):
        ids, values = tensors[value.ids], tensors[value.values]
        return torch.sparse_coo_tensor(ids[None], values, value.shape, check_invariants=False, device="cpu")
    return tensors[value] if isinstance(value, Sharded) else value


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply ``replace`` to all that dictionaries and lists hold, in copies, since a callback may be using them."""
    if not isinstance(value, dict | list):
        return replace(value)
    result = value
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        new = _replaced(value[key], replace)
        if new is not value[key]:
            if result is value:
                result = copy.copy(value)
            result[key] = new
    return result
