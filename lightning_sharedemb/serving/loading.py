"""Serve a model from a folder, and follow the folder's later versions.

Everything that is new is read and checked before the model changes at all.
"""

import copy
import errno
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.serving import state, tables
from lightning_sharedemb.serving.changes import Change, merged
from lightning_sharedemb.serving.folder import MANIFEST, Folder
from lightning_sharedemb.serving.holders import HeldTable, ServedTensors
from lightning_sharedemb.serving.manifest import Manifest, PartEntry, TableEntry
from lightning_sharedemb.transport.copies import room_for_copy
from lightning_sharedemb.weight.weight import TableWeight

M = TypeVar("M", bound=nn.Module)
State = dict[str, Any]

_ATTEMPTS = 100
_manifests: WeakKeyDictionary[nn.Module, Manifest] = WeakKeyDictionary()
"""The version that each served model has got last."""
_entries = WeakIdKeyDictionary()
"""For the rows of each served table, what they hold, and torch's count of the writes to them at that time."""


def load_published(module: M, folder: PathLike) -> M:
    """Make ``module`` the latest version that :func:`publish` has written to a folder or an fsspec URL, and return it.

    It needs one process and no Trainer. The module is frozen and put in evaluation mode, and its tables stay in the
    bits that they were published in. A later call applies only what is new, in place, so no other thread may use the
    module meanwhile. After an error the module is as it was.
    """
    source = Folder(folder)
    manifest = source.manifest()
    if manifest is None:
        raise FileNotFoundError(
            errno.ENOENT,
            f"Nothing is published in {source.location}: its {MANIFEST} is missing. Name the folder that was given to"
            " publish, once the first call of that has ended.",
        )
    if isinstance(module, nn.Module) and module not in _manifests and hasattr(module, "configure_model"):
        module.configure_model()  # type: ignore[operator]
    for _ in range(_ATTEMPTS):
        try:
            with torch.inference_mode(False), torch.no_grad():
                if _load(module, source, manifest):
                    buffers.trim()
            return module
        except FileNotFoundError:  # A writer removes the files that its version has no use for.
            later = source.manifest()
            if later is None or later == manifest:
                raise
            manifest = later
    raise RuntimeError(f"New versions come to {source.location} faster than one can be read. Publish less often.")


def _load(module: nn.Module, folder: Folder, manifest: Manifest) -> bool:
    """Returns whether anything was new."""
    held = tables.tables_for(module, manifest.tables, folder.location)
    updates = [_Refresh(table, entry, folder) for table, entry in zip(held, manifest.tables)]
    if _manifests.get(module) == manifest and all(update.has == update.entry for update in updates):
        return False
    published = state.of_file(folder.read(manifest.state))
    own = tables.other_state(module, held)
    tables.check_names(published, map(tables.portable, own), folder.location)
    changes = [update.prepare() for update in updates]
    with interrupts.held():
        loaded = _load_other_state(module, own, published, folder.location)
        for change in changes:
            change()
        module.load_state_dict(loaded, strict=False)  # again, for hooks that read the tables
        if module not in _manifests:
            module.eval()
            module.requires_grad_(False)
        _manifests[module] = manifest
    return True


def _load_other_state(module: nn.Module, own: State, published: State, folder: str) -> State:
    """Returns what it has loaded. ``load_state_dict`` keeps what it has copied before an error, so that is undone."""
    lost = [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in own]
    if lost:
        raise ValueError(f"{lost[:5]} are on the meta device, and in no state dict. Build them on the CPU.")
    on_meta = any(isinstance(value, Tensor) and value.is_meta for value in own.values())
    before, loaded = copy.copy(own), copy.copy(own)  # with its metadata
    before.update({name: copy.deepcopy(value) for name, value in own.items() if not is_lazy(value)})
    loaded.update({name: _like(published[tables.portable(name)], value) for name, value in own.items()})
    try:
        module.load_state_dict(loaded, strict=False, assign=on_meta)
    except Exception as error:
        module.load_state_dict(before, strict=False, assign=on_meta)
        if "size mismatch" in str(error):
            raise tables.another_model(folder, str(error).splitlines()[1].strip().rstrip(".")) from error
        raise
    return loaded


def _like(value: Any, own: Any) -> Any:
    """For a value that takes the place of one on the meta device."""
    return value.to(own.dtype) if isinstance(own, Tensor) and own.is_meta else value


