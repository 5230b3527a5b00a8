"""Save a state with every table whole, while no rank holds a table in memory."""

import copy
import os
import tempfile
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.memory import format_bytes
from lightning_sharedemb.files import paths
from lightning_sharedemb.files.checkpoint import mapped, together, writer
from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.files.replacing import explaining_full_target, replacing
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.sharded import Orders, Sharded, SparseRows
from lightning_sharedemb.weight.views.view import TableView
from lightning_sharedemb.weight.weight import TableWeight


def holders(state: Any) -> Control | None:
    """The ranks that the tables in a state are sharded over. A Trainer that has not run yet does not know them."""
    for value in torch_compat.leaves(state.get("state_dict", {})):
        if isinstance(value, TableView) and value.is_whole_source and value.matrix.table.control.size > 1:
            return value.matrix.table.control
        if fsdp.holds(value):
            return Control.current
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


class _Outline:
    """A state, and the sharded ``tensors`` in it. Every rank makes one. A table under several keys is there once."""

    def __init__(self, state: Any, control: Control, owner: int) -> None:
        self.tensors: list[Sharded] = []
        self._control = control
        self._is_owner = control.rank == owner
        self._seen: dict[Hashable, Any] = {}
        self._orders: Orders = {}
        self._state = _replaced(state, self._outline_of)
        control.barrier(Point.CHECKPOINT)

    def filled(self, tensors: list[Tensor]) -> Any:
        """The state with ordinary tensors in place of the sharded ones."""
        return _replaced(self._state, partial(_filled, dict(zip(self.tensors, tensors))))

    def _outline_of(self, value: Any) -> Any:
        if fsdp.holds(value):
            return self._add(fsdp.Gathered(self._control, Point.CHECKPOINT, value))
        if isinstance(value, TableWeight) and value.sharded:
            value = value.detach()
        if not isinstance(value, TableView):
            return value
        key = (value.source.table, value.source.key) if value.is_whole_source else None
        if key in self._seen:
            return self._seen[key]
        blocks = value.source.blocks() if key else None
        if blocks is None:
            return value.ordinary("a checkpoint") if self._is_owner else None
        if isinstance(blocks, SparseRows):
            self._seen[key] = blocks._replace(ids=self._add(blocks.ids), values=self._add(blocks.values))  # type: ignore[arg-type]
        else:
            if blocks.source not in self._seen:  # A keyed table gives new views under each of its names.
                self._seen[blocks.source] = self._add(blocks)
            self._seen[key] = self._seen[blocks.source]
        return self._seen[key]

    def _add(self, value: Sharded) -> Sharded | Tensor:
        """Ranks whose hooks have left other tensors in the state, or the same in another order, find out here."""
        if value.as_tensor is not None:
            return value.as_tensor
        if value.control.size != self._control.size:  # no run on these ranks has had it
            return value.whole()
        self._control.barrier(value.purpose.where)
        value.prepare(self._orders)
        self.tensors.append(value)
        return value


def _filled(tensors: Mapping[Sharded, Tensor], value: Any) -> Any:
    if isinstance(value, SparseRows):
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
