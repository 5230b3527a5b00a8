"""One writer at a time.

A writer leaves a hidden file in the folder, and then looks for those of others. So of two writers, at least one sees
the other. The file of a writer that was killed must not count. On one host, the system's lock on the folder tells.
Elsewhere the file's name tells whether its process has ended, or its age does.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lightning_sharedemb.files import temporary
from lightning_sharedemb.files.access import is_shared_by_hosts
from lightning_sharedemb.serving.folder import Folder

_TARGET = "the lease"
_IDLE_SECONDS = 600
_RENEWAL_SECONDS = 30


class Lease:
    """The right to write to a folder. Other ranks that see its file have the same folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = temporary.new_name(_TARGET)
        folder.filesystem.pipe_file(folder.path(self.name), b"")
        self._renewed = time.monotonic()

    def check(self) -> None:
        if not self.folder.has(self.name):
            raise _another_writer(self.folder, "It has taken this one for dead.")

    def renew(self) -> None:
        """Call it often."""
        if time.monotonic() - self._renewed > _RENEWAL_SECONDS:
            self.check()
            self.folder.filesystem.pipe_file(self.folder.path(self.name), b"")
            self._renewed = time.monotonic()


@contextmanager
def leased(folder: Folder) -> Iterator[Lease]:
    """Make the folder, and be its only writer. However the block ends, files that the manifest lacks are removed."""
    filesystem, root = folder.filesystem, folder.root
    try:
        filesystem.makedirs(root, exist_ok=True)
    except PermissionError:  # One may be allowed to write in a bucket but not to create it.
        if folder.is_local:
            raise
    with _locked(folder) as is_alone:
        if not is_alone:
            filesystem.invalidate_cache()
            temporary.clear_abandoned(filesystem, root, _TARGET, _IDLE_SECONDS)
        lease = Lease(folder)
        try:
            filesystem.invalidate_cache()
            for name in set(temporary.hidden_names(filesystem, root, _TARGET)) - {lease.name}:
                if not is_alone:
                    wait = f"If it has died, wait {_IDLE_SECONDS // 60} minutes or delete its file {name}."
                    raise _another_writer(folder, wait)
                filesystem.rm_file(folder.path(name))
            was_empty = not folder.file_names()
            try:
                yield lease
            finally:
                if folder.has(lease.name):
                    folder.remove_unused(was_empty)
        finally:
            with suppress(Exception):  # It counts for nothing once it is old.
                filesystem.rm_file(folder.path(lease.name))


@contextmanager
def _locked(folder: Folder) -> Iterator[bool]:
    """Gives whether the system's lock keeps out every other writer."""
    with ExitStack() as stack:
        is_alone = False
        if sys.platform != "win32" and folder.is_local and not is_shared_by_hosts(folder.root):
            import fcntl

            descriptor = os.open(folder.root, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _another_writer(folder, "") from None
            except OSError:  # Not every file system has locks.
                pass
            else:
                is_alone = True
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # which a fork's descriptor would keep
        yield is_alone


def _another_writer(folder: Folder, detail: str) -> RuntimeError:
    return RuntimeError(
        f"Another writer is publishing to {folder.location}, so this one has changed nothing. Publish again when that"
        f" has ended, or give each job its own folder. {detail}".rstrip()
    )
