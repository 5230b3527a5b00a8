"""Unix sockets between every two ranks of a Linux host. They are quick, and can pass file descriptors."""

import hmac
import os
import secrets
import select
import socket
import struct
import time
from collections import deque
from contextlib import suppress
from typing import Any, Self

import torch.distributed as dist
from typing_extensions import override

from lightning_sharedemb.ranks.wires.wire import Arrival, Wire

_LENGTH = struct.Struct("<Q")
"""It comes before each message. A message without bytes carries a file descriptor."""
_GREETING = struct.Struct("<32sI")
"""The secret of the rank that is called, and the caller's rank."""
_READ_BYTES = 1 << 18
_CONNECT_SECONDS = 120
_GREETING_SECONDS = 10
_FLUSH_SECONDS = 1.0
_SPIN_SECONDS = 1e-3


class UnixWire(Wire):
    """A wire with a Unix socket to every other rank, so it can send to any."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self.descriptors: deque[int | None] = deque()
        """Those that have arrived. ``None`` stands for one that this process had no room for."""
        self._sockets = sockets
        self._ranks = {link.fileno(): rank for rank, link in sockets.items()}
        self._unsent = {rank: bytearray() for rank in sockets}
        self._unread = {rank: bytearray() for rank in sockets}
        self._has_own_core = len(sockets) < len(os.sched_getaffinity(0))
        self._events = select.poll()
        for link in sockets.values():
            link.setblocking(False)
            self._events.register(link, select.POLLIN)

    @classmethod
    def connect(cls, group: dist.ProcessGroup) -> Self:
        """Every rank calls it. Addresses, and a secret that callers must show, go through the process group."""
        rank, size = group.rank(), group.size()
        secret = secrets.token_bytes(32)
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
        self._unsent[rank] += _LENGTH.pack(len(body))
        self._unsent[rank] += body
        self._write(rank)

    @override
    def tell_all(self, body: bytes) -> None:
        for rank in self._sockets:
            self.send(rank, body)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while any(self._unsent.values()) and time.monotonic() < deadline:
            time.sleep(_SPIN_SECONDS)
            for rank in self._sockets:
                self._write(rank)

    def send_descriptor(self, descriptor: int) -> None:
        """To every rank. They must have just met, so that nothing else is on its way."""
        for link in self._sockets.values():
            with suppress(ConnectionError):
                socket.send_fds(link, [_LENGTH.pack(0)], [descriptor])

    @override
    def receive(self, seconds: float) -> list[Arrival]:
        if seconds and self._has_own_core:  # waking takes longer than most waits
            deadline = time.monotonic() + _SPIN_SECONDS
            while not self._events.poll(0) and time.monotonic() < deadline:
                os.sched_yield()
        arrivals = []
        for descriptor, events in self._events.poll(seconds * 1000):
            if events & select.POLLOUT:
                self._write(self._ranks[descriptor])
            if events != select.POLLOUT:
                arrivals += self._read(self._ranks[descriptor])
        return arrivals

    @override
    def is_sending(self, rank: int) -> bool:
        return bool(self._unsent[rank])

    @override
    def wait_for_deaths(self, seconds: float) -> set[int]:
        hang_ups = select.poll()
        for descriptor in self._ranks:
            hang_ups.register(descriptor, select.POLLRDHUP)
        return {self._ranks[descriptor] for descriptor, _ in hang_ups.poll(seconds * 1000)}

    @override
    def close(self) -> None:
        for link in self._sockets.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        """In a forked child, which would hide its parent's death if it kept the sockets open."""
        for link in self._sockets.values():
            link.close()

    def _write(self, rank: int) -> None:
        """Send as much as the socket takes now."""
        link, unsent = self._sockets[rank], self._unsent[rank]
        try:
            del unsent[: link.send(unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer is gone: reading finds that out, after the messages that it left
            unsent.clear()
            return
        self._events.modify(link, select.POLLIN | select.POLLOUT if unsent else select.POLLIN)

    def _read(self, rank: int) -> list[Arrival]:
        link, unread = self._sockets[rank], self._unread[rank]
        try:
            data, descriptors, *_ = socket.recv_fds(link, _READ_BYTES, 1)
        except ConnectionError:
            data = b""
        if not data:
            self._unsent[rank].clear()
            self._events.unregister(link)
            return [(rank, None)]
        unread += data
        arrivals: list[Arrival] = []
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            if end == _LENGTH.size:
                self.descriptors.append(descriptors.pop() if descriptors else None)
            else:
                arrivals.append((rank, bytes(memoryview(unread)[_LENGTH.size : end])))
            del unread[:end]
        return arrivals


def _call(rank: int, address: bytes, secret: bytes) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
    link.sendall(_GREETING.pack(secret, rank))
    return link


def _answer(listener: socket.socket, secret: bytes) -> dict[int, socket.socket]:
    """Accept one call. Returns its socket under the caller's rank, or nothing if the caller lacks the secret."""
    link, _ = listener.accept()
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError, struct.error):
        shown, rank = _GREETING.unpack(link.recv(_GREETING.size))
        if hmac.compare_digest(shown, secret):
            return {rank: link}
    link.close()
    return {}
