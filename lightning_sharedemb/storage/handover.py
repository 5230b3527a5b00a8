"""Pass a state dict from a child process to its parent, through a file that no kill can leave behind."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_sharedemb.storage import archive
from lightning_sharedemb.storage.files import NO_ROOM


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


def put(state: Any, path: str) -> None:
    try:
        with open(path, "wb") as file:
            archive.write(state, file)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"Could not write the trained weights in {tempfile.gettempdir()} for the parent process: {error.strerror}."
            " Free some space there, or set TMPDIR to a folder on another disk.",
        ) from error


def take(path: str) -> Any:
    return archive.load(path, weights_only=False, verify=False)
