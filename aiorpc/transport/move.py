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
from aiorpc.transport import unix
from aiorpc.transport.outbox import Outbox, Parcel
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")


class Move:
    """One side's part in the handshake. It owns the socket."""

    def __init__(
        self, outbox: Outbox, on_frame: Callable[[bytes], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._outbox = outbox
        self._handlers = on_frame, on_error
        self._listener: socket.socket | None = None
        self._link: unix.UnixLink | None = None
        self._is_client = False
        self._awaited: str | None = None

    @property
    def is_under_way(self) -> bool:
        return self._awaited is not None

    def begin(self, *, is_client: bool) -> None:
        self._is_client = is_client
        if is_client:
            self._awaited = "listening"
        else:
            self._try(self._listen)

    def on_step(self, step: pb.UnixSocket) -> None:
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
            assert self._link is not None
            if self._is_client:
                self._outbox.move_to_socket(_parcel(moved=True), self._link)
            self._link.start_reading()

    def read_the_rest(self) -> None:
        if self._link is not None:
            self._link.read_the_rest()

    def close(self) -> None:
        for each in (self._listener, self._link):
            if each is not None:
                each.close()
        self._listener = self._link = None

    def _try(self, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except OSError as error:
            logger.debug("the frames stay on gRPC: %s", error)
            self.close()
            self._outbox.put(_parcel(declined=True))

    def _listen(self) -> None:
        name = os.urandom(unix.NAME_BYTES)
        self._listener = unix.listen(name)
        self._outbox.put(_parcel(listening={"name": name, "pid": os.getpid()}))
        self._awaited = "connected"

    def _connect(self, listening: pb.UnixSocket.Listening) -> None:
        if len(listening.name) != unix.NAME_BYTES:
            raise ProtocolError(f"the name of a Unix socket has {unix.NAME_BYTES} bytes")
        self._link = unix.UnixLink(unix.connect(listening.name, listening.pid), *self._handlers)
        self._outbox.put(_parcel(connected=os.getpid()))
        self._awaited = "moved"

    def _accept(self, pid: int) -> None:
        assert self._listener is not None
        with self._listener:
            self._link = unix.UnixLink(unix.accept(self._listener, pid), *self._handlers)
        self._outbox.move_to_socket(_parcel(moved=True), self._link)
        self._awaited = "moved"


def _parcel(**step: Any) -> Parcel:
    return Parcel({"unix_socket": step})
