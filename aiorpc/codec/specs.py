"""Rows of the tensor table. Programs send the same few shapes over and over, so both ways are cached."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aiorpc.lazy import torch, torch_private
from aiorpc.v1 import payload_pb2 as pb

# The dtypes that torch and NumPy both have, under the same name.
NUMPY_DTYPES = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    )
}

_MAX_DIMENSIONS = 64
LONGEST_SHORT_ROW = 256


class Spec(NamedTuple):
    dtype: Any
    """torch's, or NumPy's for a row that arrives as an array."""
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
    is_array: bool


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
    dtype: torch.dtype | str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    role: int,
    device: str,
    buffer: int,
    offset: int,
) -> bytes:
    return pb.TensorSpec(
        dtype=str(dtype).removeprefix("torch."),
        shape=shape,
        strides=strides,
        requires_grad=requires_grad,
        role=role,  # type: ignore[arg-type]
        device=device,
        buffer=buffer,
        offset=offset,
    ).SerializeToString()


def _torch_dtype(spec: pb.TensorSpec) -> torch.dtype:
    dtype = torch_private.DTYPES.get(spec.dtype)
    if dtype is None:
        raise ValueError(f"unknown dtype {spec.dtype[:40]!r}")
    if (dtype in torch_private.QUANTIZED_DTYPES) != (spec.form == pb.FORM_QUANTIZED):
        raise ValueError(f"dtype {spec.dtype} does not fit the tensor's form")
    if spec.requires_grad and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"a {spec.dtype} tensor cannot require gradients")
    return dtype


def fits_numpy(row: bytes) -> bool:
    spec = pb.TensorSpec.FromString(row)
    return not spec.form and spec.dtype in NUMPY_DTYPES


def _numpy_dtype(spec: pb.TensorSpec) -> np.dtype:
    if spec.form or spec.dtype not in NUMPY_DTYPES:
        what = "that is not dense" if spec.form else f"of dtype {spec.dtype[:40]!r}"
        raise ValueError(
            f"a tensor {what} cannot be a NumPy array; install torch, or convert it at the sender"
        )
    return NUMPY_DTYPES[spec.dtype]


def parse_row(row: bytes, is_tensor: bool) -> Spec:
    spec = pb.TensorSpec.FromString(row)
    dtype = _torch_dtype(spec) if is_tensor else _numpy_dtype(spec)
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
    span = span_of(shape, strides) * dtype.itemsize
    return Spec(
        dtype,
        shape,
        strides,
        span,
        0 if spec.form else max(math.prod(shape) * dtype.itemsize - span, 0),
        spec.buffer,
        spec.offset,
        spec.requires_grad and is_tensor,
        spec.role if is_tensor else 0,
        torch.device(spec.device) if is_tensor and spec.device not in ("", "cpu") else None,
        spec if spec.form else None,
        not is_tensor,
    )


parse_short_row = functools.lru_cache(maxsize=4096)(parse_row)
