"""Every wait for other ranks, and what ends one: a failure, a death, a signal or the timeout."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks import groups, interrupts
from lightning_sharedemb.ranks.failures import RelayedError, with_remedy
from lightning_sharedemb.ranks.links import FindLate, Links, Wait
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.ranks.watch import Watch
from lightning_sharedemb.ranks.wires.gloo import SILENT_SECONDS
from lightning_sharedemb.ranks.wires.wire import Wire

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""A rank may exit once its own part of a collective is done. By then the rest has arrived here."""
_CAUSE_SECONDS = 0.5
"""When a collective fails, the notice or the death behind it may show a moment later."""
_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 2e-4
_REPORTED = "reported_to_ranks"
"""The attribute that marks an error of which the other ranks know."""


class Waiting:
    """Makes this rank's waits for the others, and reports its failures to them.

    It decides whether the ranks can recover from a failure. They cannot if it came inside :meth:`committed`.
    """

    def __init__(self, rank: int, wire: Wire | None) -> None:
        self.seconds = groups.DEFAULT_TIMEOUT.total_seconds()
        """The timeout of one wait."""
        self.watch = Watch(rank, wire)
        self.lock = threading.RLock()
        """Held by the thread that is working with the other ranks."""
        self.process = os.getpid()
        self.run_thread: int | None = None
        """That of the run in progress. A failure of any other thread is raised in it too, where it next waits."""
        self.on_failure: list[Callable[[bool], None]] = []
        """Each is told whether the failure is final."""
        self._is_alone = wire is None
        if wire is not None:
            self.links = Links(rank, wire)
        self._rank = rank
        self._commitments = 0
        """How many blocks of :meth:`committed` are open."""
        self._is_waiting = False
        self._has_just_failed = False
        """Whether this rank has reported a failure since it last began to wait."""
        self._final_error: RelayedError | None = None
        self._of_other_thread: RelayedError | None = None
        """A failure that another thread has reported, and that the run's thread has yet to raise."""
        self._due = math.inf
        self._when_due: Callable[[], None] = lambda: None

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Neither a signal nor another thread's lookup comes between the calls in the block."""
        with self.lock, interrupts.held():
            yield

    @contextmanager
    def committed(self, ranks: Ranks) -> Iterator[None]:
        """For a collective or an update that ``ranks`` have just agreed on. An error in the block is final."""
        with self.lock, interrupts.held():
            if self._is_alone:
                yield
                return
            self._commitments += 1
            try:
                with self.watch.exposed(), self.together():
                    self.links.committed[ranks] += 1
                    yield
            finally:
                self._commitments -= 1

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block an error on every rank."""
        try:
            yield
        except GeneratorExit:  # a consumer has left early, and reports its own error
            raise
        except BaseException as error:
            self.report(error)
            raise

    def after(self, seconds: float, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call ``action`` once, if the block is still waiting by then. No thread can start while Python exits."""
        return patched(self, _due=time.monotonic() + seconds, _when_due=action)

    # Waits

    @contextmanager
    def for_messages(self, where: Where, meeting: Ranks = ()) -> Iterator[Wait]:
        """Send and wait in the block, at a ``meeting`` of some ranks or else inside :meth:`committed`."""
        with self.together():
            if self._final_error is not None:
                raise RuntimeError(
                    f"The ranks cannot meet for {where}. An earlier failure has parted them, and their tables may hold"
                    f" half a step: {self._final_error.kind}: {self._final_error.argument}\n"
                    "Start the job again, from its last checkpoint."
                )
            if self._of_other_thread is not None:
                error = self._of_other_thread.rebuilt()
                vars(error)[_REPORTED] = True
                raise error
            if self._is_waiting:
                raise RuntimeError(
                    f"{where} began while this rank was at another meeting, as it would in a signal handler. Let the"
                    " handler set a flag, and make the call in a hook."
                )
            self._is_waiting, self._has_just_failed = True, False
            yield partial(self._receive_until, where, meeting, time.monotonic() + self.seconds)
            if meeting:
                self.links.passed[meeting] += 1
            self._is_waiting = False

    def for_ranks(self, where: Where, find_late: FindLate) -> None:
        """Wait for what other ranks have committed to do by themselves, in shared memory."""
        started = time.monotonic()
        while find_late():
            if time.monotonic() - started < _SPIN_SECONDS:
                os.sched_yield()
                continue
            time.sleep(_NAP_SECONDS)
            if self.lock.acquire(blocking=False):
                try:
                    with interrupts.held(), self.for_messages(where):
                        self.links.receive(0)
                        if late := find_late():  # only now, since a rank may have done its part and then failed
                            self._check(where, (), started + self.seconds, late)
                finally:
                    self.lock.release()

    def for_collective(self, where: Where, group: dist.ProcessGroup, work: "dist.Work") -> None:
        """Wait for gloo, inside :meth:`committed`. gloo itself does not always notice a death."""
        last_all_alive = time.monotonic()
        deadline = last_all_alive + self.seconds
        try:
            while not self._is_alone and not _has_ended(work):
                if not (dead := self._find_dead(where, 0)):
                    last_all_alive = time.monotonic()
                if time.monotonic() - last_all_alive > _GRACE_SECONDS:
                    self._raise_death(where, dead)
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"rank {self._rank} waited {self.seconds:g} s for the data of {where}. Raise `timeout`."
                    )
        except BaseException:
            groups.abandon(group, work)
            raise
        try:
            work.wait()
        except RuntimeError:
            if not self._is_alone:
                self._raise_death(where, self._find_dead(where, _CAUSE_SECONDS))
            raise

    def raise_reported(self, where: Where) -> None:
        """Raise the error of another rank, if one has been reported. Does not wait."""
        if not self._is_alone:
            with self.uninterrupted(), self.for_messages(where):
                self.links.receive(0)
                self.links.raise_notice(lambda _: True)

    def _receive_until(self, where: Where, meeting: Ranks, deadline: float, find_late: FindLate) -> None:
        self.links.receive(0)
        while self._check(where, meeting, deadline, find_late()):
            self.links.receive(_TICK_SECONDS)

    def _check(self, where: Where, meeting: Ranks, deadline: float, late: list[int]) -> bool:
        """Whether to go on waiting for ``late`` ranks. It raises for a notice, a death, the time or a signal."""
        links = self.links
        if meeting:
            links.raise_notice(lambda notice: notice.ends_meeting(meeting, links.passed))
        else:
            links.raise_notice(lambda notice: notice.lacks(links.committed))
        self._raise_death(where, links.wire.silent or links.ended.intersection(late))
        if late and time.monotonic() > deadline:
            raise TimeoutError(
                f"rank {self._rank} waited {self.seconds:g} s at {where} for ranks {late}, or for ranks that those"
                " wait for. Raise `timeout` if they are only slow. A direct torch.distributed call after lookups that"
                " differ between ranks is unsupported: call `trainer.strategy.barrier()` or `fabric.barrier()` just"
                " before it. On GPUs, so is one during a backward pass in which the ranks use different layers."
            )
        if late and not self._commitments:
            interrupts.deliver_overdue()
            if time.monotonic() > self._due:
                self._due = math.inf
                self._when_due()
        return bool(late)

    def _find_dead(self, where: Where, seconds: float) -> set[int]:
        """Look for deaths for up to ``seconds``. A notice that ends the collective is raised instead."""
        dead = self.links.wire.wait_for_deaths(seconds)
        self.links.receive(0)
        self._check(where, (), math.inf, late=[])
        return dead

    def _raise_death(self, where: Where, dead: Collection[int]) -> None:
        """Give up if any ranks are ``dead``."""
        if not dead:
            return
        rank = min(dead)
        if rank in self.links.wire.silent:
            error = RuntimeError(
                f"rank {rank} has not answered for {SILENT_SECONDS} s, and rank {self._rank} needs it for {where}."
                " Its host is down or cut off, or its process is stopped. Start the job again from a checkpoint."
            )
        else:
            error = RuntimeError(
                f"rank {rank} has exited or died, and rank {self._rank} needs it for {where}. If it ended normally,"
                " make this call on every rank, not under `is_global_zero`."
            )
        self.watch.name({rank})
        self.report(error, is_final=True)
        raise error

    # Failures

    def report(self, error: BaseException, is_final: bool = False) -> None:
        """Make every other rank raise ``error`` where it next waits. It acts once, however often it is passed one."""
        with_remedy(error)
        if self._is_alone or self.process != os.getpid():
            return
        with self.uninterrupted():
            self._is_waiting = False
            is_final = is_final or self._commitments > 0 or self.links.is_on_wire
            is_known = self._is_reported(error)
            vars(error)[_REPORTED] = True
            # On a GPU, backward has a thread of its own, for which that of the run waits.
            is_run_thread = self.run_thread in (None, threading.get_ident()) or torch_compat.inside_backward()
            if is_run_thread and self._of_other_thread:
                is_known, self._of_other_thread = True, None
            if self._final_error is not None or (is_known and not is_final):
                return
            relayed = RelayedError.of(error, self._rank)
            is_final = self.links.report(relayed, is_final)
            self._has_just_failed = True
            if not is_run_thread:
                self._of_other_thread = relayed
            if is_final:
                self._final_error = relayed
                self.links.wire.close()
            for action in list(self.on_failure):
                action(is_final)

    def _is_reported(self, error: BaseException | None) -> bool:
        """Ctrl-C reaches all ranks, so a rank may raise its own while it handles another's. That is one failure."""
        if error is None:
            return False
        return _REPORTED in vars(error) or (self._has_just_failed and self._is_reported(error.__context__))


def _has_ended(work: "dist.Work") -> bool:
    with suppress(RuntimeError):  # whether the wait has timed out or the work has failed
        work.wait(timedelta(seconds=_TICK_SECONDS))
    return work.is_completed()
