"""What moves frames, what receives them, and how to tell their kinds apart without parsing them."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

from aiorpc.errors import ProtocolError
from aiorpc.v1 import exchange_pb2 as pb

MAX_FRAME_BYTES = 4 << 20

# The first byte of a frame.
CHUNK_TAG = pb.Frame.BUFFER_FIELD_NUMBER << 3 | 1
UNNUMBERED_TAG = pb.Frame.RECEIVED_FIELD_NUMBER << 3


@dataclasses.dataclass(slots=True)
class Chunk:
    """The next piece of a buffer, which a transport fills in place."""

    buffer_id: int
    start: int
    size: int
    unfilled: memoryview
    owner: object  # Keeps that memory alive, even if the buffer is given up meanwhile.


class FrameReceiver(Protocol):
    """Takes what a transport reads. It is called on the loop, never from inside `send`, nor after `close`."""

    def on_frame(self, frame: bytes, lane: str) -> None: ...

    def begin_chunk(self, start: bytes, frame_size: int) -> Chunk | None:
        """Takes the start of a frame if that is a chunk. Fill in the rest, and then call `on_chunk`."""

    def on_chunk(self, chunk: Chunk, lane: str) -> None: ...

    def on_writable(self) -> None: ...

    def on_end(self, error: BaseException | None) -> None:
        """No more frames will come. There is an error if the transport knows why."""


class FrameTransport:
    """Delivers frames whole and in order, in both directions. This base class stands for no transport."""

    lane = "grpc"
    chunk_bytes = 0  # The most that a chunk may have.
    is_writable = False  # False from a frame that it could not pass on at once until `on_writable`.
    has_progressed = False  # Part of a chunk has come, which can take long. Whoever looks clears it.

    def send(self, frame: bytes) -> None:
        """Never waits or raises."""

    def send_chunk(self, head: bytes, data: memoryview, owner: Any) -> None:
        """Sends the two as one frame. `owner` keeps `data` alive; if it `is_borrowed`, `data` may change."""

    def start_reading(self) -> None: ...

    def read_the_rest(self) -> None:
        """Delivers what has arrived so far, and no more, because the transport is about to be closed."""

    def close(self) -> None: ...


NO_TRANSPORT = FrameTransport()


def check_frame_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame has {size} bytes, and may have {MAX_FRAME_BYTES}")
