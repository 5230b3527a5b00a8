"""Write a model to a folder, or what has changed since the version that the folder holds."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.files.paths import PathLike
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.serving import state, tables
from lightning_sharedemb.serving.changes import Change, difference
from lightning_sharedemb.serving.folder import Folder
from lightning_sharedemb.serving.holders import HeldTable
from lightning_sharedemb.serving.lease import Lease, leased
from lightning_sharedemb.serving.manifest import FileEntry, Manifest, PartEntry, TableEntry
from lightning_sharedemb.serving.sources import PartSource
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.weight import TableWeight

_MOST_FILES = 100
"""Of a part."""
_CLEAN_UP_SECONDS = 60


@never_compiled
def publish(module: nn.Module, folder: PathLike, *, bits: int | None = None) -> None:
    """Write ``module`` to a folder or an fsspec URL, from which :func:`load_published` serves it.

    Every rank calls it, in a run or after one. The first call writes the whole model, without optimizer state. A later
    one writes only the rows that differ from what the folder holds, besides the parameters that are not tables. Readers
    see the new version whole or not at all, and after an error the folder is as it was.

    Args:
        module: A model, a part of one or a table.
        folder: That of rank 0 counts.
        bits: 8 or 4, to store each row of every embedding as codes with a scale and a bias.
    """
    held = tables.tables_of(module)
    control = _control_of(held)
    if control is None:
        return
    with control.together(), torch.no_grad(), ExitStack() as stack:
        if not (bits is None or (type(bits) is int and bits in (8, 4))):
            raise ValueError(f"bits={bits!r} is not supported. Pass 8 or 4, or leave it out to store rows as they are.")
        calls = control.gather(Point.PUBLISH, (bits, [table.name for table in held]))
        if any(call != calls[0] for call in calls):
            raise ValueError(f"The ranks give publish different bits or models: {calls}. Give all the same.")
        control.share_models(Point.PUBLISH)
        sources = [table.source(bits) for table in held]
        others = fsdp.gathered(tables.other_state(module, held), control, Point.PUBLISH)
        tensors = state.to_file(others, module) if control.rank == 0 else {}
        publication = _Publication(control, Folder(folder), stack)
        try:
            with control.together():
                publication.check_model(module, sources, tensors)
                entries = [publication.write_table(source) for source in sources]
        except Exception:  # The files that were written are removed once no rank adds any.
            with suppress(Exception), control.impatient(_CLEAN_UP_SECONDS):
                control.barrier(Point.CLEAN_UP)
            raise
        publication.finish(entries, tensors)
        stack.close()
        control.barrier(Point.PUBLISH)


def _control_of(held: Sequence[HeldTable]) -> Control | None:
    """The ranks that publish together. In another strategy's process group, rank 0 does it alone."""
    controls = [table.weight.table.control for table in held if isinstance(table.weight, TableWeight)]
    control = max(controls, key=lambda each: each.size, default=Control())
    if control.size > 1 or Control.active:
        return control if control.size > 1 else Control.active
    if not (dist.is_available() and dist.is_initialized()):
        return control
    if Control.current and Control.current.groups.default is dist.group.WORLD:
        return Control.current
    return control if dist.get_rank() == 0 else None


