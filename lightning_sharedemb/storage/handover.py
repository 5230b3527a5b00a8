"""Pass a state dict from a child process to its parent, through a file that no kill can leave behind."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

from lightning_sharedemb.storage import archive
from lightning_sharedemb.storage.files import SET_TMPDIR, explaining_full_disk


@contextmanager
def place() -> Iterator[str]:
    """A path that this process and its children can open during the block. On Linux no folder lists it."""
    # Root owns the descriptors of a process that has changed its user, and then its children cannot open them.
    if os.path.isdir("/proc/self/fd") and os.stat("/proc/self/fd").st_uid == os.geteuid():
        with tempfile.TemporaryFile() as file:
            yield os.path.realpath("/proc/self/fd") + f"/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="sharedemb-") as folder:
            yield os.path.join(folder, "weights.ckpt")


def explaining_no_room() -> AbstractContextManager[None]:
    action = f"write the trained weights in {tempfile.gettempdir()} for the parent process"
    return explaining_full_disk(action, SET_TMPDIR)


def writing(path: str) -> IO[bytes]:
    return open(path, "w+b")


def take(path: str) -> Any:
    return archive.load(path, weights_only=False, verify=False)
