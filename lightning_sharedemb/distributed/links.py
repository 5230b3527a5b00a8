"""Ordered messages between ranks, which also carry failures.

A rank that fails tells every other rank, and starts a new *generation*. Each of those raises the same error where it
would have waited, and follows it into that generation. Messages of older generations are dropped, so after a failure
the ranks are in step again and can save a checkpoint or start another run.
"""

import builtins
import os
import pickle
import selectors
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_FRAME = struct.Struct("<QIB")  # bytes that follow, generation, kind
_MESSAGE, _DESCRIPTOR, _FAILURE = range(3)
_READ_BYTES = 1 << 18
_REPORT_SECONDS = 2.0
_POLL_SECONDS = 1e-3


class RankExited(RuntimeError):
    """A rank's process ended while this one still needed it."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank


@dataclass
class _Peer:
    """The connection to one other rank, with the bytes that wait in each direction."""

    rank: int
    link: socket.socket
    unsent: bytearray = field(default_factory=bytearray)
    unread: bytearray = field(default_factory=bytearray)
    descriptors: deque[int] = field(default_factory=deque)
    inbox: deque[tuple[int, int, Any]] = field(default_factory=deque)
    exited: bool = False


class Links:
    """This rank's sockets to all the others."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], polls: bool = False) -> None:
        """A rank that ``polls`` stays awake for the first millisecond of a wait. It needs a core of its own."""
        self.rank = rank
        self._poll_seconds = _POLL_SECONDS if polls else 0.0
        self.sockets = sockets
        self._peers = {peer: _Peer(peer, link) for peer, link in sockets.items()}
        self._generation = 0
        self._selector = selectors.DefaultSelector() if sockets else selectors.SelectSelector()  # with no descriptor
        for peer in self._peers.values():
            self._selector.register(peer.link, selectors.EVENT_READ, peer)

    def exchange(self, message: Any, ranks: Sequence[int], seconds: float) -> dict[int, Any]:
        """Send ``message`` to each of ``ranks``, and return the next message of each, this rank's included."""
        peers = [self._peers[rank] for rank in ranks if rank != self.rank]
        if peers:
            frame = self._frame(_MESSAGE, message)
            for peer in peers:
                self._send(peer, frame)
        return {self.rank: message, **self._receive(peers, seconds)}

    def exchange_each(self, messages: dict[int, Any], seconds: float) -> dict[int, Any]:
        """Send each of some other ranks a message of its own, and return theirs."""
        for rank, message in messages.items():
            self._send(self._peers[rank], self._frame(_MESSAGE, message))
        return self._receive([self._peers[rank] for rank in messages], seconds)

    def exchange_descriptors(self, descriptor: int, seconds: float) -> dict[int, int]:
        """Hand a file descriptor to every other rank, and return theirs. All ranks must have just met."""
        frame = self._frame(_DESCRIPTOR, None)
        for peer in self._peers.values():
            with suppress(ConnectionError):
                socket.send_fds(peer.link, [frame], [descriptor])
        return self._receive(list(self._peers.values()), seconds)

    def check(self) -> None:
        """Raise the failure of another rank, if one has been reported. Does not wait."""
        if self._peers:
            self._pump(0)
        for peer in self._peers.values():
            self._has_message(peer)

    def report(self, error: BaseException) -> None:
        """Tell every other rank of a failure, once however often it is passed in."""
        if getattr(error, "reported_to_ranks", False):
            return
        vars(error)["reported_to_ranks"] = True
        frame = self._frame(_FAILURE, vars(error).get("relayed") or _describe(error, self.rank))
        self._generation += 1
        for peer in self._peers.values():
            self._send(peer, frame)
        deadline = time.monotonic() + _REPORT_SECONDS
        while any(peer.unsent for peer in self._peers.values()) and time.monotonic() < deadline:
            self._pump(0.1)

    def close(self) -> None:
        self._selector.close()
        for link in self.sockets.values():
            link.close()

    def _frame(self, kind: int, content: Any) -> bytes:
        body = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        return _FRAME.pack(len(body), self._generation, kind) + body

    def _receive(self, peers: list[_Peer], seconds: float) -> dict[int, Any]:
        deadline = time.monotonic() + seconds
        while late := [peer for peer in peers if not self._has_message(peer) or peer.unsent]:
            for peer in late:
                if peer.exited:
                    raise RankExited(peer.rank)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError([peer.rank for peer in late])
            self._pump(min(left, 3600))
        return {peer.rank: peer.inbox.popleft()[2] for peer in peers}

    def _has_message(self, peer: _Peer) -> bool:
        while peer.inbox:
            generation, kind, content = peer.inbox[0]
            if generation >= self._generation and kind != _FAILURE:
                return True
            peer.inbox.popleft()
            if generation >= self._generation:
                raise _rebuild(content)
            if kind == _DESCRIPTOR:
                os.close(content)
        return False

    def _pump(self, seconds: float) -> None:
        ready: list[tuple[selectors.SelectorKey, int]] = []
        asleep_from = time.monotonic() + min(seconds, self._poll_seconds)
        while not ready and time.monotonic() < asleep_from:  # waking takes longer than most waits
            os.sched_yield()
            ready = self._selector.select(0)
        for key, events in ready or self._selector.select(seconds):
            if events & selectors.EVENT_WRITE:
                self._send(key.data, b"")
            if events & selectors.EVENT_READ:
                self._read(key.data)

    def _send(self, peer: _Peer, frame: bytes) -> None:
        if peer.exited:
            return
        was_blocked = bool(peer.unsent)
        peer.unsent += frame
        try:
            del peer.unsent[: peer.link.send(peer.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the peer is gone: reading finds that out, after the messages that it left
            peer.unsent.clear()
        if was_blocked != bool(peer.unsent):
            self._selector.modify(peer.link, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(peer.unsent), peer)

    def _read(self, peer: _Peer) -> None:
        try:
            if peer.link.family in (socket.AF_INET, socket.AF_INET6):
                data = peer.link.recv(_READ_BYTES)
            else:
                data, descriptors, *_ = socket.recv_fds(peer.link, _READ_BYTES, 1)
                peer.descriptors.extend(descriptors)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            peer.exited = True
            peer.unsent.clear()
            self._selector.unregister(peer.link)
        peer.unread += data
        while len(peer.unread) >= _FRAME.size:
            size, generation, kind = _FRAME.unpack_from(peer.unread)
            end = _FRAME.size + size
            if len(peer.unread) < end:
                break
            body = peer.unread[_FRAME.size : end]
            del peer.unread[:end]
            peer.inbox.append(
                (generation, kind, peer.descriptors.popleft() if kind == _DESCRIPTOR else pickle.loads(body))
            )


def _describe(error: BaseException, rank: int) -> tuple[str, Any]:
    """The nearest built-in class and its argument. The error itself may not pickle, or may hold large tensors."""
    if isinstance(error, SystemExit):
        return "SystemExit", error.code if isinstance(error.code, int | None) else str(error.code)
    name = next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins" and _takes_message(cls))
    return "RuntimeError" if name == "Exception" else name, f"{error} [{type(error).__name__} on rank {rank}]"


def _takes_message(cls: type) -> bool:
    return not issubclass(cls, UnicodeError | BaseExceptionGroup | StopIteration)


def _rebuild(description: tuple[str, Any]) -> BaseException:
    error = getattr(builtins, description[0])(description[1])
    error.relayed = description
    return error
