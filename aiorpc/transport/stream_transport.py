"""Frames on a gRPC stream, or on a stand-in for one between two ends in this process."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from aiorpc.concurrency.future import Future, resolve
from aiorpc.errors import Disconnected
from aiorpc.protocol.frames import FrameReceiver, FrameTransport
from aiorpc.transport.chunks import CHUNK_BYTES

_LAST_WRITE_SECONDS = 1.0

StartTask = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class FrameStream(Protocol):
    """A stream of whole frames. Its methods raise an `RpcError` if it breaks."""

    async def read(self) -> bytes | None:
        """The next frame, or None after the last."""

    async def write(self, frame: bytes) -> None: ...


class MemoryStream:
    def __init__(self, incoming: asyncio.Queue[bytes], outgoing: asyncio.Queue[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    @staticmethod
    def pair() -> tuple[MemoryStream, MemoryStream]:
        one: asyncio.Queue[bytes] = asyncio.Queue(maxsize=4)
        other: asyncio.Queue[bytes] = asyncio.Queue(maxsize=4)
        return MemoryStream(one, other), MemoryStream(other, one)

    async def read(self) -> bytes | None:
        return await self._incoming.get()

    async def write(self, frame: bytes) -> None:
        await self._outgoing.put(frame)


class StreamTransport(FrameTransport):
    """Reads and writes a stream in one task each, since gRPC takes one read and one write at a time."""

    chunk_bytes = CHUNK_BYTES

    def __init__(self, stream: FrameStream, receiver: FrameReceiver, start_task: StartTask) -> None:
        self.is_writable = True
        self.released: Future[None] = Future()  # After `close`, when neither task uses the stream.
        self._start_task = start_task
        self._stream = stream
        self._receiver = receiver
        self._unsent: deque[bytes] = deque()
        self._has_frames = asyncio.Event()
        self.has_ended = self._is_closed = False
        self._tasks = [asyncio.create_task(self._write())]

    def start_reading(self) -> None:
        self._tasks.append(asyncio.create_task(self._read()))

    def send(self, frame: bytes) -> None:
        self.is_writable = False
        self._unsent.append(frame)
        self._has_frames.set()

    def send_chunk(self, head: bytes, data: memoryview, owner: object) -> None:
        self.send(b"".join((head, data)))

    def close(self) -> None:
        self.is_writable = False
        self._unsent.clear()
        self._is_closed = True
        self._has_frames.set()
        # After the stream's own end, a write ends by itself. Cancelled, it might outlive the loop.
        if not self.has_ended:
            for task in self._tasks:
                task.cancel()
        self.has_ended = True
        self._start_task(self._wait_for_tasks()).add_done_callback(lambda _: resolve(self.released))

    async def _wait_for_tasks(self) -> None:
        try:
            await asyncio.wait(self._tasks, timeout=_LAST_WRITE_SECONDS)
        finally:
            for task in self._tasks:
                task.cancel()

    async def _read(self) -> None:
        error = None
        try:
            while (frame := await self._stream.read()) is not None and not self._is_closed:
                self._receiver.on_frame(frame, "grpc")
                del frame
        except Exception as raised:
            error = raised
        finally:  # A cancellation is also how gRPC tells a server that its client has gone.
            self.has_ended = True
            self._end(error)
            del error  # Its traceback holds this frame.

    async def _write(self) -> None:
        try:
            while not self._is_closed and await self._has_frames.wait():
                while self._unsent:
                    await self._stream.write(self._unsent.popleft())
                    if not self._unsent and not self._is_closed:
                        self.is_writable = True
                        self._receiver.on_writable()
                self._has_frames.clear()
        except Disconnected:
            pass  # The reader says so too, after the last replies and with the reason.
        except Exception as error:
            self._end(error)
        except asyncio.CancelledError:
            self._end(None)
            raise

    def _end(self, error: BaseException | None) -> None:
        if not self._is_closed:
            self._receiver.on_end(error)
