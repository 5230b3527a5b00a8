"""Messages on a gloo group, for ranks that have no Linux host in common.

gloo cannot poll a send or a receive, so a thread waits for each partner. The threads pass notices on, so these reach
every rank even while its main thread computes.
"""

import atexit
import os
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.ranks.groups import Tag, abort
from lightning_sharedemb.ranks.wires.wire import Arrival, Kind, Wire

SILENT_SECONDS = 45
"""How long a host may fail to answer. A network may drop packets for a while, and recover."""
_PING_SECONDS = 2.0
_ANSWERS_AHEAD = 1000
_FRAME_BYTES = 256
_HEADER = struct.Struct("<QQQIB")  # the body's bytes, the messages received so far, a notice's number, rank, kind
_FOREVER = timedelta(days=36500)
_CLOSE_SECONDS = 1.0


@dataclass
class _Peer:
    """The traffic with one other rank. A send must be kept until it has arrived, which that rank's messages tell."""

    rank: int
    received: int = 0
    confirmed: int = 0
    unconfirmed: deque[list["dist.Work"]] = field(default_factory=deque)


class GlooWire(Wire):
    """A wire on a gloo group, which can send to this rank's ``partners``.

    Notices also go round the ring of ranks, so that no death blocks them.
    """

    def __init__(self, group: dist.ProcessGroup, partners: Iterable[int]) -> None:
        self._group = group
        self._rank = group.rank()
        self._process = os.getpid()
        self._next = (self._rank + 1) % group.size()
        previous = (self._rank - 1) % group.size()
        self._peers = {rank: _Peer(rank) for rank in {*partners, self._next, previous}}
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._told = 0
        self._heard: set[tuple[Kind, int, int]] = set()
        self._dead: set[int] = set()
        self._has_deaths = threading.Event()
        self._is_closed = threading.Event()
        self._silent_for = 0.0
        self._threads = [_start(self._read, peer) for peer in self._peers.values()]
        self._threads += [_start(self._ping), _start(self._answer_pings, previous)]
        atexit.register(self.close)  # a thread that leaves gloo while Python shuts down would crash the process

    @override
    def send(self, rank: int, body: bytes) -> None:
        self._write(self._peers[rank], Arrival(self._rank, Kind.MESSAGE, body), 0)

    @override
    def tell_all(self, body: bytes) -> None:
        self._told += 1
        self._pass_on(Arrival(self._rank, Kind.NOTICE, body), self._told)

    @override
    def receive(self, seconds: float) -> list[Arrival]:
        arrivals = []
        with suppress(queue.Empty):
            arrivals.append(self._arrivals.get(timeout=seconds))
            while not self._arrivals.empty():
                arrivals.append(self._arrivals.get())
        return arrivals

    @override
    def is_sending(self, rank: int) -> bool:
        return False

    @override
    def wait_for_deaths(self, seconds: float) -> set[int]:
        """It also times the pings. It adds up its own waits, so that a job may be suspended and resumed."""
        if not self._has_deaths.wait(seconds):
            self._silent_for += seconds
            if self._silent_for > SILENT_SECONDS:
                self._hear(Arrival(self._next, Kind.SILENCE), 0)
        with self._lock:
            return set(self._dead)

    @override
    def close(self) -> None:
        if self._is_closed.is_set() or self._process != os.getpid():
            return
        with self._lock:
            self._is_closed.set()
        deadline = time.monotonic() + _CLOSE_SECONDS
        unconfirmed = []
        for peer in self._peers.values():
            if peer.rank not in self._dead:
                for works in peer.unconfirmed:
                    unconfirmed.extend(works)
        for work in unconfirmed:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
        abort(self._group)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    @override
    def forget(self) -> None:
        """gloo does not say which sockets are its own, so a child keeps them open."""

    def _write(self, peer: _Peer, arrival: Arrival, number: int) -> None:
        """A frame of a fixed size, and then whatever did not fit in it."""
        with self._lock, suppress(RuntimeError):  # the peer is gone, which its thread finds out
            if self._is_closed.is_set():
                return
            header = _HEADER.pack(len(arrival.body), peer.received, number, arrival.rank, arrival.kind)
            data = torch.frombuffer(bytearray(header + arrival.body).ljust(_FRAME_BYTES), dtype=torch.uint8)
            parts = [data] if len(data) == _FRAME_BYTES else [data[:_FRAME_BYTES], data[_FRAME_BYTES:]]
            works: list[dist.Work] = []
            peer.unconfirmed.append(works)
            for part in parts:
                works.append(self._group.send([part], peer.rank, Tag.MESSAGE))

    def _read(self, peer: _Peer) -> None:
        frame = bytearray(_FRAME_BYTES)
        room = torch.frombuffer(frame, dtype=torch.uint8)
        with suppress(RuntimeError):
            while True:
                self._fill(room, peer.rank, Tag.MESSAGE)
                size, confirmed, number, rank, kind = _HEADER.unpack_from(frame)
                body = bytes(frame[_HEADER.size : _HEADER.size + size])
                rest = bytearray(size - len(body))
                if rest:
                    self._fill(torch.frombuffer(rest, dtype=torch.uint8), peer.rank, Tag.MESSAGE)
                with self._lock:
                    peer.received += 1
                    while peer.confirmed < confirmed and not self._is_closed.is_set():
                        peer.unconfirmed.popleft()
                        peer.confirmed += 1
                if kind == Kind.MESSAGE:
                    self._arrivals.put(Arrival(rank, Kind.MESSAGE, body + rest))
                else:
                    self._hear(Arrival(rank, Kind(kind), body + rest), number)
        self._arrivals.put(Arrival(peer.rank, Kind.END))
        self._hear(Arrival(peer.rank, Kind.END), 0)

    def _hear(self, arrival: Arrival, number: int) -> None:
        """Take in a notice, an end or a silence, and pass it on.

        Of an end, other ranks learn only the death. Their own connections may still have that rank's messages.
        """
        with self._lock:
            if not self._pass_on(arrival, number):
                return
            if arrival.kind is not Kind.END:
                self._arrivals.put(arrival)
            if arrival.kind is not Kind.NOTICE:
                self._dead.add(arrival.rank)
                self._has_deaths.set()

    def _pass_on(self, arrival: Arrival, number: int) -> bool:
        """Send it to all peers, unless it has come before. Returns whether it is news."""
        with self._lock:
            if (arrival.kind, arrival.rank, number) in self._heard:
                return False
            self._heard.add((arrival.kind, arrival.rank, number))
            for peer in self._peers.values():
                self._write(peer, arrival, number)
            return True

    def _ping(self) -> None:
        """The ranks stand in a ring, so one on each side of a cut link finds the next one silent."""
        room = torch.zeros(1, device="cpu")
        with suppress(RuntimeError):
            while not self._is_closed.wait(_PING_SECONDS):
                self._fill(room, self._next, Tag.PING)
                self._silent_for = 0.0

    def _answer_pings(self, rank: int) -> None:
        """gloo itself sends an answer that waits for a ping. So a rank that holds Python's lock is not silent."""
        answer = torch.zeros(1, device="cpu")
        answers: deque[dist.Work] = deque()
        with suppress(RuntimeError):
            while True:
                while len(answers) < _ANSWERS_AHEAD:
                    answers.append(self._group.send([answer], rank, Tag.PING))
                answers.popleft().wait(_FOREVER)

    def _fill(self, room: Tensor, rank: int, tag: Tag) -> None:
        self._group.recv([room], rank, tag).wait(_FOREVER)


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="sharedemb-wire", daemon=True)
    thread.start()
    return thread
