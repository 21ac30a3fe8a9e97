"""The "unix" lane: on one host, a connection's frames move from its gRPC stream to a Unix socket.

gRPC passes each message through threads of its own, which is most of the time of a small call. The stream
stays open beside the socket, and still decides when the other side is dead.
"""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from typing import Any

from aiorpc.errors import ProtocolError
from aiorpc.protocol.outbox import Envelope
from aiorpc.protocol.session import Session
from aiorpc.transport import unix
from aiorpc.transport.interfaces import Switchboard
from aiorpc.transport.sockets import SocketTransport
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")


class UnixHandshake:
    def __init__(self, session: Session, link: Switchboard, *, is_wanted: bool) -> None:
        self._outbox = session.outbox
        self._link = link
        self._is_client = session.is_client
        self._is_wanted = is_wanted and unix.AVAILABLE
        self._listener: socket.socket | None = None
        self._transport: SocketTransport | None = None
        self._awaited: str | None = None

    @property
    def is_under_way(self) -> bool:
        return self._awaited is not None

    def hello(self) -> dict[str, Any]:
        return {"unix_socket": self._is_wanted}

    def on_hello(self, hello: pb.Hello) -> None:
        if self._is_wanted and hello.unix_socket:
            if self._is_client:
                self._awaited = "listening"
            else:
                self._try(self._listen)

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        if body != "unix_socket":
            return
        step = envelope.unix_socket
        kind, awaited, self._awaited = step.WhichOneof("step"), self._awaited, None
        may_decline = awaited is not None and (self._is_client or awaited != "moved")
        if kind == "declined" and may_decline:
            self.close()
        elif kind is None or kind != awaited:
            raise ProtocolError(f"the step {kind!r} of the Unix socket's handshake came out of turn")
        elif kind == "listening":
            self._try(self._connect, step.listening)
        elif kind == "connected":
            self._try(self._accept, step.connected)
        else:
            assert self._transport is not None
            if self._is_client:
                self._link.move_to(self._transport, _envelope(moved=True))
            self._transport.start_reading()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _try(self, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except OSError as error:
            logger.debug("the frames stay on gRPC: %s", error)
            self.close()
            self._outbox.put(_envelope(declined=True))

    def _listen(self) -> None:
        name = os.urandom(unix.NAME_BYTES)
        self._listener = unix.listen(name)
        self._outbox.put(_envelope(listening={"name": name, "pid": os.getpid()}))
        self._awaited = "connected"

    def _connect(self, listening: pb.UnixSocket.Listening) -> None:
        if len(listening.name) != unix.NAME_BYTES:
            raise ProtocolError(f"the name of a Unix socket has {unix.NAME_BYTES} bytes")
        self._adopt(unix.connect(listening.name, listening.pid))
        self._outbox.put(_envelope(connected=os.getpid()))
        self._awaited = "moved"

    def _accept(self, pid: int) -> None:
        assert self._listener is not None
        with self._listener:
            transport = self._adopt(unix.accept(self._listener, pid))
        self._link.move_to(transport, _envelope(moved=True))
        self._awaited = "moved"

    def _adopt(self, stream: socket.socket) -> SocketTransport:
        self._transport = SocketTransport(stream, "unix", self._link)
        self._link.add_transport(self._transport)
        return self._transport


def _envelope(**step: Any) -> Envelope:
    return {"unix_socket": step}
