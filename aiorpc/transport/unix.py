"""Unix sockets between two known processes, and frames on them."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import sys

from aiorpc.errors import ProtocolError
from aiorpc.transport.interfaces import FrameReceiver, check_frame_size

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


class UnixTransport:
    """Frames on a socket, each after its length. It reads in a callback, which saves a turn of the loop."""

    lane = "unix"

    def __init__(self, stream: socket.socket, receiver: FrameReceiver) -> None:
        self.is_writable = True
        self._socket = stream
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._unsent = bytearray()
        self._partial = bytearray()
        self._is_reading = self._is_broken = False

    def send(self, frame: bytes) -> None:
        data = _LENGTH.pack(len(frame)) + frame
        if self.is_writable:
            try:
                sent = self._socket.send(data, socket.MSG_NOSIGNAL)
            except OSError as error:
                sent = 0
                self._on_error(error)
            if sent == len(data) or self._is_broken:
                return
            self.is_writable, data = False, data[sent:]
            self._loop.add_writer(self._socket.fileno(), self._on_writable)
        if not self._is_broken:
            self._unsent += data

    def _on_writable(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except OSError as error:
            self._on_error(error)
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
            if not self._is_broken:
                self.is_writable = True
                self._receiver.on_writable()

    def _on_error(self, error: OSError) -> None:
        if not isinstance(error, BlockingIOError):
            self._is_broken, self.is_writable = True, False
            self._unsent.clear()
            self._loop.call_soon(self._receiver.on_end, None)

    def start_reading(self) -> None:
        self._is_reading = True
        self._loop.add_reader(self._socket.fileno(), self._read)

    def read_the_rest(self) -> None:
        if self._is_reading:
            self._socket.shutdown(socket.SHUT_RD)  # So that the rest is finite.
            while self._is_reading:
                self._read(is_ending=True)

    def _read(self, is_ending: bool = False) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        start = _LENGTH.size
        if not data:
            self._stop_reading()
            if not is_ending:
                self._receiver.on_end(None)
        elif not self._partial and len(data) >= start and _LENGTH.unpack_from(data)[0] == len(data) - start:
            self._receiver.on_frame(data[start:], "unix")
        else:
            self._partial += data
            self._split()

    def _split(self) -> None:
        partial, start = self._partial, _LENGTH.size
        while len(partial) >= start:
            (size,) = _LENGTH.unpack_from(partial)
            try:
                check_frame_size(size)
            except ProtocolError as error:
                self._stop_reading()
                self._receiver.on_end(error)
                return
            if len(partial) < start + size:
                return
            frame = bytes(memoryview(partial)[start : start + size])
            del partial[: start + size]
            self._receiver.on_frame(frame, "unix")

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
        self._is_broken, self.is_writable = True, False
        self._socket.close()

    async def wait_closed(self) -> None: ...
