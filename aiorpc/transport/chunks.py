"""The buffer channel that always works: chunks, in frames of their own.

Those are put together and taken apart by hand, because protobuf would copy the data twice more each way.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Protocol

from aiorpc.codec import Buffer
from aiorpc.codec.structure import varint
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.interfaces import Chunk
from aiorpc.transport.pools import PrivatePool
from aiorpc.v1 import exchange_pb2 as pb

CHUNK_BYTES = 256 << 10

CHUNK_FRAME_TAG, _CHUNK_TAG = 0x11, 0x1A
_HEADER = struct.Struct("<BQB")


class ChunkCarrier(Protocol):
    @property
    def chunk_bytes(self) -> int: ...

    def send_chunk(self, head: bytes, data: memoryview) -> None: ...


class ChunkChannel:
    def __init__(self, carrier: ChunkCarrier, deliveries: Deliveries) -> None:
        self._carrier = carrier
        self._deliveries = deliveries
        self._pool = PrivatePool()

    def allocate(self, size: int) -> Buffer:
        return self._pool.allocate(size)

    def hand_over(self, buffer: Buffer) -> None:
        return None

    def take(self, row: pb.Buffer) -> None:
        return None

    def transfer(self, buffer_id: int, buffer: Buffer) -> Iterator[int]:
        rest = buffer.view()
        while rest:
            data = rest[: self._carrier.chunk_bytes]
            rest = rest[len(data) :]
            self._carrier.send_chunk(
                _HEADER.pack(CHUNK_FRAME_TAG, buffer_id, _CHUNK_TAG) + varint(len(data)), data
            )
            yield len(data)

    def begin(self, buffer_id: int, size: int, first: memoryview) -> Chunk | None:
        """Takes the first bytes of a chunk. None if nobody waits for it."""
        chunk = self._deliveries.make_room(buffer_id, size, self._pool.allocate)
        if chunk is not None:
            chunk.unfilled[: len(first)] = first
            chunk.unfilled = chunk.unfilled[len(first) :]
        return chunk

    def on_chunk(self, buffer_id: int, data: memoryview) -> None:
        if (chunk := self.begin(buffer_id, len(data), data)) is not None:
            self._deliveries.count(chunk)

    def tidy(self, is_tick: bool) -> bool:
        if is_tick:
            self._pool.tick()
        return False

    def close(self) -> None:
        self._pool.close()


def split_chunk_frame(frame: bytes, frame_size: int) -> tuple[int, int, memoryview] | None:
    """The id, size and data so far of a frame as `transfer` lays it out. Any other needs the parser."""
    if len(frame) <= _HEADER.size or frame[0] != CHUNK_FRAME_TAG:
        return None
    _, buffer_id, tag = _HEADER.unpack_from(frame)
    length = 0
    for index, byte in enumerate(frame[_HEADER.size : _HEADER.size + 4]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = _HEADER.size + index + 1
            whole = tag == _CHUNK_TAG and start + length == frame_size
            return (buffer_id, length, memoryview(frame)[start:]) if whole else None
    return None
