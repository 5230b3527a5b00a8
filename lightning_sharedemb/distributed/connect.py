"""Open one socket between every two ranks."""

import hmac
import ipaddress
import os
import secrets
import socket
import sys
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_SECRET_BYTES = 32
_CONNECT_SECONDS = 120
_GREETING_SECONDS = 10


def connect_all(one_host: bool) -> dict[int, socket.socket]:
    """A socket to each other rank. Addresses, and a secret that callers must show, go through the process group."""
    rank, size = dist.get_rank(), dist.get_world_size()
    listener, address = _listen(one_host, size)
    secret = secrets.token_bytes(_SECRET_BYTES)
    peers: list[Any] = [None] * size
    with listener:
        listener.settimeout(_CONNECT_SECONDS)
        dist.all_gather_object(peers, (address, secret))
        try:
            sockets = {peer: _call(peers[peer][0], peers[peer][1], rank) for peer in range(rank)}
            while len(sockets) < size - 1:
                sockets.update(_answer(listener, secret))
        except OSError as error:
            raise ConnectionError(
                f"rank {rank} could not connect to the other ranks: {error}. Every host must accept TCP connections"
                " from the others, on any port of the interface that leads to MASTER_ADDR."
            ) from error
    for link in sockets.values():
        link.setblocking(False)
        if link.family in (socket.AF_INET, socket.AF_INET6):
            _tune(link)
    return sockets


def _listen(one_host: bool, backlog: int) -> tuple[socket.socket, Any]:
    if one_host and sys.platform == "linux":
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")  # an abstract name, which leaves no file
        listener.listen(backlog)
        return listener, listener.getsockname()
    main = "127.0.0.1" if one_host else os.environ["MASTER_ADDR"]
    family, *_, main_address = min(socket.getaddrinfo(main, 1, type=socket.SOCK_DGRAM), key=lambda found: found[0])
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(main_address)  # sends nothing: it only picks the interface
        bound = announced = probe.getsockname()[0]
    if ipaddress.ip_address(bound).is_loopback and main not in ("localhost", main_address[0]):
        bound, announced = "", main  # many hosts resolve their own name to loopback, which others cannot reach
    listener = socket.create_server((bound, 0), family=family, backlog=backlog)
    return listener, (announced, listener.getsockname()[1])


def _call(address: Any, secret: bytes, rank: int) -> socket.socket:
    if isinstance(address, bytes):
        link = socket.socket(socket.AF_UNIX)
        link.connect(address)
    else:
        link = socket.create_connection(address, _CONNECT_SECONDS)
    link.sendall(secret + rank.to_bytes(4))
    return link


def _answer(listener: socket.socket, secret: bytes) -> dict[int, socket.socket]:
    link, _ = listener.accept()
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        greeting = link.recv(_SECRET_BYTES + 4, socket.MSG_WAITALL)
        if hmac.compare_digest(greeting[:-4], secret):
            return {int.from_bytes(greeting[-4:]): link}
    link.close()
    return {}


def _tune(link: socket.socket) -> None:
    """Send small messages at once, and notice within a minute a host that vanished without closing its sockets."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 8)):
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