class _Publication:
    """A new version of a folder. Rank 0 has the lease, and each rank that sees the folder writes some of the parts."""

    def __init__(self, control: Control, folder: Folder, stack: ExitStack) -> None:
        self._control, self._folder = control, folder
        self._lease: Lease | None = stack.enter_context(leased(folder)) if control.rank == 0 else None
        lease_name = control.broadcast(Point.PUBLISH, self._lease.name if self._lease else "")
        self._earlier = earlier = control.broadcast(Point.PUBLISH, folder.manifest() if self._lease else None)
        self._version = 1 if earlier is None else earlier.version + 1
        sees_folder = control.gather(Point.PUBLISH, control.rank == 0 or folder.has(lease_name))
        self._writers = [rank for rank in control.everyone if sees_folder[rank]]

    def check_model(self, module: nn.Module, sources: Sequence[PartSource], tensors: dict[str, Tensor]) -> None:
        """Servers that follow the folder must be able to take the new version."""
        if self._earlier is None or self._control.rank != 0:
            return
        location, entries = self._folder.location, self._earlier.tables
        tables.check_names(map(_all_names, entries), [_all_names(source.entry) for source in sources], location)
        for source in sources:
            earlier, count = self._earlier_entry(source), source.count
            assert earlier is not None
            has_grown = count is not None and count > earlier.count and (source.entry.growable or earlier.growable)
            tables.check_shape(earlier, (count or 0, source.entry.rows.width), count is None, has_grown, location)
        published, own = state.of_file(self._folder.read(self._earlier.state)), state.of_file(tensors)
        tables.check_names(published, own, location)
        for name in {tables.portable(name) for name, _ in module.named_parameters()} & own.keys():
            if published[name].shape != own[name].shape:
                shapes = f"{tuple(published[name].shape)}, and this model's {tuple(own[name].shape)}"
                raise tables.another_model(location, f"its '{name}' has the shape {shapes}")

    def write_table(self, source: PartSource) -> TableEntry:
        """Of a table that is not sharded, rank 0's counts."""
        written = list(self._write_parts(source)) if source.control.size > 1 or self._control.rank == 0 else []
        parts = [part for some in self._control.gather(source.where, written) for part in some]
        parts.sort(key=lambda part: part.start)
        return replace(source.entry, parts=(parts[0], *[part for part in parts[1:] if part.count]))

    def finish(self, entries: Sequence[TableEntry], tensors: dict[str, Tensor]) -> None:
        if self._lease is not None:
            manifest = Manifest(self._version, self._folder.write(tensors, self._version), tuple(entries))
            self._lease.check()
            self._folder.replace_manifest(manifest)

    def _earlier_entry(self, source: PartSource) -> TableEntry | None:
        entries = () if self._earlier is None else self._earlier.tables
        return next((entry for entry in entries if source.entry.names[0] in entry.names), None)

    def _write_parts(self, source: PartSource) -> Iterator[PartEntry]:
        """This rank's. While it gets the rows of one, a thread reads what the folder has of it."""
        earlier = self._earlier_entry(source)
        old = {part.start: part for part in earlier.parts} if earlier and earlier.rows == source.entry.rows else {}
        starts, writers = source.starts(list(old)), self._writers if source.control.size > 1 else [0]
        rounds = [
            dict(zip(writers, starts[first : first + len(writers)])) for first in range(0, len(starts), len(writers))
        ]
        parts = source.parts(rounds)
        with ThreadPoolExecutor(1) as reader:
            for start in [each.get(self._control.rank) for each in rounds]:
                files = old[start].files if start in old else ()
                contents = reader.map(self._folder.map, files)
                whole = next(parts)
                if start is not None and whole is not None:
                    changes = [Change.of_file(tensors, start) for tensors in contents]
                    yield PartEntry(start, len(whole.ids), self._files_for(whole, files, changes, source.count is None))
                if self._lease is not None:
                    self._lease.renew()

    def _files_for(
        self, whole: Change, files: tuple[FileEntry, ...], changes: Sequence[Change], has_keys: bool
    ) -> tuple[FileEntry, ...]:
        """A part has had ``files`` with those ``changes``. It starts afresh before they have twice its bytes."""
        if files:
            change = difference(whole, changes)
            if not change.nbytes:
                return files
            size = sum(each.nbytes for each in (*changes, change))
            if size < 2 * whole.nbytes and len(files) < _MOST_FILES:
                return *files, self._folder.write(change.to_file(with_ids=True), self._version)
        return (self._folder.write(whole.to_file(with_ids=has_keys), self._version),)


def _all_names(entry: TableEntry) -> str:
    return " = ".join(sorted(entry.names))
