"""The small decisions that ranks take together: barriers, flags and Python values."""

import functools
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, ClassVar, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks import meetings
from lightning_sharedemb.ranks.groups import Groups
from lightning_sharedemb.ranks.meetings import Headers
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.ranks.waiting import Waiting
from lightning_sharedemb.ranks.wires.gloo import GlooWire
from lightning_sharedemb.ranks.wires.unix import UnixWire
from lightning_sharedemb.ranks.wires.wire import Wire

T = TypeVar("T")
LookupServer = Callable[[Any], None]
"""Answers the merged requests of some ranks. All ranks call it together."""
_COLLECTIVE = re.compile("reduce|gather|scatter|all_?to_?all|broadcast|barrier")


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

    def __init__(self, rank: int = 0, size: int = 1, groups: Groups | None = None, wire: Wire | None = None) -> None:
        self.rank = rank
        self.size = size
        self.everyone: Ranks = tuple(range(size))
        self.running = self.everyone
        """The ranks of the model whose code is running, or all ranks between models."""
        self.absent: Ranks = ()
        """Those of them that have no batch, while the others run theirs."""
        self.subject = ""
        """The model or the logged name at hand."""
        self.ranks_on_host = 1
        """How many draw on this host's memory."""
        self.groups = groups or Groups(size)
        self.wire = wire
        self.waiting = Waiting(rank, wire)
        self.waiting.on_failure.append(self.groups.after_failure)
        self.share_models: Callable[[Where], None] = lambda where: None
        """Every rank calls it. Under ``placement``, each gets the weights of the models that it does not run."""
        self._server: LookupServer | None = None
        self._has_subgroups = False

    @classmethod
    def join(cls, one_host: bool, timeout: timedelta | None = None) -> "Control":
        """The control of the initialised process group. The first call, on every rank, connects them.

        Without a ``timeout``, as under DDP, waits have the one that the process group was started with.
        """
        rank, size, current = dist.get_rank(), dist.get_world_size(), cls.current
        default: Any = dist.group.WORLD
        timeout = timeout or default.get_group_store().timeout
        needs_sockets = size > 1 and one_host and sys.platform == "linux"
        if not current or current.groups.default is not default or (needs_sockets and not current.can_swap):
            groups = Groups.connect(timeout)
            wire: Wire | None = None
            if needs_sockets:
                wire = UnixWire.connect(groups.own)
            elif size > 1:
                wire = GlooWire(groups.own, meetings.partners(rank, size))
            if current and current.wire:
                current.waiting.watch.stop()
                current.wire.close()
            current = cls.current = cls(rank, size, groups, wire)
            _meet_before_barriers()
        current.waiting.seconds = timeout.total_seconds()
        return current

    @property
    def is_placed(self) -> bool:
        """Whether the code at hand belongs to a model that some ranks do not run."""
        return self.running != self.everyone

    @property
    def present(self) -> Ranks:
        """The ranks that run the code at hand. A sum over the running model's ranks needs only these."""
        return self.present_among(self.running)

    def present_among(self, ranks: Ranks) -> Ranks:
        return tuple(rank for rank in ranks if rank not in self.absent) if self.absent else ranks

    @property
    def generation(self) -> int:
        """The number of failures so far."""
        return 0 if self.wire is None else self.waiting.links.generation

    # Meetings

    def combine(self, where: Where, value: Any, ranks: Ranks | None = None) -> Any:
        """The ranks' values as one, by the rules of :func:`meetings.merge`."""
        ranks = ranks or self.everyone
        if len(ranks) == 1:
            return value
        key = str(where), 0 if ranks == self.everyone else hash(ranks)
        with self.uninterrupted():
            while True:
                headers = self._round(where, {key: (1, len(ranks), self.rank, value)}, ranks)
                arrived, expected, _, merged = headers[key]
                if arrived == expected:
                    return merged
                if not ((self._server or not self._has_subgroups) and meetings.can_some_go_on(headers)):
                    self._raise_out_of_step(headers)

    def barrier(self, where: Where, ranks: Ranks | None = None) -> None:
        self.combine(where, None, ranks)

    def agree(self, where: Where, *flags: bool, ranks: Ranks | None = None) -> list[bool]:
        """For each flag, whether any rank has set it."""
        return list(self.combine(where, tuple(map(bool, flags)), ranks))

    def broadcast(self, where: Where, value: T, source: int = 0, ranks: Ranks | None = None) -> T:
        own = {source: value} if self.rank == source else {}
        found = self._collect(where, own, ranks)
        if source not in found:
            raise RuntimeError(f"The ranks are out of step at {where}: they name different sources. Give all the same.")
        return found[source]

    def gather(self, where: Where, value: Any, ranks: Ranks | None = None) -> list[Any]:
        """Each rank's value, in rank order. What a rank receives grows with their number, so a step avoids it."""
        values = self._collect(where, {self.rank: value}, ranks)
        return [values[rank] for rank in ranks or self.everyone]

    # What follows a meeting

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Put a meeting in one block with what it announces."""
        return self.waiting.uninterrupted()

    def committed(self, ranks: Ranks | None = None) -> AbstractContextManager[None]:
        """A collective or an update that the ranks have just met for. If it fails, they all give up."""
        return self.waiting.committed(ranks or self.everyone)

    @contextmanager
    def announced(self, where: Where, ranks: Ranks | None = None) -> Iterator[None]:
        """Meet, and see the block through. Whatever may fail, such as an allocation, comes before it."""
        with self.uninterrupted():
            self.barrier(where, ranks)
            with self.committed(ranks):
                yield

    @contextmanager
    def lending_group(self, where: Where, ranks: Ranks) -> Iterator[Any]:
        """Meet, and give others' code a process group for its collectives."""
        with self.announced(where, ranks), self.without(()):  # they have all come
            yield self.groups.public(ranks)

    def run(
        self, where: Where, collective: Callable[..., Any], tensor: Tensor, *rest: Any, ranks: Ranks | None = None
    ) -> None:
        """Make a collective of ``torch.distributed``, inside :meth:`committed`."""
        group = self.groups.private(ranks or self.everyone, tensor.device)
        self.finish(where, group, collective(tensor, *rest, group=group, async_op=True), tensor)

    def finish(self, where: Where, group: dist.ProcessGroup, work: "dist.Work", tensor: Tensor) -> None:
        """Wait for a collective on ``tensor`` that has been started. With NCCL only the device waits."""
        if tensor.is_cpu or self.groups.device.type == "cpu":
            self.waiting.for_collective(where, group, work)
        else:
            work.wait()

    @property
    def can_swap(self) -> bool:
        """Whether the wire reaches every rank directly, as :meth:`swap` needs."""
        return not isinstance(self.wire, GlooWire)

    def swap(self, where: Where, messages: dict[int, Any]) -> dict[int, Any]:
        """Send every other rank of the host a message of its own, and return theirs. Call it in :meth:`committed`."""
        if not messages:
            return {}
        with self.waiting.for_messages(where) as wait:
            return self.waiting.links.swap(messages, wait)

    def pass_descriptor(self, source: int, descriptor: int | None) -> int | None:
        """Hand a file descriptor of rank ``source`` to the others. One that has too many open gets ``None``."""
        wire = self.wire
        assert isinstance(wire, UnixWire)
        with self.announced(Point.ALLOCATION), self.waiting.for_messages(Point.ALLOCATION) as wait:
            if descriptor is not None:
                wire.send_descriptor(descriptor)
                return descriptor
            wait(lambda: [] if wire.descriptors else [source])
            return wire.descriptors.popleft()

    # Rounds that other ranks join from wherever they wait

    def prepare_meetings(self, server: LookupServer | None, has_subgroups: bool) -> None:
        """With a server, every rank joins every round of headers, and answers lookups from wherever it waits."""
        self._server, self._has_subgroups = server, has_subgroups

    def serve_from_now_on(self, server: LookupServer) -> None:
        """Every rank calls it, between the same two meetings."""
        self._server = server

    @property
    def is_served(self) -> bool:
        """Whether the other ranks answer a request from wherever they wait."""
        return self._server is not None

    def request_rows(self, request: Any) -> None:
        """Start a round in which every rank's server answers ``request``. Call it in :meth:`uninterrupted`."""
        self._round(Point.LOOKUP, {meetings.LOOKUP: (1, 0, self.rank, request)}, self.everyone)

    def are_all_at(self, where: Where) -> bool:
        """Whether the next round finds every rank at this call. Others need not make it, given a server."""
        return self.try_to_combine(where, None)[0]

    def try_to_combine(self, where: Where, value: Any) -> tuple[bool, Any]:
        """What :meth:`are_all_at` gives, and the merged value of those who are."""
        key = str(where), 0
        with self.uninterrupted():
            arrived, _, _, merged = self._round(where, {key: (1, 0, self.rank, value)}, self.everyone)[key]
        return arrived == self.size, merged

    def wait_for_others(self, where: Where, value: Any) -> tuple[bool, Any]:
        """What :meth:`try_to_combine` gives, once every rank has come to this meeting or another."""
        key = str(where), 0
        with self.uninterrupted():
            while meetings.LOOKUP in (headers := self._round(where, {key: (1, 0, self.rank, value)}, self.everyone)):
                pass
        arrived, _, _, merged = headers[key]
        return arrived == self.size, merged

    def answer_others(self, where: Where) -> None:
        """Stay until no rank is asking for rows, before a wait that would answer nobody. Others need not call it."""
        headers: Headers = {(str(where), 0): (1, 0, self.rank, None)}
        with self.uninterrupted():
            while self._server and meetings.LOOKUP in self._round(where, headers, self.everyone):
                pass

    # Settings

    def impatient(self, seconds: float) -> AbstractContextManager[None]:
        """In the block, a wait for other ranks times out after ``seconds``."""
        return patched(self.waiting, seconds=seconds)

    @contextmanager
    def activated(self) -> Iterator[None]:
        """The block is a run on this thread, during which this control is :attr:`active`."""
        with patched(self.waiting, run_thread=threading.get_ident()), patched(Control, active=self):
            yield

    def within(self, ranks: Ranks, subject: str) -> AbstractContextManager[None]:
        """Set `running` and `subject` for the block."""
        return patched(self, running=ranks, subject=subject)

    def without(self, absent: Ranks) -> AbstractContextManager[None]:
        """Set `absent` for the block. Those ranks pass on the others' messages from wherever they wait."""
        return self._without(absent) if absent or self.absent else nullcontext()

    # Failures

    def together(self) -> AbstractContextManager[None]:
        """Make an error in the block an error on every rank."""
        return self.waiting.together()

    def refuse_fork(self, where: Where) -> None:
        if self.size > 1 and self.waiting.process != os.getpid():
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot make {where} in a sharded table."
                " Return ids from the dataset, and look them up in the model."
            )

    # Process groups

    def create_process_groups(self, wanted: Iterable[Ranks]) -> None:
        """Every rank calls this with the same lists of ranks."""
        for ranks in sorted(set(wanted)):
            if self.groups.lacks(ranks):
                with self.announced(Point.PROCESS_GROUP):
                    self.groups.add(ranks)

    def ranks_of(self, group: Any) -> Ranks:
        """The ranks that a Lightning ``group`` argument means. The default is those of the running model."""
        if group is None or group is dist.group.WORLD:
            return self.running
        if isinstance(group, tuple):
            return group
        return self.groups.adopt(group)

    @contextmanager
    def _without(self, absent: Ranks) -> Iterator[None]:
        with patched(self, absent=absent), self._refusing_direct_collectives() if absent else nullcontext():
            yield

    def _refusing_direct_collectives(self) -> AbstractContextManager[None]:
        """A call of ``torch.distributed`` would wait for an absent rank until the timeout."""

        def checked(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                if self.absent and group is self.groups.default:
                    raise RuntimeError(
                        f"A call of torch.distributed needs rank {self.absent[0]}, which has no batch. Give all ranks"
                        " the same number of batches, such as with drop_last=True. Or use this package's all_reduce(),"
                        " and Trainer(sync_batchnorm=True) for a SyncBatchNorm."
                    )
                return method(group, *args, **kwargs)

            return call

        names = filter(_COLLECTIVE.search, vars(dist.ProcessGroup))
        return patched(dist.ProcessGroup, **{name: checked(getattr(dist.ProcessGroup, name)) for name in names})

    def _collect(self, where: Where, own: dict[int, Any], ranks: Ranks | None) -> dict[int, Any]:
        """Values are pickled once, before the meeting, and other ranks pass them on as they are."""
        if len(ranks or self.everyone) == 1:
            return own
        pickled = {rank: pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for rank, value in own.items()}
        values = {}
        for rank, data in self.combine(where, pickled, ranks).items():
            values[rank] = own[rank] if rank in own else pickle.loads(data)
        return values

    def _round(self, where: Where, headers: Headers, ranks: Ranks) -> Headers:
        """Merge the ranks' headers once, and answer any lookups that are among them."""
        self.refuse_fork(where)
        if self.wire is not None:
            hops = meetings.hops(self.rank, self.size)
            if self._server or not self.can_swap or (self.absent and not self._has_subgroups):
                ranks = self.everyone
            elif self._has_subgroups or ranks != self.everyone:  # so that ranks at different meetings find out
                hops = meetings.one_hop(self.rank, ranks)
            with self.waiting.for_messages(where, ranks) as wait:
                headers = self.waiting.links.combine(headers, hops, wait)
        if self._server and meetings.LOOKUP in headers:
            with self.together():
                _, _, _, requests = headers[meetings.LOOKUP]
                self._server(requests)
        return headers

    def _raise_out_of_step(self, headers: Headers) -> NoReturn:
        with self.together():
            raise RuntimeError(
                f"The ranks are out of step: {meetings.describe(headers)}. Each of these needs all its ranks. Make the"
                " call on every rank, in the same order, not under `is_global_zero` or a condition on the data. If a"
                " rank has run out of batches, give all ranks the same number, as drop_last=True does."
            )

    @override
    def __reduce__(self) -> NoReturn:
        raise TypeError("The connections between ranks cannot be copied or pickled.")

    @classmethod
    def _forget_after_fork(cls) -> None:
        if cls.current is not None:
            cls.current.waiting.lock = threading.RLock()  # the child lacks any other thread that held it
            if isinstance(cls.current.wire, UnixWire):  # gloo does not say which sockets are its own
                cls.current.wire.forget()
        cls.current = cls.active = None


@functools.cache
def _meet_before_barriers() -> None:
    """Scripts wait at torch's barrier while rank 0 saves, and could not answer its requests for rows from there."""
    original = dist.ProcessGroup.barrier

    def barrier(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        control = Control.current
        if control is not None and control.is_served and group is control.groups.default:
            control.barrier(Point.TORCH_BARRIER)
        return original(group, *args, **kwargs)

    dist.ProcessGroup.barrier = barrier  # type: ignore[method-assign, assignment]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Control._forget_after_fork)
