"""Unix sockets between two known processes, and frames on them."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Callable

from aiorpc.errors import Disconnected, ProtocolError
from aiorpc.transport.frames import MAX_FRAME_BYTES

AVAILABLE = sys.platform == "linux"
NAME_BYTES = 16

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_READ_BYTES = 64 << 10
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


class UnixLink:
    """Frames on a socket, each after its length. It reads in a callback, which saves a turn of the loop."""

    def __init__(self, stream: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._socket = stream
        self._loop = loop
        self._unsent = bytearray()
        self._cleared = asyncio.Event()
        self._is_broken = False
        self._partial = bytearray()
        self._handlers: tuple[Callable[[bytes], None], Callable[[Exception], None]] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the kernel has taken all that was sent."""
        return not self._unsent and not self._is_broken

    def send(self, frame: bytes) -> None:
        """Never waits or raises: what does not fit is kept, and the next `write` reports a break."""
        was_clear = self.is_clear
        self._unsent += _LENGTH.pack(len(frame)) + frame
        if was_clear:
            self._send_some()
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._on_writable)

    async def write(self, frame: bytes) -> None:
        self.send(frame)
        if self._unsent and not self._is_broken:
            self._cleared.clear()
            await self._cleared.wait()
        elif len(frame) > _READ_BYTES:
            await asyncio.sleep(0)  # Or a transfer to a quick reader would hold the loop.
        if self._is_broken:
            raise Disconnected("the socket broke")

    def _send_some(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._is_broken = True
            self._unsent.clear()

    def _on_writable(self) -> None:
        self._send_some()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
            self._cleared.set()

    def start_reading(self, on_frame: Callable[[bytes], None], on_error: Callable[[Exception], None]) -> None:
        """Reading stops at a bad frame, or quietly at the end of the socket: the stream will say why."""
        self._handlers = on_frame, on_error
        self._loop.add_reader(self._socket.fileno(), self._read)

    def read_the_rest(self) -> None:
        """For when the stream has ended: what the other side wrote before that still counts."""
        if self._handlers is not None:
            self._socket.shutdown(socket.SHUT_RD)  # So that the rest is finite.
            while self._handlers is not None and self._read():
                pass

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._stop_reading()
            self._loop.remove_writer(self._socket.fileno())
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may have a copy of the descriptor.
            self._socket.close()

    def _stop_reading(self) -> None:
        if self._handlers is not None:
            self._handlers = None
            self._loop.remove_reader(self._socket.fileno())

    def _read(self) -> bool:
        assert self._handlers is not None
        on_frame, on_error = self._handlers
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._stop_reading()
            return False
        try:
            self._split(data, on_frame)
        except Exception as error:
            self._stop_reading()
            on_error(error)
        return True

    def _split(self, data: bytes, on_frame: Callable[[bytes], None]) -> None:
        partial = self._partial
        if not partial and len(data) >= 4 and _LENGTH.unpack_from(data)[0] == len(data) - 4:
            on_frame(data[4:])
            return
        partial += data
        while len(partial) >= 4:
            (size,) = _LENGTH.unpack_from(partial)
            if size > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame has {size} bytes, and may have {MAX_FRAME_BYTES}")
            if len(partial) < 4 + size:
                return
            frame = bytes(memoryview(partial)[4 : 4 + size])
            del partial[: 4 + size]
            on_frame(frame)
