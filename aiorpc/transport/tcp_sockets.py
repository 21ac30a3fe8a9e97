"""Opening and watching TCP sockets, with or without TLS."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import select
import socket
import struct
import sys
from collections.abc import Callable
from typing import TypeVar

from aiorpc.concurrency.loops import ready
from aiorpc.transport.tls_socket import TlsSocket

T = TypeVar("T")

AVAILABLE = sys.platform != "win32"

_UNSENT_BYTES = 256 << 10
# Retransmissions, and milliseconds since the last data and the last ACK.
_LINUX_INFO = struct.Struct("=2xB49xII")


def listen(host: str, port: int) -> socket.socket:
    family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(where, family=family, dualstack_ipv6=host == "::")
    listener.setblocking(False)
    return listener


async def connect(host: str, port: int) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    for family, kind, _, _, where in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as cleanup:
            stream = cleanup.enter_context(socket.socket(family, kind))
            stream.setblocking(False)
            if (code := stream.connect_ex(where)) == errno.EINPROGRESS:
                await ready(stream.fileno(), to_write=True)
                code = stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code:
                cleanup.pop_all()
                return stream
            failure = OSError(code, os.strerror(code))
    raise failure


async def attempt(stream: socket.socket, step: Callable[[], T]) -> T:
    """Runs `step` once the socket lets it."""
    while True:
        try:
            return step()
        except BlockingIOError:
            to_write = isinstance(stream, TlsSocket) and stream.wants_to_write
        await ready(stream.fileno(), to_write=to_write)


def tune(stream: socket.socket, peer_timeout: float) -> None:
    # The kernel's window follows the link. What it holds beyond that would only delay small calls.
    settings = {"TCP_NODELAY": 1, "TCP_NOTSENT_LOWAT": _UNSENT_BYTES}
    # The stream's pings say nothing of this socket, which a firewall may forget while it is idle.
    every = min(max(int(peer_timeout / 8), 1), 60)
    settings |= {
        "TCP_KEEPIDLE": every,
        "TCP_KEEPINTVL": every,
        "TCP_KEEPCNT": min(max(int(peer_timeout / every) - 1, 2), 127),
    }
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in settings.items():
        with contextlib.suppress(AttributeError, OSError):  # Not every system has them all.
            stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def seconds_unanswered(stream: socket.socket) -> float:
    """How long the kernel has been resending to silence.

    `TCP_USER_TIMEOUT` would do, but it also ends the socket of a peer that is only too busy to read.
    """
    if sys.platform != "linux":
        return 0
    resent, since_data, since_ack = _LINUX_INFO.unpack(
        stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LINUX_INFO.size)
    )
    return min(since_data, since_ack) / 1000 if resent else 0


def check_open(stream: socket.socket) -> None:
    poll = select.poll()
    poll.register(stream, getattr(select, "POLLRDHUP", select.POLLHUP))
    if poll.poll(0):
        raise ConnectionResetError("the other side has closed the socket")
