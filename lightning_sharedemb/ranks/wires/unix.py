"""Unix sockets between every two ranks of a Linux host. They are quick, and can pass file descriptors."""

import hmac
import os
import secrets
import select
import selectors
import socket
import struct
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import torch.distributed as dist
from typing_extensions import override

from lightning_sharedemb.ranks.descriptors import with_remedy
from lightning_sharedemb.ranks.wires.wire import Arrival, Kind, Wire

_FRAME = struct.Struct("<QB")  # the bytes that follow, and their kind
_DESCRIPTOR = 255  # the kind of a frame that comes with a file descriptor
_READ_BYTES = 1 << 18
_SECRET_BYTES = 32
_RANK_BYTES = 4
_CONNECT_SECONDS = 120
_GREETING_SECONDS = 10
_CLOSE_SECONDS = 1.0
_POLL_SECONDS = 1e-3


@dataclass
class _Peer:
    """The connection to one other rank, with the bytes that wait in each direction."""

    rank: int
    link: socket.socket
    unsent: bytearray = field(default_factory=bytearray)
    unread: bytearray = field(default_factory=bytearray)
    descriptors: deque[int] = field(default_factory=deque)
    has_ended: bool = False


class UnixWire(Wire):
    """A wire with a Unix socket to every other rank, so it can send to any."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self.descriptors: deque[int | None] = deque()
        """Those that have arrived. ``None`` stands for one that this process had no room for."""
        self._peers = {rank: _Peer(rank, link) for rank, link in sockets.items()}
        has_own_core = len(sockets) < len(os.sched_getaffinity(0))
        self._poll_seconds = _POLL_SECONDS if has_own_core else 0.0
        self._selector = selectors.DefaultSelector()
        for peer in self._peers.values():
            peer.link.setblocking(False)
            self._selector.register(peer.link, selectors.EVENT_READ, peer)

    @classmethod
    @with_remedy()
    def connect(cls, group: dist.ProcessGroup) -> Self:
        """Every rank calls it. Addresses, and a secret that callers must show, go through the process group."""
        rank, size = group.rank(), group.size()
        secret = secrets.token_bytes(_SECRET_BYTES)
        peers: list[Any] = [None] * size
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # an abstract name, which leaves no file
            listener.listen(size)
            listener.settimeout(_CONNECT_SECONDS)
            dist.all_gather_object(peers, (listener.getsockname(), secret), group)
            try:
                sockets = {peer: _call(rank, *peers[peer]) for peer in range(rank)}
                while len(sockets) < size - 1:
                    sockets.update(_answer(listener, secret))
            except (ConnectionError, TimeoutError) as error:
                raise ConnectionError(
                    f"rank {rank} could not reach the other ranks of its host: {error}. If they are on different hosts"
                    " or in different containers, give the Trainer their number as `num_nodes`."
                ) from error
        return cls(sockets)

    @override
    def send(self, rank: int, body: bytes) -> None:
        self._write(self._peers[rank], _FRAME.pack(len(body), Kind.MESSAGE), body)

    @override
    def tell_all(self, body: bytes) -> None:
        for peer in self._peers.values():
            self._write(peer, _FRAME.pack(len(body), Kind.NOTICE), body)
        self._flush()

    def send_descriptor(self, descriptor: int) -> None:
        """To every rank. They must have just met, so that nothing else is on its way."""
        for peer in self._peers.values():
            with suppress(ConnectionError):
                socket.send_fds(peer.link, [_FRAME.pack(0, _DESCRIPTOR)], [descriptor])

    @override
    def receive(self, seconds: float) -> list[Arrival]:
        ready = self._selector.select(0)
        if seconds and not ready:
            asleep_from = time.monotonic() + min(seconds, self._poll_seconds)
            while not ready and time.monotonic() < asleep_from:  # waking takes longer than most waits
                os.sched_yield()
                ready = self._selector.select(0)
            ready = ready or self._selector.select(seconds)
        arrivals = []
        for key, events in ready:
            if events & selectors.EVENT_WRITE:
                self._write(key.data)
            if events & selectors.EVENT_READ:
                arrivals += self._read(key.data)
        return arrivals

    @override
    def is_sending(self, rank: int) -> bool:
        return bool(self._peers[rank].unsent)

    @override
    def wait_for_deaths(self, seconds: float) -> set[int]:
        ranks = {peer.link.fileno(): peer.rank for peer in self._peers.values()}
        poll = select.poll()
        for descriptor in ranks:
            poll.register(descriptor, select.POLLRDHUP)
        return {ranks[descriptor] for descriptor, _ in poll.poll(seconds * 1000)}

    @override
    def close(self) -> None:
        for peer in self._peers.values():
            with suppress(OSError):
                peer.link.shutdown(socket.SHUT_RDWR)

    @override
    def forget(self) -> None:
        """A child that kept the sockets open would hide its parent's death."""
        self._selector.close()
        for peer in self._peers.values():
            peer.link.close()

    def _flush(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while time.monotonic() < deadline:
            behind = [peer for peer in self._peers.values() if peer.unsent]
            if not behind:
                break
            time.sleep(_POLL_SECONDS)
            for peer in behind:
                self._write(peer)

    def _write(self, peer: _Peer, *parts: bytes) -> None:
        """Queue the ``parts``, and send as much of the queue as the socket takes now."""
        if peer.has_ended:
            return
        was_blocked = bool(peer.unsent)
        for part in parts:
            peer.unsent += part
        try:
            del peer.unsent[: peer.link.send(peer.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer is gone: reading finds that out, after the messages that it left
            peer.unsent.clear()
        if was_blocked != bool(peer.unsent):
            events = selectors.EVENT_READ
            if peer.unsent:
                events |= selectors.EVENT_WRITE
            self._selector.modify(peer.link, events, peer)

    def _read(self, peer: _Peer) -> list[Arrival]:
        try:
            data, descriptors, *_ = socket.recv_fds(peer.link, _READ_BYTES, 1)
        except BlockingIOError:
            return []
        except OSError:
            data, descriptors = b"", []
        if not data:
            peer.has_ended = True
            peer.unsent.clear()
            self._selector.unregister(peer.link)
            return [Arrival(peer.rank, Kind.END)]
        peer.descriptors.extend(descriptors)
        peer.unread += data
        arrivals = []
        while len(peer.unread) >= _FRAME.size:
            size, kind = _FRAME.unpack_from(peer.unread)
            end = _FRAME.size + size
            if len(peer.unread) < end:
                break
            if kind == _DESCRIPTOR:
                self.descriptors.append(peer.descriptors.popleft() if peer.descriptors else None)
            else:
                arrivals.append(Arrival(peer.rank, Kind(kind), bytes(memoryview(peer.unread)[_FRAME.size : end])))
            del peer.unread[:end]
        return arrivals


def _call(rank: int, address: bytes, secret: bytes) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
    link.sendall(secret + rank.to_bytes(_RANK_BYTES))
    return link


def _answer(listener: socket.socket, secret: bytes) -> dict[int, socket.socket]:
    """Accept one call. Returns its socket under the caller's rank, or nothing if the caller lacks the secret."""
    link, _ = listener.accept()
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        greeting = link.recv(_SECRET_BYTES + _RANK_BYTES)
        if hmac.compare_digest(greeting[:-_RANK_BYTES], secret):
            return {int.from_bytes(greeting[-_RANK_BYTES:]): link}
    link.close()
    return {}
