"""Frames on a Unix or TCP socket, each after its length."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from collections import deque

from aiorpc.errors import ProtocolError
from aiorpc.protocol.frames import Chunk, FrameReceiver, FrameTransport, check_frame_size
from aiorpc.protocol.switchboard import Switchboard
from aiorpc.transport.interfaces import Transfer
from aiorpc.transport.tls_socket import TlsSocket

_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 << 10
_LAST_READS = 1024
_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


def attach(stream: socket.socket, lane: str, switchboard: Switchboard) -> None:
    """Gives a connected socket to the switchboard, which moves the frames to it and closes it."""
    switchboard.on_socket(SocketTransport(stream, lane, switchboard.receiver_for(lane)))


class SocketTransport(FrameTransport):
    """Writes a chunk's data straight from its buffer, and reads it straight into its buffer.

    It reads in a callback, which saves a turn of the loop.
    """

    chunk_bytes = 1 << 20

    def __init__(self, stream: socket.socket, lane: str, receiver: FrameReceiver) -> None:
        self.lane = lane
        self.is_writable = True
        self.socket = stream
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._tls = stream if isinstance(stream, TlsSocket) else None
        self._unsent: deque[tuple[bytes | memoryview, Transfer | None]] = deque()
        self._partial = bytearray()
        self._chunk: Chunk | None = None  # The one that is being read.
        self._is_reading = self._is_broken = False

    # Writing.

    def send(self, frame: bytes) -> None:
        data = _LENGTH.pack(len(frame)) + frame
        try:
            sent = self.socket.send(data, _FLAGS) if self.is_writable else 0
        except OSError:  # `_write` meets it again, and knows what to do.
            sent = 0
        if sent < len(data):
            self._write(memoryview(data)[sent:], None)

    def send_chunk(self, head: bytes, data: memoryview, owner: Transfer) -> None:
        self._write(_LENGTH.pack(len(head) + len(data)) + head, None)
        self._write(data, owner)

    def _write(self, data: bytes | memoryview, owner: Transfer | None) -> None:
        if self.is_writable:
            if not (data := self._push(data)):
                return
            self.is_writable = False
            self._loop.add_writer(self.socket.fileno(), self._on_writable)
        if not self._is_broken:
            self._unsent.append((bytes(data) if owner is not None and owner.is_borrowed else data, owner))

    def _push(self, data: bytes | memoryview) -> bytes | memoryview:
        """Writes what the socket takes, and returns the rest."""
        try:
            while (sent := self.socket.send(data, _FLAGS)) < len(data):
                data = memoryview(data)[sent:]
        except BlockingIOError:
            return data
        except OSError:
            self.break_off()
        return b""

    def _on_writable(self) -> None:
        while self._unsent and not self._is_broken:
            data, owner = self._unsent.popleft()
            if data := self._push(data):
                self._unsent.appendleft((data, owner))
                return
        if not self._is_broken:
            self._loop.remove_writer(self.socket.fileno())
            self.is_writable = True
            self._receiver.on_writable()

    def break_off(self) -> None:
        if not self._is_broken:
            self._is_broken, self.is_writable = True, False
            self._loop.remove_writer(self.socket.fileno())
            self._loop.call_soon(self._report_break)

    def _report_break(self) -> None:
        if self.socket.fileno() >= 0:
            self._receiver.on_end(None)

    # Reading.

    def start_reading(self) -> None:
        self._is_reading = True
        self._loop.add_reader(self.socket.fileno(), self._read)
        if self._tls is not None and self._tls.has_unread():
            self._loop.call_soon(self._read)

    def read_the_rest(self) -> None:
        if self._is_reading:
            self._shut_down(socket.SHUT_RD)
            for _ in range(_LAST_READS):
                if not self._is_reading:
                    return
                self._read(is_ending=True)

    def _read(self, is_ending: bool = False) -> None:
        while self._is_reading:
            try:
                data = self._fill(self._chunk) if self._chunk else self.socket.recv(_READ_BYTES) or None
            except BlockingIOError:
                return
            except OSError:
                data = None
            start = _LENGTH.size
            if data is None:
                self._stop_reading()
                if not is_ending:
                    self._receiver.on_end(None)
            elif self._chunk is not None:
                chunk, self._chunk = self._chunk, None
                self._receiver.on_chunk(chunk, self.lane)
            elif (
                not self._partial and len(data) >= start and _LENGTH.unpack_from(data)[0] == len(data) - start
            ):
                self._receiver.on_frame(data[start:], self.lane)
            else:
                self._partial += data
                self._split()
            if self._tls is None or not self._tls.has_unread():
                return

    def _fill(self, chunk: Chunk) -> bytes | None:
        """Reads the rest of a chunk. Returns None if the socket has ended."""
        while chunk.unfilled:
            if not (size := self.socket.recv_into(chunk.unfilled)):
                return None
            chunk.unfilled, self.has_progressed = chunk.unfilled[size:], True
        return b""

    def _split(self) -> None:
        partial, start = self._partial, _LENGTH.size
        while self._is_reading and len(partial) >= start:
            (size,) = _LENGTH.unpack_from(partial)
            try:
                check_frame_size(size)
                if len(partial) < start + size:
                    if size > _READ_BYTES and len(partial) <= 2 * _READ_BYTES:  # It has only just begun.
                        self._chunk = self._receiver.begin_chunk(bytes(memoryview(partial)[start:]), size)
                    if self._chunk is not None:
                        partial.clear()
                    return
            except ProtocolError as error:
                self._stop_reading()
                self._receiver.on_end(error)
                return
            frame = bytes(memoryview(partial)[start : start + size])
            del partial[: start + size]
            self._receiver.on_frame(frame, self.lane)

    def _stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading, self._chunk = False, None
            self._loop.remove_reader(self.socket.fileno())

    # The end.

    def _shut_down(self, direction: int) -> None:
        with contextlib.suppress(OSError):  # The other side has reset it.
            self.socket.shutdown(direction)

    def close(self) -> None:
        # A forked child shares the socket with its parent, and even the loop's list of descriptors.
        if self.socket.fileno() >= 0 and os.getpid() == self._pid:
            self._stop_reading()
            self._loop.remove_writer(self.socket.fileno())
            self._shut_down(socket.SHUT_RDWR)
        self._is_broken, self.is_writable = True, False
        self._unsent.clear()
        self.socket.close()
