"""Pass files from the ranks of a spawn or fork to their parent."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any

from lightning_sharedemb.files.checkpoint import reader, writer
from lightning_sharedemb.files.paths import SET_TMPDIR, explaining_full_disk

_lock = threading.Lock()
"""A rank whose parent has gone removes the folder from another thread, and must not make it again."""


class Handover:
    """A private temporary folder. The first write makes it, so a kill during the training leaves nothing behind."""

    def __init__(self) -> None:
        self._folder = os.path.join(tempfile.gettempdir(), f"sharedemb-{secrets.token_hex(16)}")
        self._is_removed = False

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A file that is cut short is removed."""
        with _lock, suppress(FileExistsError):
            if not self._is_removed:
                os.mkdir(self._folder, 0o700)
        path = os.path.join(self._folder, name)
        try:
            with open(path, "w+b") as file:
                yield file
        except BaseException:
            with suppress(OSError):
                os.remove(path)
            raise

    def put(self, name: str, value: Any) -> None:
        with self.writing(name) as file:
            writer.Skeleton(value, file).seal()

    def take(self, name: str) -> Any:
        """Its tensors are mapped from the file, and outlast the folder. ``None`` if no rank has written it."""
        path = os.path.join(self._folder, name)
        return reader.load(path, weights_only=False, verify=False) if os.path.exists(path) else None

    def remove(self) -> None:
        with _lock:
            self._is_removed = True
        for _ in range(2):  # A file may have been opened meanwhile.
            shutil.rmtree(self._folder, ignore_errors=True)


def explaining_no_room() -> AbstractContextManager[None]:
    action = f"write the trained weights in {tempfile.gettempdir()} for the parent process"
    return explaining_full_disk(action, SET_TMPDIR)
