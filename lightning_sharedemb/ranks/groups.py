"""The process groups on which tensors travel."""

import atexit
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.placement import Ranks

DEFAULT_TIMEOUT = timedelta(minutes=30)
_EXIT_SECONDS = 3
_abandoned: list[tuple[dist.ProcessGroup, "dist.Work"]] = []
"""Groups and their unfinished work. Dropping a gloo group waits for its work."""
_alive: weakref.WeakSet[Any] = weakref.WeakSet()
_kept_through_fork: list[Any] = []
"""A fork lacks a gloo group's threads. If its garbage collector freed the group, it would hang or abort."""


class Tag(IntEnum):
    """The tags that keep our kinds of sends and receives apart on a gloo group."""

    MESSAGE = 0x5E0001
    PING = 0x5E0002
    NEVER_SENT = 0x5E0003


class Groups:
    """The process groups of this rank: torch's default one, our own, and one for each model's ranks.

    What all ranks exchange travels apart from whatever the user sends: on ``own``, which is gloo's, or on NCCL.
    """

    def __init__(self, size: int, own: Any = None) -> None:
        self.own = own
        self.default = dist.group.WORLD
        self.device = torch.device("cpu")
        """Where a tensor goes in order to travel, if the ranks may hold it on different kinds of device."""
        self.timeout = DEFAULT_TIMEOUT
        self._everyone = tuple(range(size))
        self._own_on_device: Any = None
        self._subgroups: dict[Ranks, Any] = {}
        self._timeouts: dict[Ranks, timedelta] = {}
        _note_groups()

    @classmethod
    def connect(cls, timeout: timedelta) -> "Groups":
        """Every rank of the default group calls it."""
        with _on_the_interface_of_nccl(), _with_patient_threads():
            own = dist.new_group(backend="gloo", timeout=max(timeout, DEFAULT_TIMEOUT))  # it serves later runs too
        return cls(dist.get_world_size(), own)

    def prepare_run(self, device: torch.device, timeout: timedelta) -> None:
        """Every rank calls it."""
        self.timeout = timeout
        has_nccl = self.own is not None and _backends().get(device.type) == "nccl"
        before, self.device = self.device, device if has_nccl else torch.device("cpu")
        if self.device.type != before.type:  # the subgroups so far have the other backend
            self._timeouts = {}
        if self.device.type != "cpu" and self._own_on_device is None:
            self._own_on_device = self.new(self._everyone)

    def lacks(self, ranks: Ranks) -> bool:
        """Whether these ranks still need a group with this run's timeout."""
        return ranks != self._everyone and self._timeouts.get(ranks) != self.timeout

    def add(self, ranks: Ranks) -> None:
        """Every rank calls it."""
        self._subgroups[ranks], self._timeouts[ranks] = self.new(ranks), self.timeout

    def adopt(self, group: dist.ProcessGroup) -> Ranks:
        """Return the ranks of a group that the user has made. It serves for them if they have no other."""
        ranks = tuple(sorted(dist.get_process_group_ranks(group)))
        self._subgroups.setdefault(ranks, group)
        return ranks

    def new(self, ranks: Ranks) -> Any:
        """A group for tensors on ``device``. Every rank calls it."""
        backend = None if self.device.type in _backends() else "gloo"
        thread_policy = _with_patient_threads() if self.device.type == "cpu" else nullcontext()
        splitting = nullcontext() if backend is None else _without_splitting(self.default)
        with _on_the_interface_of_nccl(), thread_policy, splitting:
            group = dist.new_group(list(ranks), timeout=self.timeout, backend=backend)
        _note_groups()
        return group

    def public(self, ranks: Ranks) -> Any:
        """For collectives that the user's code makes."""
        if ranks != self._everyone:
            return self._subgroups[ranks]
        return self.default if self.device.type in _backends() else self.own

    def private(self, ranks: Ranks, device: torch.device) -> Any:
        """For our own collectives."""
        if ranks != self._everyone:
            return self._subgroups[ranks]
        if device.type == "cpu" or self.device.type == "cpu":
            return self.own
        return self._own_on_device

    def abort_others(self) -> None:
        """Abort every group but those that lookups need."""
        for group in torch_compat.process_groups():
            if group is not self.own and group is not self._own_on_device:
                abort(group)

    def after_failure(self, is_final: bool) -> None:
        """End whatever is in flight on NCCL. Ranks leave gloo by themselves when they learn of the failure.

        Aborting one communicator may wait for the kernels of all others, so each gets a thread.
        """
        if is_final and self.device.type == "cuda":
            threads = []
            for group in (self.default, self._own_on_device, *self._subgroups.values()):
                thread = threading.Thread(target=abort, args=(group,), daemon=True)
                try:
                    thread.start()
                    threads.append(thread)
                except RuntimeError:  # No thread can start while Python exits.
                    abort(group)
            for thread in threads:
                thread.join()


