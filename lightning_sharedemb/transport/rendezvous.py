"""Ranks on shared memory find out whether all of them are making a call that each could also make alone."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.transport.mapping import SharedFile, map_on_all_ranks

_AWAY, _ALL_HAVE_COME = 0, -1
_LONGEST_SECONDS = 1.0
_NAP_SECONDS = 1e-4


class Rendezvous:
    """A number for each rank, which tells the call that it waits at. Unlike at a meeting, a rank may stop waiting."""

    def __init__(self, control: Control) -> None:
        """Every rank calls it."""
        size = control.size * np.dtype(np.int64).itemsize
        self._control = control
        self._file = SharedFile.of_rank(control, 0)
        """It is empty, and only there to be locked."""
        self._calls = map_on_all_ranks(control, size).numpy().view(np.int64)

    def do_all_come(self, where: Where, seconds: float) -> bool:
        """Wait for the others for so long. Either every rank gets ``True``, or none does."""
        control, calls = self._control, self._calls
        control.refuse_fork(where)
        call = 1 + zlib.crc32(str(where).encode())
        deadline = time.monotonic() + min(seconds, _LONGEST_SECONDS)
        with control.uninterrupted():
            with self._locked():
                calls[control.rank] = call
                if (calls == call).all():
                    calls[:] = _ALL_HAVE_COME
            while calls[control.rank] == call and time.monotonic() < deadline:
                time.sleep(_NAP_SECONDS)
            with self._locked():
                have_come = bool(calls[control.rank] == _ALL_HAVE_COME)
                calls[control.rank] = _AWAY
        return have_come

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system releases the lock of a rank that dies."""
        import fcntl  # which Windows lacks

        fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN)
