"""TLS on a socket that never blocks. Unlike `ssl.SSLSocket`, it makes one system call for many records."""

from __future__ import annotations

import mmap
import socket
import ssl
from typing import Any, NoReturn

_PIECE_BYTES = 112 << 10  # With its records' tags, under the size from which malloc maps fresh pages.
_READ_BYTES = 256 << 10


class TlsSocket(socket.socket):
    """After a `send` has raised `BlockingIOError`, the next one has to start with the same data."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, server_name: str | None) -> None:
        """It takes `plain` over. Without the name to expect, it is the worker's end."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        super().__init__(fileno=plain.detach())
        self.setblocking(False)
        self._received = memoryview(mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE))
        self._unsent: bytes | memoryview = b""
        self._encrypted = 0  # How much of the caller's data that is.

    def sendall(self, data: Any, flags: int = 0) -> NoReturn:
        raise NotImplementedError("the inherited method would not encrypt")

    @property
    def wants_to_write(self) -> bool:
        return bool(self._unsent)

    def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self._flush()
                if not self._take_in():
                    raise ConnectionResetError("the other side has closed the socket") from None
            else:
                return self._flush()

    def send(self, data: Any, flags: int = 0) -> int:
        if not self._encrypted:
            self._encrypted = self._tls.write(memoryview(data)[:_PIECE_BYTES])
        self._flush()
        sent, self._encrypted = self._encrypted, 0
        return sent

    def _flush(self) -> None:
        while unsent := self._unsent or self._outgoing.read():
            self._unsent = unsent
            sent = super().send(unsent, getattr(socket, "MSG_NOSIGNAL", 0))
            self._unsent = memoryview(unsent)[sent:] if sent < len(unsent) else b""

    def has_unread(self) -> bool:
        """The loop does not know of what has left the kernel already."""
        return bool(self._incoming.pending or self._tls.pending())

    def recv(self, size: int, flags: int = 0) -> bytes:
        return self._read(size, None) or b""

    def recv_into(self, buffer: Any, size: int = 0, flags: int = 0) -> int:
        return self._read(len(buffer), buffer)

    def _read(self, size: int, buffer: Any) -> Any:
        while self.has_unread() or self._take_in():
            try:
                return self._tls.read(size, buffer)
            except ssl.SSLWantReadError:
                continue
        return 0

    def _take_in(self) -> int:
        return self._incoming.write(self._received[: super().recv_into(self._received)])