def abort(group: Any) -> None:
    """Make all that waits on the group fail, here and on the other ranks."""
    if not isinstance(group, dist.ProcessGroup):  # this rank is not in it
        return
    with suppress(RuntimeError, ValueError):
        group.abort()
    # gloo ignores that call, but it closes all its connections when a receive times out.
    for rank in range(group.size()):
        with suppress(RuntimeError, ValueError):
            if rank != group.rank():
                group.recv([torch.zeros(1, device="cpu")], rank, Tag.NEVER_SENT).wait(timedelta(milliseconds=1))


def abandon(group: dist.ProcessGroup, *works: "dist.Work") -> None:
    """Leave collectives unfinished. gloo may never notice that its peer has gone, and would hold up the exit."""
    atexit.unregister(_exit_soon)
    atexit.register(_exit_soon)
    _abandoned[:] = [(each, work) for each, work in _abandoned if not work.is_completed()]
    _abandoned.extend((group, work) for work in works if not work.is_completed())


def _exit_soon() -> None:
    if hasattr(signal, "alarm") and not all(work.is_completed() for _, work in _abandoned):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


def _note_groups() -> None:
    _alive.update(torch_compat.process_groups())


def _backends() -> dict[str, str]:
    """Those of the default group, by the type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


@contextmanager
def _without_splitting(default: Any) -> Iterator[None]:
    """If the default group is bound to a GPU, ranks outside a new group wait in NCCL, which gloo's never join."""
    device, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = device


@contextmanager
def _with_patient_threads() -> Iterator[None]:
    """Threads that start in the block inherit Linux's batch policy, so they do not preempt another when they wake.

    Where all cores are busy, gloo's thread would otherwise preempt a sender, and then spin on the lock that it holds.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a refusal only costs speed
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _on_the_interface_of_nccl() -> Iterator[None]:
    """Where only NCCL has connected so far, gloo's own choice of an interface may lead nowhere."""
    chosen = None
    if "gloo" not in _backends().values() and "GLOO_SOCKET_IFNAME" not in os.environ:
        chosen = _choice_of_nccl()
    if chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen
    try:
        yield
    finally:
        if chosen:
            del os.environ["GLOO_SOCKET_IFNAME"]


def as_nccl_ranks_them(names: Sequence[str], wanted: str) -> list[str]:
    """The interfaces that ``NCCL_SOCKET_IFNAME=wanted`` allows, the best first.

    >>> names = ["lo", "docker0", "eth0", "eth01", "ib0"]
    >>> [as_nccl_ranks_them(names, wanted) for wanted in ("eth,lo", "=eth0", "^lo,docker,eth", "^=lo,docker0,eth0")]
    [['lo', 'eth0', 'eth01'], ['eth0'], ['ib0'], ['eth01', 'ib0']]
    >>> as_nccl_ranks_them(names, "")
    ['ib0', 'eth0', 'eth01', 'docker0', 'lo']
    """
    if not wanted:
        return sorted(names, key=_default_place)
    excludes = wanted.startswith("^")
    wanted = wanted.removeprefix("^")
    is_exact = wanted.startswith("=")
    listed = tuple(wanted.removeprefix("=").split(","))
    allowed = []
    for name in names:
        is_listed = name in listed if is_exact else name.startswith(listed)
        if is_listed != excludes:
            allowed.append(name)
    return allowed


def _choice_of_nccl() -> str | None:
    names = [name for _, name in socket.if_nameindex()]
    for name in as_nccl_ranks_them(names, os.environ.get("NCCL_SOCKET_IFNAME", "")):
        if _has_address(name):
            return name
    return None


def _default_place(name: str) -> int:
    """NCCL prefers InfiniBand, then any other network, then Docker's bridge, and last the loopback."""
    if name.startswith("ib"):
        return 0
    if name.startswith("docker"):
        return 2
    if name.startswith("lo"):
        return 3
    return 1


def _has_address(interface: str) -> bool:
    try:
        dist.ProcessGroupGloo.create_device(interface=interface)
    except RuntimeError:
        return False
    return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _kept_through_fork.extend(_alive), after_in_parent=_kept_through_fork.clear)
