"""The small decisions that ranks take together: barriers, flags and Python values."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import override

from lightning_sharedemb.distributed.connect import connect_all
from lightning_sharedemb.distributed.links import Links, RankExited
from lightning_sharedemb.distributed.placement import Ranks
from lightning_sharedemb.distributed.points import Point, Topic, Where
from lightning_sharedemb.distributed.watch import watching

T = TypeVar("T")
LookupServer = Callable[[dict[int, Any]], None]
"""Answers the requests of some ranks. All ranks call it together."""


class _Header(NamedTuple):
    """What a rank is waiting for. It travels as a plain tuple, which pickles faster."""

    point: str
    subject: str
    ranks: Ranks
    value: Any

    def meets(self, other: "_Header") -> bool:
        return self.point == other.point and self.subject == other.subject and self.ranks == other.ranks


class Control:
    """All ranks, as this process sees them. It outlives a run, as sharded tables and the process group do.

    Everything that involves several ranks starts with a meeting here. So ranks that fall out of step, fail or die are
    found out in one place, and nobody enters a gloo or NCCL call that the others will not join. A meeting is of all
    ranks unless it names some.
    """

    current: ClassVar["Control | None"] = None
    """That of the process group."""
    active: ClassVar["Control | None"] = None
    """That of the run in progress."""

    def __init__(self, rank: int = 0, size: int = 1, links: Links | None = None) -> None:
        self.rank = rank
        self.size = size
        self.everyone: Ranks = tuple(range(size))
        self.running = self.everyone
        """The ranks of the model whose code is running, or all ranks between models."""
        self.subject = ""
        """The model or the logged name at hand."""
        self.ranks_on_host = 1
        """How many draw on this host's memory."""
        self.device = torch.device("cpu")
        """Where the process group's backend takes its tensors."""
        self._links = links or Links(rank, {})
        self._process = os.getpid()
        self._seconds = 1800.0
        self._server: LookupServer | None = None
        self._process_groups: dict[Ranks, Any] = {self.everyone: None}
        self._default_group = dist.group.WORLD

    @classmethod
    def join(cls, one_host: bool) -> "Control":
        """The control of the initialised process group. The first call, on every rank, connects them."""
        if cls.current is None or cls.current._default_group is not dist.group.WORLD:
            rank, size = dist.get_rank(), dist.get_world_size()
            polls = one_host and hasattr(os, "sched_getaffinity") and size <= len(os.sched_getaffinity(0))
            cls.current = cls(rank, size, Links(rank, connect_all(one_host) if size > 1 else {}, polls))
        if dist.get_backend() == "nccl":
            cls.current.device = torch.device("cuda", torch.cuda.current_device())
        return cls.current

    @property
    def is_placed(self) -> bool:
        """Whether the code at hand belongs to a model that some ranks do not run."""
        return self.running != self.everyone

    # Meetings

    def barrier(self, where: Where, ranks: Ranks | None = None) -> None:
        self.gather(where, None, ranks)

    def agree(self, where: Where, *flags: bool, ranks: Ranks | None = None) -> list[bool]:
        """For each flag, whether any rank has set it."""
        return [any(votes) for votes in zip(*self.gather(where, flags, ranks))]

    def broadcast(self, where: Where, value: T, source: int = 0, ranks: Ranks | None = None) -> T:
        values = self.gather(where, value if self.rank == source else None, ranks)
        return values[(ranks or self.everyone).index(source)]

    def gather(self, where: Where, value: Any, ranks: Ranks | None = None) -> list[Any]:
        """Each rank's value, in rank order."""
        ranks = ranks or self.everyone
        if len(ranks) == 1:
            return [value]
        header = _header(where, ranks, value)
        while True:
            headers = self._round(where, header)
            if _all_arrived(header, headers):
                return [headers[rank].value for rank in ranks]
            moving = (other.point == "LOOKUP" or _all_arrived(other, headers) for other in headers.values())
            if not self._server or not any(moving):
                self._raise_out_of_step(headers)

    def swap(self, where: Where, messages: dict[int, Any]) -> dict[int, Any]:
        """Send every other rank a message of its own, and return theirs. All ranks must have just met."""
        return self._wait(where, self._links.exchange_each, messages)

    def swap_descriptors(self, descriptor: int) -> dict[int, int]:
        """Hand a file descriptor to every other rank of this host, and return theirs."""
        self.barrier(Point.ALLOCATION)
        return self._wait(Point.ALLOCATION, self._links.exchange_descriptors, descriptor)

    # Lookups that other ranks must answer

    def serve_lookups(self, server: LookupServer | None) -> None:
        """With a server, every rank joins every round of headers, and answers lookups from wherever it waits."""
        self._server = server

    def request_rows(self, request: Any) -> None:
        with self.together():
            self._round(Point.LOOKUP, _header(Point.LOOKUP, self.everyone, request))

    def serve_until_all_exit(self, seconds: float) -> None:
        """Answer lookups until all ranks are here, or none has come for `seconds`. Nothing is raised or reported."""
        header = _header(Point.SCRIPT_END, self.everyone, None)
        with suppress(Exception):
            while self._server and self._answer(self._links.exchange(tuple(header), self.everyone, seconds)):
                pass

    # Settings

    def set_timeout(self, seconds: float) -> None:
        self._seconds = seconds

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        before, self._seconds = self._seconds, seconds
        try:
            yield
        finally:
            self._seconds = before

    @contextmanager
    def activated(self) -> Iterator[None]:
        before, Control.active = Control.active, self
        try:
            yield
        finally:
            Control.active = before

    @contextmanager
    def within(self, ranks: Ranks, subject: str) -> Iterator[None]:
        """Set `running` and `subject` for the block."""
        before = self.running, self.subject
        self.running, self.subject = ranks, subject
        try:
            yield
        finally:
            self.running, self.subject = before

    # Failures

    def report(self, error: BaseException) -> None:
        """Make every other rank raise `error` where it next waits."""
        if self._process == os.getpid():
            self._links.report(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block an error on every rank."""
        try:
            yield
        except BaseException as error:
            self.report(error)
            raise

    def raise_reported(self) -> None:
        """Raise the error of another rank, if one has been reported. Does not wait."""
        self._links.check()

    def watching_for_deaths(self) -> AbstractContextManager[None]:
        return watching(self.rank, self._links.sockets)

    def refuse_fork(self, where: Where) -> None:
        if self.size > 1 and self._process != os.getpid():
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot make {where} in a sharded table."
                " Return ids from the dataset, and look them up in the model."
            )

    # Process groups

    def create_process_groups(self, wanted: Iterable[Ranks]) -> None:
        """Every rank calls this with the same lists of ranks."""
        for ranks in sorted(set(wanted) - self._process_groups.keys()):
            self.barrier(Point.PROCESS_GROUP)
            self._process_groups[ranks] = dist.new_group(list(ranks))

    def process_group(self, ranks: Ranks) -> Any:
        return self._process_groups[ranks] or dist.group.WORLD

    def ranks_of(self, group: Any) -> Ranks:
        """The ranks that a Lightning ``group`` argument means. The default is those of the running model."""
        if group is None or group is dist.group.WORLD:
            return self.running
        if isinstance(group, tuple):
            return group
        ranks = tuple(sorted(dist.get_process_group_ranks(group)))
        self._process_groups.setdefault(ranks, group)
        return ranks

    def _round(self, where: Where, header: _Header) -> dict[int, _Header]:
        self.refuse_fork(where)
        ranks = self.everyone if self._server else header.ranks
        received = self._wait(where, self._links.exchange, tuple(header), ranks)
        self._answer(received)
        return {rank: _Header(*other) for rank, other in received.items()}

    def _answer(self, received: dict[int, Any]) -> bool:
        """Answer the lookups among the headers of a round, and tell whether there were any."""
        requests = {rank: value for rank, (point, *_, value) in received.items() if point == "LOOKUP"}
        if requests and self._server:
            self._server(requests)
        return bool(requests)

    def _wait(self, where: Where, exchange: Callable[..., dict[int, Any]], *arguments: Any) -> dict[int, Any]:
        try:
            return exchange(*arguments, self._seconds)
        except RankExited as error:
            self._fail(
                RuntimeError(
                    f"rank {error.rank} has exited or died, and rank {self.rank} needs it for {where}. If it"
                    " ended normally, make this call on every rank, not under `is_global_zero`."
                )
            )
        except BaseException as error:
            if type(error) is not TimeoutError or hasattr(error, "relayed"):
                self._fail(error)
            self._fail(
                TimeoutError(
                    f"rank {self.rank} waited {self._seconds:g} s for ranks {error.args[0]} at {where}. Raise"
                    " `timeout` if they are only slow. A direct torch.distributed call after lookups that differ"
                    " between ranks is unsupported: call `trainer.strategy.barrier()` just before it."
                )
            )

    def _fail(self, error: BaseException) -> NoReturn:
        self.report(error)
        raise error from error.__cause__

    def _raise_out_of_step(self, headers: dict[int, _Header]) -> NoReturn:
        places = [f"rank {rank} is at {Point[at.point].of(at.subject)}" for rank, at in sorted(headers.items())]
        self._fail(
            RuntimeError(
                f"The ranks are out of step: {'; '.join(places)}. Each of these needs all its ranks. Make the call on"
                " every rank, in the same order, not under `is_global_zero` or a condition on the data."
            )
        )

    @override
    def __reduce__(self) -> NoReturn:
        raise TypeError("The connections between ranks cannot be copied or pickled.")

    @classmethod
    def _forget_after_fork(cls) -> None:
        """A forked child that kept the sockets open would hide its parent's death from the other ranks."""
        if cls.current is not None:
            cls.current._links.close()
        cls.current = cls.active = None


def _header(where: Where, ranks: Ranks, value: Any) -> _Header:
    if isinstance(where, Topic):
        return _Header(where.point.name, where.subject, ranks, value)
    return _Header(where.name, "", ranks, value)


def _all_arrived(header: _Header, headers: dict[int, _Header]) -> bool:
    return all(headers[rank].meets(header) for rank in header.ranks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Control._forget_after_fork)
