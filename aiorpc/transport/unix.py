"""Unix sockets between two known processes, and frames on them."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Callable

from aiorpc.errors import Disconnected
from aiorpc.transport.frames import check_frame_size

AVAILABLE = sys.platform == "linux"
NAME_BYTES = 16

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_READ_BYTES = 64 << 10
_BACKLOG = 8
_ENDED = "the Unix socket has ended"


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
    """Frames on a socket, each after its length. It reads in a callback, which saves a turn of the loop.

    `on_error` gets what `on_frame` raised, or `Disconnected` if the socket has ended in either direction.
    """

    def __init__(
        self, stream: socket.socket, on_frame: Callable[[bytes], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._socket = stream
        self._on_frame = on_frame
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._unsent = bytearray()
        self._cleared = asyncio.Event()
        self._is_broken = False
        self._partial = bytearray()
        self._is_reading = False

    # Writing.

    @property
    def is_clear(self) -> bool:
        """Whether the kernel has taken all that was sent."""
        return not self._unsent and not self._is_broken

    def send(self, frame: bytes) -> None:
        """Never waits or raises: what does not fit is kept."""
        if self._is_broken:
            return
        was_clear = not self._unsent
        self._unsent += _LENGTH.pack(len(frame))
        self._unsent += frame
        if was_clear:
            self._send_some()
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._on_writable)

    async def drain(self) -> None:
        if self._unsent:
            self._cleared.clear()
            await self._cleared.wait()
        if self._is_broken:
            raise Disconnected(_ENDED)

    async def write(self, frame: bytes) -> None:
        self.send(frame)
        if self.is_clear and len(frame) > _READ_BYTES:
            await asyncio.sleep(0)  # Or a transfer to a quick reader would hold the loop.
        await self.drain()

    def give_up(self) -> None:
        """A frame has been lost, so no other may follow."""
        self._is_broken = True
        self._unsent.clear()
        self._loop.call_soon(self._on_error, Disconnected(_ENDED))

    def _send_some(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.give_up()

    def _on_writable(self) -> None:
        self._send_some()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
            self._cleared.set()

    # Reading.

    def start_reading(self) -> None:
        self._is_reading = True
        self._loop.add_reader(self._socket.fileno(), self._on_readable)

    def read_the_rest(self) -> None:
        """For when the connection is ending: what the other side wrote before that still counts."""
        if self._is_reading:
            self._socket.shutdown(socket.SHUT_RD)  # So that the rest is finite.
            while self._is_reading and self._read():
                pass
            self._stop_reading()

    def _on_readable(self) -> None:
        if not self._read():
            self._stop_reading()
            self._on_error(Disconnected(_ENDED))

    def _read(self) -> bool:
        """Returns False at the end of the socket."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            return False
        try:
            self._split(data)
        except Exception as error:
            self._stop_reading()
            self._on_error(error)
        return bool(data)

    def _split(self, data: bytes) -> None:
        partial, start = self._partial, _LENGTH.size
        if not partial and len(data) >= start and _LENGTH.unpack_from(data)[0] == len(data) - start:
            self._on_frame(data[start:])
            return
        partial += data
        while len(partial) >= start:
            (size,) = _LENGTH.unpack_from(partial)
            check_frame_size(size)
            if len(partial) < start + size:
                return
            frame = bytes(memoryview(partial)[start : start + size])
            del partial[: start + size]
            self._on_frame(frame)

    def _stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._socket.fileno())

    def close(self) -> None:
        # A forked child shares the socket with its parent, and even the loop's list of descriptors.
        if self._socket.fileno() >= 0 and os.getpid() == self._pid:
            self._stop_reading()
            self._loop.remove_writer(self._socket.fileno())
            self._socket.shutdown(socket.SHUT_RDWR)
        self._is_broken = True
        self._socket.close()
