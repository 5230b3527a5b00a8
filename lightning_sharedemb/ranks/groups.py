"""The process groups on which tensors travel."""

import atexit
import os
import signal
import socket
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.placement import Ranks

DEFAULT_TIMEOUT = timedelta(minutes=30)
_EXIT_SECONDS = 3
_UNUSED_TAG = 0x5E0003
_NCCL_DEFAULTS = ("ib", "^docker,lo", "docker", "lo")
"""The values of ``NCCL_SOCKET_IFNAME`` that NCCL tries in turn if that is not set."""
_abandoned: list[tuple[dist.ProcessGroup, "dist.Work"]] = []
"""Groups and their unfinished work. Dropping a gloo group waits for its work."""
_alive: weakref.WeakSet[Any] = weakref.WeakSet()
_kept_through_fork: list[Any] = []
"""A fork lacks a gloo group's threads. If its garbage collector freed the group, it would hang or abort."""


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
        self._made: weakref.WeakSet[Any] = weakref.WeakSet([own] if own else [])
        self._of_this_run = {self._everyone}
        """The ranks whose group has this run's backend and timeout."""
        _alive.update(torch_compat.process_groups())

    @classmethod
    def connect(cls, timeout: timedelta) -> "Groups":
        """Every rank of the default group calls it."""
        return cls(dist.get_world_size(), _new_on_gloo(None, max(timeout, DEFAULT_TIMEOUT)))  # it serves later runs too

    def prepare_run(self, device: torch.device, timeout: timedelta) -> None:
        """Every rank calls it."""
        if self.own is None or _backends().get(device.type) != "nccl":
            device = torch.device("cpu")
        if (device.type, timeout) != (self.device.type, self.timeout):
            self._of_this_run = {self._everyone}
        self.device, self.timeout = device, timeout
        if device.type != "cpu" and self._own_on_device is None:
            self._own_on_device = self.new(self._everyone)

    def lacks(self, ranks: Ranks) -> bool:
        """Whether these ranks still need a group for this run."""
        return ranks not in self._of_this_run

    def add(self, ranks: Ranks) -> None:
        """Every rank calls it."""
        self._subgroups[ranks] = self.new(ranks)
        self._of_this_run.add(ranks)

    def adopt(self, group: dist.ProcessGroup) -> Ranks:
        """Return the ranks of a group that the user has made. It serves for them if they have no other."""
        ranks = tuple(sorted(dist.get_process_group_ranks(group)))
        self._subgroups.setdefault(ranks, group)
        return ranks

    def new(self, ranks: Ranks) -> Any:
        """A group for tensors on ``device``. Every rank calls it."""
        new_group = _new_on_gloo if self.device.type == "cpu" else dist.new_group
        group = new_group(list(ranks), self.timeout)
        _alive.update(torch_compat.process_groups())
        if isinstance(group, dist.ProcessGroup):
            self._made.add(group)
        return group

    def count_direct_calls(self) -> int | None:
        """The collectives so far on groups that are not ours, unless a backend does not count them."""
        with suppress(RuntimeError):
            others = [group for group in torch_compat.process_groups() if group not in self._made]
            return sum(map(torch_compat.collectives_so_far, others))
        return None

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
                group.recv([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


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


def _backends() -> dict[str, str]:
    """Those of the default group, by the type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def _new_on_gloo(ranks: list[int] | None, timeout: timedelta) -> Any:
    default: Any = dist.group.WORLD
    with ExitStack() as stack:
        # Where only NCCL has connected so far, gloo's own choice of an interface may lead nowhere.
        is_open = "gloo" not in _backends().values() and "GLOO_SOCKET_IFNAME" not in os.environ
        if is_open and (interface := _interface_of_nccl()):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        # If the default group is bound to a GPU, ranks outside the new group wait in NCCL, which gloo's never join.
        stack.callback(setattr, default, "bound_device_id", default.bound_device_id)
        default.bound_device_id = None
        # gloo's threads inherit Linux's batch policy, so they do not preempt another when they wake. Where all cores
        # are busy, one would otherwise preempt a sender, and then spin on the lock that it holds.
        with suppress(OSError):  # a refusal only costs speed
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return dist.new_group(ranks, timeout, "gloo")


def _interface_of_nccl() -> str | None:
    wanted = os.environ.get("NCCL_SOCKET_IFNAME")
    for pattern in [wanted] if wanted else _NCCL_DEFAULTS:
        for _, name in socket.if_nameindex():
            if _nccl_allows(name, pattern):
                with suppress(RuntimeError):  # it has no address
                    dist.ProcessGroupGloo.create_device(interface=name)
                    return name
    return None


def _nccl_allows(interface: str, pattern: str) -> bool:
    """Whether ``NCCL_SOCKET_IFNAME=pattern`` allows it.

    >>> [_nccl_allows("eth01", pattern) for pattern in ("ib,eth", "=eth0", "^lo,eth", "^=lo,eth0")]
    [True, False, False, True]
    """
    is_exact = pattern.removeprefix("^").startswith("=")
    listed = tuple(pattern.lstrip("^=").split(","))
    is_listed = interface in listed if is_exact else interface.startswith(listed)
    return is_listed != pattern.startswith("^")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _kept_through_fork.extend(_alive), after_in_parent=_kept_through_fork.clear)
