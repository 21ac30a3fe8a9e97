"""The structure of a payload: all of it but the data of its tensors.

A program sends the same few structures again and again, so their parsed form is remembered. The data comes
first, as protobuf allows, which makes the rest one run of bytes to look up.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from aiorpc.codec.specs import LONGEST_SHORT_ROW, Spec, fits_numpy, parse_row, parse_short_row
from aiorpc.codec.tree import Tree
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded
from aiorpc.lazy import has_torch, want_torch
from aiorpc.limits import Limits
from aiorpc.v1 import payload_pb2 as pb

_PACKED_TAG = pb.Payload.PACKED_FIELD_NUMBER << 3 | 2
REMEMBERED = 512
_SHORT_BYTES, _LONG_BYTES = 1 << 10, 64 << 10
_QUICK_PAYLOAD_BYTES = 96 << 10
_QUICK_COPY_BYTES = 1 << 20


@dataclasses.dataclass(slots=True)
class Structure:
    tree: Tree
    rows: list[Spec]
    packed: bytes  # If it did not come first.
    packed_buffer: int
    pickle_row: int
    has_tensors: bool  # As opposed to rows that arrive as NumPy arrays.
    quick_bytes: (
        float  # Up to which size of its message it is quick to read. Large data may have to be copied.
    )


Parsed = tuple[Structure, memoryview]  # The second is the packed data.


def serialize(packed_bytes: int, **fields: Any) -> tuple[bytes, bytes]:
    """Serializes a `Payload` as the bytes before its packed data, and the bytes after it."""
    return bytes([_PACKED_TAG]) + varint(packed_bytes) if packed_bytes else b"", pb.Payload(
        **fields
    ).SerializeToString()


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def parse(payload: bytes, limits: Limits) -> Parsed:
    start = end = 0
    if payload and payload[0] == _PACKED_TAG:
        start, size = 2, payload[1] & 0x7F
        while payload[start - 1] > 0x7F and start < 10:
            size |= (payload[start] & 0x7F) << 7 * (start - 1)
            start += 1
        end = start + size
        if end > len(payload):
            raise ValueError("the packed data ends too early")
    size = len(payload) - end
    read = _parse_short if size <= _SHORT_BYTES else _parse_long if size <= _LONG_BYTES else _parse
    structure = read(payload[end:], limits.max_tensors, limits.max_depth)
    return structure, memoryview(structure.packed) if structure.packed else memoryview(payload)[start:end]


def _parse(data: bytes, max_tensors: int, max_depth: int) -> Structure:
    parsed = pb.Payload.FromString(data)
    nodes, rows, pickle_row = parsed.nodes, parsed.tensors, parsed.pickle_row
    tree = Tree(parsed, max_depth)
    if (count := len(rows) + tree.arrays_in_columns) > max_tensors:
        raise LimitExceeded(f"the value has {count} tensors (max_tensors={max_tensors})")
    if not has_torch() and (pb.NODE_DTYPE in nodes or not all(map(fits_numpy, rows))):
        want_torch()
    has_tensors = (pb.NODE_TENSOR in nodes or (pickle_row > 0 and len(rows) > 1)) and has_torch()
    specs, is_copied = [], parsed.packed_buffer > 0 or pb.NODE_LONG_BYTES in nodes
    for number, row in enumerate(rows[:], 1):
        read = parse_short_row if len(row) <= LONGEST_SHORT_ROW else parse_row
        specs.append(spec := read(row, has_tensors and number != pickle_row))
        is_copied |= spec.form is not None
    quick_bytes = (
        _QUICK_PAYLOAD_BYTES if pb.NODE_COLUMN in nodes else _QUICK_COPY_BYTES if is_copied else math.inf
    )
    return Structure(tree, specs, parsed.packed, parsed.packed_buffer, pickle_row, has_tensors, quick_bytes)


_parse_short = functools.lru_cache(maxsize=REMEMBERED)(_parse)
_parse_long = functools.lru_cache(maxsize=8)(_parse)  # Such as a state dict's.


def parse_if_quick(payload: bytes, size: int, options: Options) -> Parsed | None:
    """Parses a payload, unless decoding would run code, wait for a device, or have much to parse or copy.

    `size` includes the buffers. Large dense tensors do not count, since they are used where they lie.
    """
    if len(payload) > _QUICK_PAYLOAD_BYTES:
        return None
    try:
        structure, _ = parsed = parse(payload, options.limits)
    except Exception:
        return None  # The decoder says what is wrong.
    if structure.pickle_row or (structure.has_tensors and options.device_map):
        return None
    return None if size > structure.quick_bytes else parsed
