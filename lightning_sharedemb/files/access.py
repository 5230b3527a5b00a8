"""How one rank opens the file that another has open."""

import functools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple, Self

from lightning_sharedemb.files.paths import own_name

_SHARED_FILE_SYSTEMS = {"nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs"}
"""These let several hosts write to one file. A mounted bucket would keep the version of one of them."""


class Identity(NamedTuple):
    """The numbers that tell a file from any other, on any host."""

    host: str
    device: int
    inode: int

    @classmethod
    def of(cls, file: int | str) -> Self:
        status = os.stat(file)
        return cls(_this_host(), status.st_dev, status.st_ino)


class Access(NamedTuple):
    """The ways to a file that a rank has open. It can be pickled, and serves for as long as the file stays open."""

    identity: Identity
    descriptor_path: str
    """Reaches a file without a name too, for a process of the same user on the same Linux host."""
    name: str | None

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        descriptor_path = f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
        return cls(Identity.of(file.fileno()), descriptor_path, own_name(file))

    @contextmanager
    def opened(self, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes] | None]:
        """The file with its contents, or ``None`` if it is out of this rank's reach."""
        with ExitStack() as stack:
            file = None
            for path in (self.descriptor_path, self.name):
                with suppress(OSError):
                    if path and self._leads_to_it(path):
                        file = stack.enter_context(open(path, mode, opener=_as_it_is))
                        break
            yield file

    def _leads_to_it(self, path: str) -> bool:
        if self.identity.host == _this_host():
            return Identity.of(path) == self.identity
        return path == self.name and is_shared_by_hosts(path) and os.stat(path).st_ino == self.identity.inode


def is_shared_by_hosts(path: str | int) -> bool:
    """Whether a file or folder is on a file system that lets several hosts write to one file."""
    try:
        device = os.stat(path).st_dev
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    found = re.search(rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)", mounts, re.MULTILINE)
    return found is not None and found[1] in _SHARED_FILE_SYSTEMS


@functools.cache
def _this_host() -> str:
    """Containers with names of their own still share Linux's id of the boot, and its cache of files."""
    return boot_id() or socket.gethostname()


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return ""


def _as_it_is(path: str, flags: int) -> int:
    """An opener that neither creates a file nor empties one."""
    return os.open(path, flags & ~(os.O_CREAT | os.O_TRUNC))
