"""The ranks of this job, and the points at which they meet."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from lightning_sharedemb.distributed.connect import connect_all
from lightning_sharedemb.distributed.links import Links, RankExited
from lightning_sharedemb.distributed.placement import Group

LOOKUP = "a lookup"


class Header(NamedTuple):
    """What a rank is waiting for."""

    tag: str
    group: Group
    payload: Any


class World:
    """All ranks, as this process sees them. It outlives a run, as sharded tables and the process group do.

    Everything that involves several ranks starts with :meth:`meet`. So ranks that fall out of step, fail or die are
    found out in one place, and nobody enters a gloo or NCCL call that the others will not join.
    """

    current: "World | None" = None
    """The world of the process group."""
    active: "World | None" = None
    """The world of the run in progress."""

    def __init__(self, rank: int = 0, size: int = 1, links: Links | None = None) -> None:
        self.rank = rank
        self.size = size
        self.everyone: Group = tuple(range(size))
        self.links = links or Links(rank, {})
        self.pid = os.getpid()
        self.seconds = 1800.0
        self.device = torch.device("cpu")
        """Where the process group's backend takes its tensors."""
        self.running: Group | None = None
        """The ranks of the model whose code is running, or all ranks between models. ``None`` outside a run."""
        self.about = ""
        """The model or logged name at hand, so that ranks which are at different ones do not mix their values."""
        self.serve: Callable[[dict[int, Header]], None] | None = None
        """Answers lookups, while any shard is out of the other ranks' direct reach."""
        self._process_groups: dict[Group, Any] = {self.everyone: None}
        self._default_group = dist.group.WORLD

    @classmethod
    def join(cls, one_host: bool) -> "World":
        """The world of the initialised process group. The first call, on every rank, connects them."""
        if cls.current is None or cls.current._default_group is not dist.group.WORLD:
            rank, size = dist.get_rank(), dist.get_world_size()
            polls = one_host and hasattr(os, "sched_getaffinity") and size <= len(os.sched_getaffinity(0))
            cls.current = cls(rank, size, Links(rank, connect_all(one_host) if size > 1 else {}, polls))
        if dist.get_backend() == "nccl":
            cls.current.device = torch.device("cuda", torch.cuda.current_device())
        return cls.current

    def meet(self, tag: str, payload: Any = None, group: Group | None = None) -> list[Any]:
        """Wait until all of ``group`` (default: every rank) are at ``tag``, and return their payloads in rank order."""
        group = group or self.everyone
        if len(group) == 1:
            return [payload]
        header = Header(tag, group, payload)
        while True:
            headers = self.round(header)
            if _complete(header, headers):
                return [headers[rank].payload for rank in group]
            if not self.serve or not any(
                other.tag == LOOKUP or _complete(other, headers) for other in headers.values()
            ):
                self._raise_out_of_step(headers)

    def round(self, header: Header) -> dict[int, Header]:
        """Swap headers once. While lookups need answers, every rank takes part in every round."""
        self.check_process(header.tag)
        headers = self._wait(header.tag, self.links.exchange, header, self.everyone if self.serve else header.group)
        if self.serve and any(other.tag == LOOKUP for other in headers.values()):
            self.serve(headers)
        return headers

    def swap(self, tag: str, messages: dict[int, Any]) -> dict[int, Any]:
        """Send every other rank a message of its own, and return theirs. All ranks must have just met."""
        return self._wait(tag, self.links.exchange_each, messages)

    def fail(self, error: BaseException) -> NoReturn:
        """Raise ``error`` here, and on every other rank where it next waits."""
        self.links.report(error)
        raise error from error.__cause__

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block an error on every rank."""
        try:
            yield
        except BaseException as error:
            if self.pid == os.getpid():
                self.links.report(error)
            raise

    def check_process(self, what: str) -> None:
        if self.pid != os.getpid() and self.size > 1:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot make {what} in a sharded table."
                " Return ids from the dataset, and look them up in the model."
            )

    def create_groups(self, groups: Iterable[Group]) -> None:
        """Make a process group for each of ``groups``. Every rank calls this with the same groups."""
        for group in sorted(set(groups) - self._process_groups.keys()):
            self.meet("the creation of a process group", group)
            self._process_groups[group] = dist.new_group(list(group))

    def process_group(self, group: Group) -> Any:
        return self._process_groups[group] or dist.group.WORLD

    def group_of(self, group: Any) -> Group:
        """The ranks that a Lightning ``group`` argument means. The default is those of the running model."""
        if group is None or group is dist.group.WORLD:
            return self.running or self.everyone
        if isinstance(group, tuple):
            return group
        ranks = tuple(sorted(dist.get_process_group_ranks(group)))
        self._process_groups.setdefault(ranks, group)
        return ranks

    def _wait(self, tag: str, exchange: Callable[..., dict[int, Any]], *arguments: Any) -> dict[int, Any]:
        try:
            return exchange(*arguments, self.seconds)
        except RankExited as error:
            self.fail(
                RuntimeError(
                    f"rank {error.rank} has exited or died, and rank {self.rank} needs it for {tag}. If it"
                    " ended normally, make this call on every rank, not under `is_global_zero`."
                )
            )
        except BaseException as error:
            if type(error) is not TimeoutError or hasattr(error, "relayed"):
                self.fail(error)
            self.fail(
                TimeoutError(
                    f"rank {self.rank} waited {self.seconds:g} s for ranks {error.args[0]} at {tag}. Raise"
                    " `timeout` if they are only slow. A direct torch.distributed call after lookups that differ"
                    " between ranks is unsupported: call `trainer.strategy.barrier()` just before it."
                )
            )

    def _raise_out_of_step(self, headers: dict[int, Header]) -> NoReturn:
        places = "; ".join(f"rank {rank} is at {headers[rank].tag}" for rank in sorted(headers))
        self.fail(
            RuntimeError(
                f"The ranks are out of step: {places}. Each of these needs all its ranks. Make the call on every rank,"
                " in the same order, not under `is_global_zero` or a condition on the data."
            )
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("The connections between ranks cannot be copied or pickled.")


def _complete(header: Header, headers: dict[int, Header]) -> bool:
    return all(headers[rank][:2] == header[:2] for rank in header.group)


def _forget_after_fork() -> None:
    """A forked child that kept the sockets open would hide its parent's death from the other ranks."""
    if World.current is not None:
        World.current.links.close()
    World.current = World.active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
