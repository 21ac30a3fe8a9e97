"""The buffer channel that always works: chunks, in frames of their own.

Those are put together and taken apart by hand, because protobuf would copy the data twice more each way.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator

from aiorpc.codec import Buffer
from aiorpc.codec.structure import varint
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.pools import PrivatePool
from aiorpc.v1 import exchange_pb2 as pb

CHUNK_BYTES = 256 << 10

CHUNK_FRAME_TAG, _CHUNK_TAG = 0x11, 0x1A
_HEADER = struct.Struct("<BQB")


class ChunkChannel:
    def __init__(self, send: Callable[[bytes], None], deliveries: Deliveries) -> None:
        self._send = send
        self._deliveries = deliveries
        self._pool = PrivatePool()

    def allocate(self, size: int) -> Buffer:
        return self._pool.allocate(size)

    def hand_over(self, buffer: Buffer) -> None:
        return None

    def take(self, row: pb.Buffer) -> None:
        return None

    def transfer(self, buffer_id: int, buffer: Buffer) -> Iterator[int]:
        for start in range(0, buffer.size, CHUNK_BYTES):
            data = buffer.view()[start : start + CHUNK_BYTES]
            self._send(
                b"".join((_HEADER.pack(CHUNK_FRAME_TAG, buffer_id, _CHUNK_TAG), varint(len(data)), data))
            )
            yield len(data)

    def on_chunk(self, buffer_id: int, data: memoryview) -> None:
        self._deliveries.append(buffer_id, data, self._pool.allocate)

    def tidy(self, is_tick: bool) -> bool:
        if is_tick:
            self._pool.tick()
        return False

    def close(self) -> None:
        self._pool.close()


def split_chunk_frame(frame: bytes) -> tuple[int, memoryview] | None:
    """The id and data of a frame laid out as `transfer` does it. Any other needs the real parser."""
    if len(frame) <= _HEADER.size or frame[0] != CHUNK_FRAME_TAG:
        return None
    _, buffer_id, tag = _HEADER.unpack_from(frame)
    length = 0
    for index, byte in enumerate(frame[_HEADER.size : _HEADER.size + 4]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = _HEADER.size + index + 1
            whole = tag == _CHUNK_TAG and start + length == len(frame)
            return (buffer_id, memoryview(frame)[start:]) if whole else None
    return None
