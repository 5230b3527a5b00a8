"""The files of a published folder, local or remote."""

import errno
import mmap
import os
import posixpath
import secrets
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_sharedemb.files import paths
from lightning_sharedemb.files.permissions import PRIVATE, copy_permissions
from lightning_sharedemb.files.replacing import replacing_in
from lightning_sharedemb.serving.manifest import FILE_NAME, FileEntry, Manifest

MANIFEST = "manifest.json"
_REMEDY = f"Copy the folder again from where it was published, or delete its {MANIFEST} and publish again."


class Folder:
    """Its files count only while the manifest names them. It is read past any cache, which would keep an old one."""

    def __init__(self, location: paths.PathLike) -> None:
        self.location = os.fspath(location)
        self.filesystem, self.root = paths.resolve(location)
        while isinstance(self.filesystem, CachingFileSystem):
            self.filesystem = self.filesystem.fs
        self.is_local = isinstance(self.filesystem, LocalFileSystem)

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def has(self, name: str) -> bool:
        self.filesystem.invalidate_cache()
        return bool(self.filesystem.exists(self.path(name)))

    def manifest(self) -> Manifest | None:
        self.filesystem.invalidate_cache()
        try:
            text = self.filesystem.cat_file(self.path(MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Manifest.of_bytes(text, self._shown(MANIFEST))

    def read(self, file: FileEntry) -> dict[str, Tensor]:
        from safetensors.torch import load  # here, so that a GPU's ready image can train without it

        with self._explaining_missing(file):
            data = self.filesystem.cat_file(self.path(file.name))
        self._check(file, data)
        return load(data)

    def map(self, file: FileEntry) -> dict[str, Tensor]:
        """As :meth:`read` without its copies, for the writer. A file that vanishes while mapped may end the process."""
        from safetensors.torch import load_file

        path = self.path(file.name)
        with self._explaining_missing(file):
            if not self.is_local or os.path.getsize(path) != file.bytes:
                return self.read(file)
        with open(path, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            self._check(file, data)
        return load_file(path)

    def write(self, tensors: dict[str, Tensor], version: int) -> FileEntry:
        from safetensors.torch import save

        data, name = save(tensors), f"{version:06}-{secrets.token_hex(8)}.safetensors"
        with self._explaining_full_disk():
            if self.is_local:
                with self._new_local_file(name) as file:
                    file.write(data)
            else:
                self.filesystem.pipe_file(self.path(name), data)
        return FileEntry(name, len(data), zlib.crc32(data))

    def replace_manifest(self, manifest: Manifest) -> None:
        with self._explaining_full_disk(), replacing_in(self.filesystem, self.path(MANIFEST), True) as file:
            file.write(manifest.to_bytes())

    def file_names(self) -> set[str]:
        """Those that a manifest could name."""
        self.filesystem.invalidate_cache()
        return set(filter(FILE_NAME.fullmatch, map(posixpath.basename, self.filesystem.ls(self.root, detail=False))))

    def remove_unused(self, was_empty: bool) -> None:
        """Those of earlier versions, and of writers that have failed. Any that stay are tried again the next time.

        A missing manifest may yet be put back, unless the folder ``was_empty``.
        """
        with suppress(Exception):
            manifest = self.manifest()
            if manifest is not None or was_empty:
                for name in self.file_names() - (manifest.file_names() if manifest else set()):
                    with suppress(OSError):
                        self.filesystem.rm_file(self.path(name))

    @contextmanager
    def _new_local_file(self, name: str) -> Iterator[IO[bytes]]:
        """It gets the permissions of the manifest, if there is one."""
        mode = PRIVATE if os.path.exists(self.path(MANIFEST)) else 0o666
        with open(self.path(name), "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            copy_permissions(self.path(MANIFEST), file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _check(self, file: FileEntry, data: bytes | mmap.mmap) -> None:
        if len(data) != file.bytes:
            fault = f"it has {len(data):,} bytes, and should have {file.bytes:,}"
        elif zlib.crc32(data) != file.crc32:
            fault = "its checksum is wrong"
        else:
            return
        raise ValueError(f"{self._shown(file.name)} is damaged: {fault}. {_REMEDY}")

    @contextmanager
    def _explaining_missing(self, file: FileEntry) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, f"{self._shown(file.name)} is missing. {_REMEDY}") from error

    def _explaining_full_disk(self) -> AbstractContextManager[None]:
        remedy = "The version that it has is unchanged. Free some space there, or publish to another disk."
        return paths.explaining_full_disk(f"publish to {self.location}", remedy)

    def _shown(self, name: str) -> str:
        return f"{name} in {self.location}"
