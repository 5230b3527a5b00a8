"""Notice the death of a rank while this one computes, or waits inside gloo or NCCL."""

import os
import select
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 3.0


@contextmanager
def watching(rank: int, sockets: dict[int, socket.socket]) -> Iterator[None]:
    """Name a rank that exits during the block. End this process if it is still in the block a few seconds later."""
    if not sockets or not hasattr(select, "POLLRDHUP"):
        yield
        return
    waker, woken = socket.socketpair()
    thread = threading.Thread(target=_watch, args=(rank, sockets, woken), name="sharedemb-watch", daemon=True)
    thread.start()
    with waker, woken:
        try:
            yield
        finally:
            waker.send(b"x")
            thread.join()


def _watch(rank: int, sockets: dict[int, socket.socket], woken: socket.socket) -> None:
    poll = select.poll()
    poll.register(woken, select.POLLIN)
    for link in sockets.values():
        poll.register(link, select.POLLRDHUP)
    ready = dict(poll.poll())
    dead = [peer for peer, link in sockets.items() if link.fileno() in ready]
    for peer in dead:
        print(f"rank {rank}: rank {peer} died, so this run cannot go on.", file=sys.stderr, flush=True)
        poll.unregister(sockets[peer])
    for peer in sockets.keys() - dead:
        poll.unregister(sockets[peer])
    if not poll.poll(_GRACE_SECONDS * 1000):
        os._exit(1)
