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
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from typing_extensions import override

from lightning_sharedemb.ranks.groups import abort
from lightning_sharedemb.ranks.wires.wire import Arrival, Wire

SILENT_SECONDS = 45
"""How long a host may fail to answer. A network may drop packets for a while, and recover."""
_PING_SECONDS = 2.0
_ANSWERS_AHEAD = 1000
_FRAME_TAG, _PING_TAG = 0x5E0001, 0x5E0002
_FRAME_BYTES = 256
_HEADER = struct.Struct("<QQBI")
"""The body's bytes, how many of the receiver's sends have arrived, the kind, and the rank that it is from or about."""
_MESSAGE, _NOTICE, _DEATH, _SILENCE = range(4)
_FOREVER = timedelta(days=36500)
_CLOSE_SECONDS = 1.0


class GlooWire(Wire):
    """A wire on a gloo group, which can send to this rank's ``partners``.

    Notices also go round the ring of ranks, so that no death blocks them.
    """

    def __init__(self, group: dist.ProcessGroup, partners: Iterable[int]) -> None:
        self.silent: set[int] = set()
        self._group = group
        self._rank = group.rank()
        self._process = os.getpid()
        self._next = (self._rank + 1) % group.size()
        previous = (self._rank - 1) % group.size()
        self._peers = {*partners, self._next, previous}
        self._unconfirmed: dict[int, deque[dist.Work]] = {peer: deque() for peer in self._peers}
        """A send must be kept until it has arrived, which the peer's headers tell."""
        self._received: Counter[int] = Counter()
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._heard: set[tuple[int, int, bytes]] = set()
        self._dead: set[int] = set()
        self._has_deaths = threading.Event()
        self._is_closed = threading.Event()
        self._silent_for = 0.0
        self._threads = [_start(self._read, peer) for peer in self._peers]
        self._threads += [_start(self._ping, self._next), _start(self._answer_pings, previous)]
        atexit.register(self.close)  # a thread that leaves gloo while Python shuts down would crash the process

    @override
    def send(self, rank: int, body: bytes) -> None:
        self._write(rank, _MESSAGE, self._rank, body)

    @override
    def tell_all(self, body: bytes) -> None:
        self._spread(_NOTICE, self._rank, body)

    @override
    def receive(self, seconds: float) -> list[Arrival]:
        arrivals = []
        with suppress(queue.Empty):
            arrivals.append(self._arrivals.get(timeout=seconds))
            while not self._arrivals.empty():
                arrivals.append(self._arrivals.get())
        return arrivals

    @override
    def wait_for_deaths(self, seconds: float) -> set[int]:
        """It also times the pings. It adds up its own waits, so that a job may be suspended and resumed."""
        if not self._has_deaths.wait(seconds):
            self._silent_for += seconds
            if self._silent_for > SILENT_SECONDS:
                self._spread(_SILENCE, self._next, b"")
        with self._lock:
            return set(self._dead)

    @override
    def close(self) -> None:
        if self._is_closed.is_set() or self._process != os.getpid():
            return
        with self._lock:
            self._is_closed.set()
            unconfirmed = [work for peer in self._peers - self._dead for work in self._unconfirmed[peer]]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for work in unconfirmed:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
        abort(self._group)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _write(self, peer: int, kind: int, rank: int, body: bytes) -> None:
        """A frame of a fixed size, and then whatever did not fit in it."""
        with self._lock, suppress(RuntimeError):  # the peer is gone, which its thread finds out
            if self._is_closed.is_set():
                return
            header = _HEADER.pack(len(body), self._received[peer], kind, rank)
            data = torch.frombuffer(bytearray(header + body).ljust(_FRAME_BYTES), dtype=torch.uint8)
            for part in [data] if len(data) == _FRAME_BYTES else [data[:_FRAME_BYTES], data[_FRAME_BYTES:]]:
                self._unconfirmed[peer].append(self._group.send([part], peer, _FRAME_TAG))

    def _read(self, peer: int) -> None:
        confirmed = 0
        with suppress(RuntimeError):
            while True:
                frame = self._take(peer, _FRAME_BYTES)
                size, arrived, kind, rank = _HEADER.unpack_from(frame)
                body = bytes(frame[_HEADER.size : _HEADER.size + size])
                if len(body) < size:
                    body += self._take(peer, size - len(body))
                with self._lock:
                    while confirmed < arrived:
                        self._unconfirmed[peer].popleft()
                        confirmed += 1
                if kind == _MESSAGE:
                    self._arrivals.put((peer, body))
                else:
                    self._spread(kind, rank, body)
        self._arrivals.put((peer, None))
        self._spread(_DEATH, peer, b"")

    def _take(self, peer: int, size: int) -> bytearray:
        data = bytearray(size)
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, _FRAME_TAG).wait(_FOREVER)
        self._received[peer] += 1
        return data

    def _spread(self, kind: int, rank: int, body: bytes) -> None:
        """Take in a notice, a death or a silence and pass it on to all peers, unless it has come before.

        A death is no arrival, because this rank's own connection may still have messages of the dead one.
        """
        with self._lock:
            if (kind, rank, body) in self._heard:
                return
            self._heard.add((kind, rank, body))
            for peer in self._peers:
                self._write(peer, kind, rank, body)
            if kind == _SILENCE:
                self.silent.add(rank)
            if kind != _NOTICE:
                self._dead.add(rank)
                self._has_deaths.set()
            elif rank != self._rank:
                self._arrivals.put((rank, body))

    def _ping(self, rank: int) -> None:
        """The ranks stand in a ring, so one on each side of a cut link finds the next one silent."""
        room = torch.zeros(1, device="cpu")
        with suppress(RuntimeError):
            while not self._is_closed.wait(_PING_SECONDS):
                self._group.recv([room], rank, _PING_TAG).wait(_FOREVER)
                self._silent_for = 0.0

    def _answer_pings(self, rank: int) -> None:
        """gloo itself sends an answer that waits for a ping. So a rank that holds Python's lock is not silent."""
        answer = torch.zeros(1, device="cpu")
        answers: deque[dist.Work] = deque()
        with suppress(RuntimeError):
            while True:
                while len(answers) < _ANSWERS_AHEAD:
                    answers.append(self._group.send([answer], rank, _PING_TAG))
                answers.popleft().wait(_FOREVER)


def _start(function: Callable[[int], None], rank: int) -> threading.Thread:
    thread = threading.Thread(target=function, args=(rank,), name="sharedemb-wire", daemon=True)
    thread.start()
    return thread