class _Refresh:
    """What a served table needs in order to become a published ``entry``."""

    def __init__(self, table: HeldTable, entry: TableEntry, folder: Folder) -> None:
        if isinstance(table.weight, TableWeight) and table.weight.table.in_run:
            raise RuntimeError(f"'{table.name}' is in use by a run. Give load_published a new model.")
        self.table, self.entry, self._folder = table, entry, folder
        self._dtype = table.served_dtype(entry.rows)
        self._tensors = table.served()
        self.has: TableEntry | None = None
        """What it holds now, if it has been served in this format and nothing has written to it since."""
        if self._tensors is not None and self._tensors.rows in _entries:
            has, writes = _entries[self._tensors.rows]
            if writes == torch_compat.version(self._tensors.rows) and has.rows == entry.rows:
                self.has = has

    def prepare(self) -> Callable[[], None]:
        """Read what is new. The function that it returns changes the table, and reads nothing."""
        if self._tensors is not None and self.has is not None and _layout(self.has) == _layout(self.entry):
            return partial(self._change, self._tensors, list(self._patches(self._tensors.keys)))
        shape, like = (self.entry.count, self.entry.rows.stored_width), torch.empty(0, device=self.table.device)
        remedy = "Publish the model with fewer bits, or serve it on a larger machine."
        room = room_for_copy("load_published", self.table.name, shape, like.to(self._dtype), 1, remedy)
        rows = buffers.with_huge_pages(room)
        tensors = ServedTensors(rows, like.new_empty(len(rows), dtype=torch.int64) if self.table.has_keys else None)
        for span, old_span, changes in self._news():
            _write(tensors, span, merged([*self._held(old_span), *changes]))
        return partial(self._change, tensors, [])

    def _patches(self, keys: Tensor | None) -> Iterator[tuple[slice | Tensor, Change]]:
        """Rows with their places, for a table in which each part has as many as before."""
        for span, old_span, changes in self._news():
            if not changes:
                continue
            change = merged(changes)
            if old_span is None or len(change.removed):
                yield span, merged([*self._held(old_span), change])
            else:
                ids = torch.from_numpy(change.ids).to(self.table.device)
                yield (ids if keys is None else span.start + torch.searchsorted(keys[span], ids)), change

    def _news(self) -> Iterator[tuple[slice, slice | None, list[Change]]]:
        """For each part: where it will lie, where it lies now unless it has started afresh, and its new files."""
        held = {} if self.has is None else {part.start: (part, span) for part, span in _spans(self.has)}
        for part, span in _spans(self.entry):
            files, old_span = part.files, None
            if part.start in held and part.continues(old := held[part.start][0]):
                files, old_span = files[len(old.files) :], held[part.start][1]
            changes = (Change.of_file(self._folder.read(file), part.start) for file in files)
            yield span, old_span, [change._replace(rows=change.rows.to(self._dtype)) for change in changes]

    def _held(self, span: slice | None) -> list[Change]:
        if span is None or self._tensors is None:
            return []
        rows, keys = self._tensors
        ids = np.arange(span.start, span.stop) if keys is None else keys[span].numpy(force=True)
        return [Change(ids, rows[span].to("cpu", self._dtype))]

    def _change(self, tensors: ServedTensors, patches: Sequence[tuple[slice | Tensor, Change]]) -> None:
        for places, change in patches:
            _write(tensors, places, change)
        if tensors is not self._tensors:
            self.table.serve(self.entry, tensors)
        served = self.table.served()
        assert served is not None
        _entries[served.rows] = self.entry, torch_compat.version(served.rows)


def _layout(entry: TableEntry) -> tuple[object, ...]:
    """What must stay the same for a table to be changed in place."""
    return entry.first_values, *[(part.start, part.count) for part in entry.parts]


def _spans(entry: TableEntry) -> Iterator[tuple[PartEntry, slice]]:
    """Where each part lies in a served table."""
    edges = accumulate([part.count for part in entry.parts], initial=0)
    return zip(entry.parts, starmap(slice, pairwise(edges)))


def _write(tensors: ServedTensors, places: slice | Tensor, change: Change) -> None:
    rows, keys = tensors
    if isinstance(places, Tensor):
        rows.index_copy_(0, places, change.rows.to(rows))
        return
    rows[places] = change.rows
    if keys is not None:
        keys[places] = torch.from_numpy(change.ids)
