"""What a lane is made of: a handshake, and a channel for buffers, a `FrameTransport` or both."""

from __future__ import annotations

import dataclasses
from typing import Any

from aiorpc.codec import Buffer
from aiorpc.v1 import exchange_pb2 as pb


@dataclasses.dataclass(slots=True)
class Meter:
    bytes_received: int = 0
    bytes_sent: int = 0


@dataclasses.dataclass(slots=True)
class Transfer:
    """A buffer that follows its envelope, piece by piece."""

    id: int
    buffer: Buffer
    number: int  # Of its request.
    is_answer: bool
    sent: int = 0
    block: Buffer | None = None  # The shared memory to which it is being copied.

    @property
    def is_borrowed(self) -> bool:
        """Whether the data may change once its call has ended."""
        return self.buffer.borrowed and not isinstance(self.buffer.owner, bytes)


class BufferChannel:
    """Moves large buffers beside the frames. A method returns None to leave a buffer to the next channel."""

    def allocate(self, size: int) -> Buffer | None:
        """Memory for data that is about to be sent. Any thread may call it."""

    def hand_over(self, buffer: Buffer) -> dict[str, int] | None:
        """The envelope's row for a buffer that the other side can read where it lies."""

    def take(self, row: pb.Buffer) -> Buffer | None:
        """The buffer that the other side has handed over."""

    def send_piece(self, transfer: Transfer) -> int | None:
        """Sends the next piece, and returns its size. The other side puts it in its `Deliveries`."""

    def tidy(self, is_tick: bool) -> bool | None:
        """Gives some idle memory back. Returns whether there is more to give before the next tick."""

    def close(self) -> None: ...


class Handshake:
    """Agrees on a lane with the other side, in the hellos and in envelopes."""

    @property
    def is_under_way(self) -> bool:
        """While it is, a client's calls wait."""
        return False

    def hello(self) -> dict[str, Any]:
        """Its fields of this side's hello."""
        return {}

    def on_hello(self, hello: pb.Hello) -> None: ...

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        """Gets the envelopes of every handshake, and ignores those of the others."""

    def close(self) -> None: ...
