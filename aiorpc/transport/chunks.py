"""The buffer channel that always works: chunks, in frames of their own.

Those are put together and taken apart by hand, because protobuf would copy the data twice more each way.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping

from aiorpc.codec import Buffer
from aiorpc.codec.structure import varint
from aiorpc.protocol.frames import CHUNK_TAG, Chunk
from aiorpc.protocol.switchboard import Switchboard
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.interfaces import BufferChannel, Meter, Transfer
from aiorpc.transport.pools import PrivatePool

CHUNK_BYTES = 256 << 10

_DATA_TAG = 0x1A
_HEADER = struct.Struct("<BQB")


class ChunkChannel(BufferChannel):
    def __init__(self, switchboard: Switchboard, deliveries: Deliveries, meters: Mapping[str, Meter]) -> None:
        self._switchboard, self._meters = switchboard, meters
        self._deliveries = deliveries
        self._pool = PrivatePool()

    def allocate(self, size: int) -> Buffer:
        return self._pool.allocate(size)

    def send_piece(self, transfer: Transfer) -> int:
        output = self._switchboard.output
        data = transfer.buffer.view()[transfer.sent : transfer.sent + output.chunk_bytes]
        head = _HEADER.pack(CHUNK_TAG, transfer.id, _DATA_TAG) + varint(len(data))
        self._meters[output.lane].bytes_sent += len(head) + len(data)
        output.send_chunk(head, data, transfer)
        return len(data)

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

    def tidy(self, is_tick: bool) -> None:
        if is_tick:
            self._pool.tick()

    def close(self) -> None:
        self._pool.close()


def split_chunk_frame(frame: bytes, frame_size: int) -> tuple[int, int, memoryview] | None:
    """The id, size and data so far of a frame as `send_piece` lays it out. Any other needs the parser."""
    if len(frame) <= _HEADER.size or frame[0] != CHUNK_TAG:
        return None
    _, buffer_id, tag = _HEADER.unpack_from(frame)
    length = 0
    for index, byte in enumerate(frame[_HEADER.size : _HEADER.size + 4]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = _HEADER.size + index + 1
            whole = tag == _DATA_TAG and start + length == frame_size
            return (buffer_id, length, memoryview(frame)[start:]) if whole else None
    return None
