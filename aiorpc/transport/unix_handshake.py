"""The handshake of the "unix" lane, which connects two processes of one user on one host by a Unix socket.

gRPC passes each message through threads of its own, which is most of the time of a small call. The stream
stays open beside the socket, and still decides when the other side is dead.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any

from aiorpc.errors import ProtocolError
from aiorpc.protocol.session import Session
from aiorpc.protocol.switchboard import Switchboard
from aiorpc.transport.interfaces import Handshake
from aiorpc.transport.socket_transport import attach
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

AVAILABLE = sys.platform == "linux"
NAME_BYTES = 16

_CREDENTIALS = struct.Struct("iII")
_BACKLOG = 8


class UnixHandshake(Handshake):
    def __init__(self, session: Session, switchboard: Switchboard, *, is_wanted: bool) -> None:
        self._session, self._switchboard = session, switchboard
        self._is_wanted = is_wanted and AVAILABLE
        self._listener: socket.socket | None = None
        self._awaited: str | None = None  # The other side's next step.

    @property
    def is_under_way(self) -> bool:
        return self._awaited is not None

    def hello(self) -> dict[str, Any]:
        return {"unix_socket": self._is_wanted}

    def on_hello(self, hello: pb.Hello) -> None:
        if not (self._is_wanted and hello.unix_socket):
            return
        if self._session.is_client:
            self._awaited = "listening"
            return
        with self._or_decline(awaits="connected"):
            self._listener = listen(name := os.urandom(NAME_BYTES))
            self._say(listening={"name": name, "pid": os.getpid()})

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        if body != "unix_socket":
            return
        step = envelope.unix_socket
        kind, awaited, self._awaited = step.WhichOneof("step"), self._awaited, None
        may_decline = awaited is not None and (self._session.is_client or awaited != "moved")
        if kind == "declined" and may_decline:
            self.close()
        elif kind is None or kind != awaited:
            raise ProtocolError(f"the step {kind!r} of the Unix socket's handshake came out of turn")
        elif kind == "listening":
            if len(step.listening.name) != NAME_BYTES:
                raise ProtocolError(f"the name of a Unix socket has {NAME_BYTES} bytes")
            with self._or_decline(awaits="moved"):
                attach(connect(step.listening.name, step.listening.pid), "unix", self._switchboard)
                self._say(connected=os.getpid())
        elif kind == "connected":
            assert self._listener is not None
            with self._or_decline(awaits="moved"), self._listener:
                attach(accept(self._listener, step.connected), "unix", self._switchboard)
        else:
            self._switchboard.on_moved("unix")

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    @contextlib.contextmanager
    def _or_decline(self, awaits: str) -> Iterator[None]:
        try:
            yield
            self._awaited = awaits
        except OSError as error:
            logger.debug("the frames stay on gRPC: %s", error)
            self.close()
            self._say(declined=True)

    def _say(self, **step: Any) -> None:
        self._session.outbox.put({"unix_socket": step})


def listen(name: bytes) -> socket.socket:
    with _new_socket() as listener:
        listener.bind(_address(name))
        listener.listen(_BACKLOG)
    return listener


def connect(name: bytes, pid: int) -> socket.socket:
    """Raises `OSError` unless the process `pid` is listening."""
    with _new_socket() as stream:
        stream.connect(_address(name))
        if not _leads_to(stream, pid):
            raise PermissionError("another process has the socket")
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


@contextlib.contextmanager
def _new_socket() -> Iterator[socket.socket]:
    """A socket that is closed only if the block fails."""
    made = socket.socket(socket.AF_UNIX)
    try:
        made.setblocking(False)
        yield made
    except OSError:
        made.close()
        raise


def _address(name: bytes) -> str:
    return f"\0aiorpc-{name.hex()}"  # In the abstract namespace, so that a killed process leaves no file.


def _leads_to(stream: socket.socket, pid: int) -> bool:
    peer = _CREDENTIALS.unpack(stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return peer[:2] == (pid, os.geteuid())
