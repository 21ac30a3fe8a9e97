"""Rows of the tensor table. Programs send the same few shapes over and over, so both ways are cached."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from aiorpc.v1 import payload_pb2 as pb

DTYPE_NAMES: dict[torch.dtype, str] = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
QUANTIZED_DTYPES = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}

SPARSE_FORMS = {
    torch.sparse_csr: pb.FORM_SPARSE_CSR,
    torch.sparse_csc: pb.FORM_SPARSE_CSC,
    torch.sparse_bsr: pb.FORM_SPARSE_BSR,
    torch.sparse_bsc: pb.FORM_SPARSE_BSC,
}

_MAX_DIMENSIONS = 64
_LONGEST_CACHED_ROW = 256


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: int
    """Bytes from the first element to the end of the last."""
    excess: int
    """How many more bytes a dense tensor would take if its elements did not share memory."""
    buffer: int
    offset: int
    requires_grad: bool
    role: int
    device: torch.device | None
    form: pb.TensorSpec | None
    """The whole row, if it is not dense."""


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=4096)
def dense_row(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    role: int,
    device: str,
    buffer: int,
    offset: int,
) -> bytes:
    return pb.TensorSpec(
        dtype=DTYPE_NAMES[dtype],
        shape=shape,
        strides=strides,
        requires_grad=requires_grad,
        role=role,  # type: ignore[arg-type]
        device=device,
        buffer=buffer,
        offset=offset,
    ).SerializeToString()


def parse_row(row: bytes) -> Spec:
    return _parse_cached(row) if len(row) <= _LONGEST_CACHED_ROW else _parse(row)


def _parse(row: bytes) -> Spec:
    spec = pb.TensorSpec.FromString(row)
    dtype = DTYPES.get(spec.dtype)
    if dtype is None:
        raise ValueError(f"unknown dtype {spec.dtype[:40]!r}")
    if (dtype in QUANTIZED_DTYPES) != (spec.form == pb.FORM_QUANTIZED):
        raise ValueError(f"dtype {spec.dtype} does not fit the tensor's form")
    shape = tuple(spec.shape)
    if len(shape) > _MAX_DIMENSIONS:
        raise ValueError(f"a tensor has {len(shape)} dimensions")
    strides = tuple(spec.strides) or row_major_strides(shape)
    if len(strides) != len(shape):
        raise ValueError(f"a tensor has {len(shape)} dimensions and {len(strides)} strides")
    if max((*shape, *strides, math.prod(max(length, 1) for length in shape))) * dtype.itemsize >> 63:
        raise ValueError(f"a tensor of shape {shape} and strides {strides} is too large")
    if spec.offset % dtype.itemsize:
        raise ValueError(f"offset {spec.offset} is not aligned for {spec.dtype}")
    if spec.requires_grad and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"a {spec.dtype} tensor cannot require gradients")
    span = span_of(shape, strides) * dtype.itemsize
    return Spec(
        dtype,
        shape,
        strides,
        span,
        0 if spec.form else max(math.prod(shape) * dtype.itemsize - span, 0),
        spec.buffer,
        spec.offset,
        spec.requires_grad,
        spec.role,
        torch.device(spec.device) if spec.device not in ("", "cpu") else None,
        spec if spec.form else None,
    )


_parse_cached = functools.lru_cache(maxsize=4096)(_parse)
