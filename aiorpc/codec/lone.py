"""A shortcut for the commonest payload: one small, plain tensor, bare or as the only argument.

Its bytes are a header, which depends only on the dtype and shape, and then the data. Remembering headers
skips protobuf and both walks; the bytes on the wire are the same.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.codec.memory import MEMORY
from aiorpc.codec.specs import dense_row, row_major_strides
from aiorpc.codec.table_writer import fits_its_storage, is_plain
from aiorpc.codec.types import Options
from aiorpc.v1 import payload_pb2 as pb

_MAX_REMEMBERED = 1024
_CPU = torch.device("cpu")

# By the length of the payload: its header, whether it is a tuple, and the tensor's shape, strides and dtype.
_layouts: dict[int, tuple[bytes, bool, tuple[int, ...], tuple[int, ...], torch.dtype]] = {}


def encode(value: Any, options: Options) -> bytes | None:
    """Returns None if the value is anything else."""
    tensor = _lone_tensor(value)
    if tensor is None or tensor.requires_grad or options.device_map or not is_plain(tensor):
        return None
    if _torch.is_in_forward_mode():
        return None
    start, size = tensor.data_ptr(), tensor.nbytes
    if not start or not 0 < size < options.large or not fits_its_storage(tensor, size):
        return None
    return _header(tensor is not value, tensor.dtype, tensor.shape) + MEMORY[start : start + size]


def decode(payload: bytes) -> Any:
    """Returns None unless `learn` has seen a payload with this very header."""
    layout = _layouts.get(len(payload))
    if layout is None or not payload.startswith(layout[0]):
        return None
    header, is_tuple, shape, strides, dtype = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    start = tensor.data_ptr()
    MEMORY[start : start + len(payload) - len(header)] = memoryview(payload)[len(header) :]
    return (tensor,) if is_tuple else tensor


def learn(payload: bytes, value: Any) -> None:
    """Takes what the full decoder made of `payload`."""
    tensor = _lone_tensor(value)
    if tensor is None or not is_plain(tensor) or not 0 < tensor.nbytes < len(payload):
        return
    header = _header(tensor is not value, tensor.dtype, tensor.shape)
    if len(header) + tensor.nbytes == len(payload) and payload.startswith(header):
        if len(_layouts) >= _MAX_REMEMBERED:
            _layouts.clear()
        shape = tuple(tensor.shape)
        _layouts[len(payload)] = header, tensor is not value, shape, row_major_strides(shape), tensor.dtype


def _lone_tensor(value: Any) -> torch.Tensor | None:
    if type(value) is tuple and len(value) == 1:
        value = value[0]
    return value if type(value) is torch.Tensor else None


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _header(is_tuple: bool, dtype: torch.dtype, shape: torch.Size) -> bytes:
    size = shape.numel() * dtype.itemsize
    payload = pb.Payload(
        nodes=bytes([pb.NODE_TUPLE] * is_tuple + [pb.NODE_TENSOR]),
        ints=[1] * is_tuple + [0],
        tensors=[dense_row(dtype, shape, (), False, 0, "", 0, 0)],
        packed=bytes(size),
    )
    return payload.SerializeToString()[:-size]
