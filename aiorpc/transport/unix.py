"""Unix sockets between two known processes."""

from __future__ import annotations

import os
import socket
import struct
import sys

AVAILABLE = sys.platform == "linux"
NAME_BYTES = 16

_CREDENTIALS = struct.Struct("iII")
_BACKLOG = 8


def listen(name: bytes) -> socket.socket:
    listener = _new_socket()
    try:
        listener.bind(_address(name))
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: bytes, pid: int) -> socket.socket:
    """Raises `OSError` unless the process `pid` is listening."""
    stream = _new_socket()
    try:
        stream.connect(_address(name))
        if not _leads_to(stream, pid):
            raise PermissionError("another process has the socket")
    except OSError:
        stream.close()
        raise
    return stream


def accept(listener: socket.socket, pid: int) -> socket.socket:
    """Raises `OSError` unless the process `pid` has connected. Any process on the host may have."""
    for _ in range(_BACKLOG + 1):
        stream = listener.accept()[0]
        if _leads_to(stream, pid):
            stream.setblocking(False)
            return stream
        stream.close()
    raise PermissionError("only other processes have connected")


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX)
    made.setblocking(False)
    return made


def _address(name: bytes) -> str:
    # In the abstract namespace, so that a killed process leaves no file.
    return f"\0aiorpc-{name.hex()}"


def _leads_to(stream: socket.socket, pid: int) -> bool:
    peer = _CREDENTIALS.unpack(stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return peer[:2] == (pid, os.geteuid())
