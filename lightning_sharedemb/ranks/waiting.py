"""Every wait for other ranks, and what ends one: a failure, a death, a signal or the timeout."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks import descriptors, interrupts
from lightning_sharedemb.ranks import groups as process_groups
from lightning_sharedemb.ranks.failures import Description, Notice
from lightning_sharedemb.ranks.links import Links, Pause
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Where
from lightning_sharedemb.ranks.watch import Watch
from lightning_sharedemb.ranks.wires.gloo import SILENT_SECONDS

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""A rank may exit once its own part of a collective is done. By then the rest has arrived here."""
_FOLLOW_SECONDS = 3.0
_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 2e-4
_TICKS_TO_FIND_CAUSE = 5
"""When a collective fails, the notice or the death behind it may show a moment later."""
_REPORTED = "reported_to_ranks"
"""The attribute that marks an error of which the other ranks know."""


class _Timer(NamedTuple):
    """Something to do if a wait lasts until the time ``due``."""

    due: float
    action: Callable[[], None]


class Waiting:
    """Makes this rank's waits for the others, and reports its failures to them.

    It decides whether the ranks can recover from a failure. They cannot if it came inside :meth:`committed`.
    """

    def __init__(self, rank: int, links: Links | None) -> None:
        self.seconds = process_groups.DEFAULT_TIMEOUT.total_seconds()
        """The timeout of one wait."""
        self.watch = Watch(rank, None if links is None else links.wire)
        self.lock = threading.RLock()
        """Held by the thread that is working with the other ranks."""
        self.process = os.getpid()
        self.final_error: Description | None = None
        self.on_failure: list[Callable[[bool], None]] = []
        """Each is told whether the failure is final."""
        self._rank = rank
        self._links = links
        self._run_thread: int | None = None
        self._commitments = 0
        """How many blocks of :meth:`committed` are open."""
        self._is_in_protocol = False
        """Whether an error now could leave a message half sent or half read, which makes it final."""
        self._is_waiting = False
        """Whether a signal handler or the timer is running in the middle of a wait."""
        self._has_just_failed = False
        """Whether this rank has reported a failure since it last began to send or wait for messages."""
        self._timer: _Timer | None = None
        self._of_other_thread: Description | None = None
        """A failure that another thread has reported, and that the run's thread has yet to raise."""

    @property
    def links(self) -> Links:
        assert self._links is not None
        return self._links

    @contextmanager
    def with_timeout(self, seconds: float) -> Iterator[None]:
        before = self.seconds
        self.seconds = seconds
        try:
            yield
        finally:
            self.seconds = before

    @contextmanager
    def run_on_this_thread(self) -> Iterator[None]:
        """During the block, a failure of any other thread is raised in this one too, where it next waits."""
        before = self._run_thread
        self._run_thread = threading.get_ident()
        try:
            yield
        finally:
            self._run_thread = before

    def after_fork(self) -> None:
        """Call it in the child, which lacks any other thread that held the lock."""
        self.lock = threading.RLock()

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Neither a signal nor another thread's lookup comes between the calls in the block."""
        with self.lock, interrupts.held():
            yield

    def committed(self, ranks: Ranks) -> AbstractContextManager[None]:
        """For a collective or an update that ``ranks`` have just agreed on. An error in the block is final."""
        if self._links is None:
            return self.uninterrupted()
        return self._committed_with_others(ranks)

    @contextmanager
    def _committed_with_others(self, ranks: Ranks) -> Iterator[None]:
        with self.uninterrupted(), self.watch.exposed():
            self._commitments += 1
            try:
                self.links.committed[ranks] += 1
                with self.together():
                    yield
            finally:
                self._commitments -= 1

    @contextmanager
    def foreign(self, ranks: Ranks) -> Iterator[None]:
        """For others' code that makes collectives. Its error is final unless all ``ranks`` turn out to have left it."""
        with self.uninterrupted(), self.watch.exposed():
            try:
                yield
            except Exception as error:
                self.report(error)
                if self._links is not None and not self._have_followed(ranks):
                    self._give_up(error)
                raise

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

    @contextmanager
    def after(self, seconds: float, action: Callable[[], None]) -> Iterator[None]:
        """Call ``action`` once, if the block is still waiting by then. No thread can start while Python exits."""
        self._timer = _Timer(time.monotonic() + seconds, action)
        try:
            yield
        finally:
            self._timer = None

    @contextmanager
    def for_messages(self, where: Where, meeting: Ranks | None) -> Iterator[Pause]:
        """Send and wait in the block, at a ``meeting`` of some ranks or else inside :meth:`committed`."""
        links = self.links
        deadline = time.monotonic() + self.seconds

        def concerns(notice: Notice) -> bool:
            if meeting:
                return notice.ends_meeting(meeting, links.passed)
            return notice.lacks(links.committed)

        def check(late: list[int]) -> None:
            self._is_in_protocol = False  # what is raised here leaves the messages in order
            self._check(where, concerns, late, deadline)
            self._is_in_protocol = True

        def pause(late: list[int]) -> None:
            check(late)
            links.receive(_TICK_SECONDS)
            check([])

        with self.together():
            self._refuse_to_start(where)
            self._is_in_protocol, self._has_just_failed = True, False
            links.receive(0)
            check([])
            yield pause
            if meeting:
                links.passed[meeting] += 1
            self._is_in_protocol = False

    def for_collective(self, where: Where, group: dist.ProcessGroup, work: "dist.Work") -> None:
        """Wait for gloo, inside :meth:`committed`. gloo itself does not always notice a death."""
        last_all_alive = time.monotonic()
        deadline = last_all_alive + self.seconds
        try:
            while not _has_ended(work):
                if not self.watch.dead:
                    last_all_alive = time.monotonic()
                is_grace_over = time.monotonic() - last_all_alive > _GRACE_SECONDS
                self._look_for_cause(where, deadline, blames_deaths=is_grace_over, seconds=0)
        except BaseException:
            process_groups.abandon(group, work)
            raise
        try:
            work.wait()
        except RuntimeError:
            for _ in range(_TICKS_TO_FIND_CAUSE):
                self._look_for_cause(where, deadline, blames_deaths=True, seconds=_TICK_SECONDS)
            raise

    def for_ranks(self, where: Where, find_late: Callable[[], list[int]]) -> None:
        """Wait for what other ranks are about to do by themselves, in shared memory."""
        started = time.monotonic()
        while find_late():
            if time.monotonic() - started < _SPIN_SECONDS:
                os.sched_yield()
                continue
            time.sleep(_NAP_SECONDS)
            if self.lock.acquire(blocking=False):
                try:
                    self._check_those_late(where, find_late, started + self.seconds)
                finally:
                    self.lock.release()

    def raise_reported(self, where: Where) -> None:
        """Raise the error of another rank, if one has been reported. Does not wait."""
        if self._links is not None:
            with self.uninterrupted(), self.together():
                self._refuse_to_start(where)
                self._receive(0)
                self._links.raise_notice(lambda _: True)

    def report(self, error: BaseException) -> None:
        """Make every other rank raise ``error`` where it next waits. It acts once, however often it is passed one."""
        descriptors.add_remedy(error)
        if self._links is None or self.process != os.getpid():
            return
        with self.uninterrupted():
            is_final = bool(self._commitments or self._is_in_protocol)
            is_known = self._is_reported(error)
            vars(error)[_REPORTED] = True
            if self._is_run_thread() and self._of_other_thread:
                is_known = True
                self._of_other_thread = None
            if self.final_error is None and (is_final or not is_known):
                self._tell(error, is_final)

    def _tell(self, error: BaseException, is_final: bool) -> None:
        description = Description.of(error, self._rank)
        is_final = self.links.report(description, is_final)
        self._has_just_failed = True
        if not self._is_run_thread():
            self._of_other_thread = description
        if is_final:
            self.final_error = description
            self.links.wire.close()
        for action in list(self.on_failure):
            action(is_final)

    def _give_up(self, error: BaseException) -> None:
        vars(error)[_REPORTED] = True
        if self.final_error is None:
            self._tell(error, is_final=True)

    def _is_reported(self, error: BaseException | None) -> bool:
        """Ctrl-C reaches all ranks, so a rank may raise its own while it handles another's. That is one failure."""
        if error is None:
            return False
        return _REPORTED in vars(error) or (self._has_just_failed and self._is_reported(error.__context__))

    def _is_run_thread(self) -> bool:
        """On a GPU, backward has a thread of its own, for which that of the run waits."""
        return self._run_thread in (None, threading.get_ident()) or torch_compat.inside_backward()

    def _refuse_to_start(self, where: Where) -> None:
        if self.final_error is not None:
            raise RuntimeError(
                f"The ranks cannot meet for {where}. An earlier failure has parted them, and their tables may hold"
                f" half a step: {self.final_error.kind}: {self.final_error.argument}\n"
                "Start the job again, from its last checkpoint."
            )
        if self._of_other_thread is not None:
            error = self._of_other_thread.rebuilt()
            vars(error)[_REPORTED] = True
            raise error
        if self._is_in_protocol or self._is_waiting:
            raise RuntimeError(
                f"{where} began while this rank was at another meeting, as it would in a signal handler. Let the"
                " handler set a flag, and make the call in a hook."
            )

    def _check(self, where: Where, concerns: Callable[[Notice], bool], late: list[int], deadline: float) -> None:
        """Raise if the wait for the ``late`` ranks must end, for a notice that ``concerns`` it, a death or the time."""
        links = self.links
        links.raise_notice(concerns)
        if links.silent or not links.ended.isdisjoint(late):
            self._raise_death(where, min(links.silent or links.ended.intersection(late)))
        if late and time.monotonic() > deadline:
            raise TimeoutError(
                f"rank {self._rank} waited {self.seconds:g} s at {where} for ranks {late}, or for ranks that those"
                " wait for. Raise `timeout` if they are only slow. A direct torch.distributed call after lookups that"
                " differ between ranks is unsupported: call `trainer.strategy.barrier()` just before it."
                " On GPUs, so is one during a backward pass in which the ranks use different layers."
            )
        if late and not self._commitments:
            self._do_what_is_due()

    def _do_what_is_due(self) -> None:
        self._is_waiting = True
        try:
            interrupts.deliver_overdue()
            if self._timer is not None and time.monotonic() > self._timer.due:
                action = self._timer.action
                self._timer = None
                action()
        finally:
            self._is_waiting = False

    def _check_those_late(self, where: Where, find_late: Callable[[], list[int]], deadline: float) -> None:
        with self.uninterrupted(), self.together():
            self._refuse_to_start(where)
            self._receive(0)
            late = find_late()  # only now, since a rank may have done its part and then failed
            if late:
                self._check(where, lambda notice: notice.rank in late, late, deadline)

    def _look_for_cause(self, where: Where, deadline: float, blames_deaths: bool, seconds: float) -> None:
        """Receive for up to ``seconds``, and raise whatever explains why a collective does not succeed."""
        if self._links is None:
            return
        links = self._links
        self._receive(seconds)
        self._check(where, lambda notice: notice.lacks(links.committed), [], deadline)
        if blames_deaths and self.watch.dead:
            self._raise_death(where, min(self.watch.dead))
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {self._rank} waited {self.seconds:g} s for the data of {where}. Raise `timeout`.")

    def _receive(self, seconds: float) -> None:
        self._is_in_protocol = True
        self.links.receive(seconds)
        self._is_in_protocol = False

    def _have_followed(self, ranks: Ranks) -> bool:
        """Wait a little for the ranks to report this rank's failure too, and return whether they all have."""
        links = self.links
        deadline = time.monotonic() + _FOLLOW_SECONDS
        while any(links.generations[rank] < links.generation for rank in ranks if rank != self._rank):
            if self.final_error or time.monotonic() > deadline:
                return False
            self._receive(_TICK_SECONDS)
        return True

    def _raise_death(self, where: Where, rank: int) -> NoReturn:
        if rank in self.links.silent:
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
        self._give_up(error)
        raise error


def _has_ended(work: "dist.Work") -> bool:
    with suppress(RuntimeError):  # whether the wait has timed out or the work has failed
        work.wait(timedelta(seconds=_TICK_SECONDS))
    return work.is_completed()
