"""Writes the values that programs send again and again: small trees of plain things and dense tensors.

Such a value is reduced to a key, and the bytes around its data are remembered under that key. Any other
value, and anything that deserves an error or a warning, is left to the encoder, which writes the same format.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from aiorpc.codec import definitions, memory, pickling
from aiorpc.codec.memory import MEMORY
from aiorpc.codec.specs import dense_row
from aiorpc.codec.structure import REMEMBERED, serialize
from aiorpc.codec.types import Encoded, Options, Reference
from aiorpc.lazy import imported, torch, torch_private
from aiorpc.v1 import payload_pb2 as pb

_MAX_PARTS = 64
_LONGEST_STRING = 64
_CONSTANTS: dict[Any, int] = {None: pb.NODE_NONE, False: pb.NODE_FALSE, True: pb.NODE_TRUE}
_SEQUENCES: dict[type, int] = {tuple: pb.NODE_TUPLE, list: pb.NODE_LIST}


def fill(value: Any, options: Options, keeps_code: bool = False) -> Encoded | None:
    """None if the value is not of that kind."""
    tensor_type = torch.Tensor if imported("torch") else None
    key: list[Any] = []  # For each part, its node and what the node needs.
    pieces: list[Any] = [b""]
    extents: list[tuple[int, int]] = []
    large: list[tuple[int, int]] = []  # Where those start that get a buffer, and their sizes.
    floats: list[float] = []
    storages = []  # They have to last until they are copied, whatever other threads do to the value.
    encoded, pending, room, pickled = Encoded(), [value], _MAX_PARTS, b""
    tensors: list[Any] = []
    encoded.rows = tensors
    while pending:
        part = pending.pop()
        kind = type(part)
        if kind is tensor_type:
            try:
                start, size = part.data_ptr(), part.nbytes
                storage = part.untyped_storage()
                if not part.is_cpu or not part.is_contiguous() or part.is_conj() or part.is_neg():
                    return None
                if (
                    size
                    and not 0 < storage.data_ptr() <= start <= storage.data_ptr() + storage.nbytes() - size
                ):
                    return None
                key += pb.NODE_TENSOR, (part.dtype, part.shape, part.requires_grad)
            except RuntimeError:  # It is not dense.
                return None
            if part.requires_grad:
                if not size or torch_private.tensor_hooks(part):
                    return None
                encoded.differentiable.append(part)
            storages.append(storage)
            tensors.append(part)
            if size < options.large:
                pieces.append(MEMORY[start : start + size])
            else:
                large.append((start, size))
            extents.append((start, start + size) if size else (id(part), id(part) + 1))
        elif kind in _SEQUENCES or kind is dict:
            if (room := room - len(part)) < 0:
                return None
            parts = [*itertools.chain(*part.items())] if kind is dict else [*part]
            key += (pb.NODE_DICT, len(parts) // 2) if kind is dict else (_SEQUENCES[kind], len(parts))
            pending += parts[::-1]
        elif kind is str and len(part) <= _LONGEST_STRING:
            key += pb.NODE_STR, part
        elif kind is int and -(1 << 63) <= part < 1 << 63:
            key += pb.NODE_INT, part
        elif part is None or kind is bool:
            key += _CONSTANTS[part], None
        elif kind is float:
            key += pb.NODE_FLOAT, None
            floats.append(part)
        elif issubclass(kind, Reference) and id(part) not in map(id, encoded.refs):
            key += pb.NODE_REF, len(encoded.refs)
            encoded.refs.append(part)
        elif options.allow_code and not pickled and (pickled := pickling.by_name(part, options.shares_main)):
            key += pb.NODE_OBJECT, 0
        elif keeps_code and not pickled and definitions.goes_by_value(part):
            key += pb.NODE_OBJECT, 0
            pickled, encoded.definitions = pickling.FIRST_KEPT, [part]
        else:
            return None
    if extents and (options.device_map or torch_private.forward_mode_level() >= 0):
        return None
    extents.sort()
    for (_, end), (start, _) in itertools.pairwise(extents):
        if start < end:
            return None
    limits = options.limits
    template = _template(tuple(key), pickled, options.large, limits.max_depth, limits.max_tensors)
    if template is None:
        return None
    pieces[0], tail = template
    pieces.append(tail + pb.Payload(floats=floats).SerializeToString() if floats else tail)
    encoded.payload = b"".join(pieces)
    encoded.size = len(encoded.payload)
    for _, size in large:
        encoded.size += size
    if encoded.size > limits.max_message_bytes:
        return None
    if large:
        encoded.buffers = [options.allocate(size) for _, size in large]
        for buffer, (start, size) in zip(encoded.buffers, large, strict=True):
            memory.copy(buffer.address, start, size)
    return encoded


@functools.lru_cache(maxsize=REMEMBERED)
def _template(
    key: tuple[Any, ...], pickled: bytes, large: int, max_depth: int, max_tensors: int
) -> tuple[bytes, bytes] | None:
    """What comes before the tensors' data, and what comes after it."""
    nodes, ints, blobs, size = bytes(key[::2]), [], [], len(pickled)
    rows: list[bytes] = []
    buffers = 0
    for node, detail in zip(nodes, key[1::2], strict=True):
        if node == pb.NODE_TENSOR:
            dtype, shape, requires_grad = detail
            if dtype in torch_private.QUANTIZED_DTYPES:
                return None
            ints.append(len(rows))
            if (own := shape.numel() * dtype.itemsize) < large:
                size += own
            else:
                buffers += 1
            rows.append(dense_row(dtype, shape, (), requires_grad, 0, "", 0 if own < large else buffers, 0))
        elif node == pb.NODE_STR:
            blobs.append(detail.encode("utf-8", "surrogatepass"))
        elif detail is not None:
            ints.append(detail)
    if pickled:
        rows.append(dense_row("uint8", (len(pickled),), (), False, 0, "", 0, 0))
    containers = sum(map(nodes.count, (pb.NODE_DICT, *_SEQUENCES.values())))
    if size >= large or len(rows) > max_tensors or containers > max_depth:
        return None
    head, rest = serialize(
        size, nodes=nodes, ints=ints, blobs=blobs, tensors=rows, pickle_row=len(rows) if pickled else 0
    )
    return head, pickled + rest
