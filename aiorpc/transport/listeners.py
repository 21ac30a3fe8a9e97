"""Stops a gRPC server from taking connections, while it goes on serving those that it has.

gRPC only does both at once, and fails the calls that are on their way in. A proxy cannot retry those, but it
does try another server if a connection is refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator

_ATTACH_FILTER = 26
# A socket filter that drops the first packet of each connection. It is sent again, and then refused.
_WITHOUT_SYN = [(0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFF_FFFF)]
_ACCEPT_SECONDS = 0.02  # For those that the kernel has taken already, which closing would reset.


async def stop_listening(host: str, port: int) -> None:
    """It does nothing where the process's descriptors cannot be listed."""
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _WITHOUT_SYN))
    for _, listener in _listening_on(host, port):
        listener.setsockopt(
            socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(_WITHOUT_SYN), ctypes.addressof(program))
        )
    await asyncio.sleep(_ACCEPT_SECONDS)
    for fd, listener in _listening_on(host, port):
        with socket.socket(listener.family) as idle:  # The number stays gRPC's to close.
            os.dup2(idle.fileno(), fd, inheritable=False)


def _listening_on(host: str, port: int) -> Iterator[tuple[int, socket.socket]]:
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):  # It is no socket, or has been closed.
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(
                type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(int(name))
            ) as found:
                is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
                if (
                    is_tcp
                    and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    and _is_at(found, host, port)
                ):
                    yield int(name), found


def _is_at(listener: socket.socket, host: str, port: int) -> bool:
    """Another server of this process may have the same port on another address."""
    own_host, own_port = listener.getsockname()[:2]
    hosts = {each[4][0] for each in socket.getaddrinfo(host, None)}
    return own_port == port and (own_host.removeprefix("::ffff:") in hosts or own_host in ("::", "0.0.0.0"))
