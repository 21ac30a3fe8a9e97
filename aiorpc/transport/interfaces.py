"""What a lane is made of: a transport for frames, a channel for buffers, or both, and a handshake."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

from aiorpc.codec import Buffer
from aiorpc.errors import ProtocolError
from aiorpc.v1 import exchange_pb2 as pb

MAX_FRAME_BYTES = 4 << 20


@dataclasses.dataclass(slots=True)
class Meter:
    bytes_received: int = 0
    bytes_sent: int = 0


@dataclasses.dataclass(slots=True)
class Chunk:
    """The next piece of a buffer, which a transport writes in place."""

    buffer_id: int
    start: int
    size: int
    unfilled: memoryview
    owner: object  # It keeps that memory alive, even if the buffer is given up meanwhile.


class FrameReceiver(Protocol):
    """A transport calls these on the loop, and never from inside `send`."""

    def on_frame(self, frame: bytes, lane: str) -> None: ...

    def begin_chunk(self, start: bytes, frame_size: int) -> Chunk | None:
        """Takes the start of a frame if that is a chunk. Fill in the rest, and then call `on_chunk`."""

    def on_chunk(self, chunk: Chunk, lane: str) -> None: ...

    def on_writable(self) -> None: ...

    def on_end(self, error: BaseException | None) -> None:
        """No more frames will come. There is an error if the transport knows why."""


class ChunkOwner(Protocol):
    """Keeps a chunk's data alive."""

    @property
    def is_borrowed(self) -> bool:
        """Whether the data may change once its call has ended."""


class FrameTransport(Protocol):
    """Delivers frames whole and in order, in both directions."""

    @property
    def lane(self) -> str: ...

    @property
    def is_writable(self) -> bool:
        """False from a frame that it could not pass on at once until `on_writable`."""

    @property
    def chunk_bytes(self) -> int:
        """The most that a chunk may have. It is 0, until `on_writable`, while chunks have to wait."""

    def send(self, frame: bytes) -> None:
        """Never waits or raises."""

    def send_chunk(self, head: bytes, data: memoryview, owner: ChunkOwner) -> None:
        """Sends the two as one frame. `data` is valid while `owner` lives."""

    def read_the_rest(self) -> None:
        """The connection is ending. What the other side wrote before that still counts."""

    def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


class Switchboard(FrameReceiver, Protocol):
    """What a handshake needs of its link."""

    def add_transport(self, transport: FrameTransport) -> None:
        """It is closed with the link."""

    def move_to(self, transport: FrameTransport, notice: dict[str, Any]) -> None:
        """The frames that follow the one with the envelope `notice` go to `transport`."""


class BufferChannel(Protocol):
    """Moves large buffers beside the frames. A method returns None to leave a buffer to the next channel."""

    def allocate(self, size: int) -> Buffer | None:
        """Memory for data that is about to be sent. Any thread may call it."""

    def hand_over(self, buffer: Buffer) -> dict[str, int] | None:
        """The envelope's row for a buffer that the other side can read where it lies."""

    def take(self, row: pb.Buffer) -> Buffer | None:
        """The other end of `hand_over`."""

    def transfer(self, buffer_id: int, buffer: Buffer) -> Iterator[int] | None:
        """Each step moves one piece, and yields its size. The other end fills its `Deliveries`."""

    def tidy(self, is_tick: bool) -> bool:
        """Gives some idle memory back. Returns whether there is more to give before the next tick."""

    def close(self) -> None: ...


class Handshake(Protocol):
    """Agrees on a lane with the other side, in envelopes."""

    @property
    def is_under_way(self) -> bool: ...

    def hello(self) -> dict[str, Any]:
        """Its fields of this side's hello."""

    def on_hello(self, hello: pb.Hello) -> None: ...

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        """It ignores those that are not its own."""

    def close(self) -> None: ...


def check_frame_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame has {size} bytes, and may have {MAX_FRAME_BYTES}")
