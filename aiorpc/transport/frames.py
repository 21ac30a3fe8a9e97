"""The size of frames, and chunk frames by hand: protobuf would copy the data twice more each way."""

from __future__ import annotations

import struct

from aiorpc.errors import ProtocolError

CHUNK_BYTES = 256 << 10
MAX_FRAME_BYTES = 4 << 20

_BUFFER_TAG, _CHUNK_TAG = 0x11, 0x1A
_HEADER = struct.Struct("<BQB")


def check_frame_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame has {size} bytes, and may have {MAX_FRAME_BYTES}")


def chunk_frame(buffer_id: int, data: memoryview) -> bytes:
    length, varint = len(data), bytearray()
    while length > 0x7F:
        varint.append(length & 0x7F | 0x80)
        length >>= 7
    varint.append(length)
    return b"".join((_HEADER.pack(_BUFFER_TAG, buffer_id, _CHUNK_TAG), varint, data))


def split_chunk_frame(frame: bytes) -> tuple[int, memoryview] | None:
    """The id and data of a frame laid out as `chunk_frame` does it. Any other needs the real parser."""
    if len(frame) <= _HEADER.size or frame[0] != _BUFFER_TAG:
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
