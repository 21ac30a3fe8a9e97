"""NumPy arrays, as a row of bytes with a dtype description and a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from aiorpc.codec.memory import address_of
from aiorpc.codec.specs import NUMPY_DTYPES, row_major_strides


def is_plain(dtype: np.dtype) -> bool:
    """Whether the array's bytes are its values, and its dtype can be described without pickle."""
    return not dtype.hasobject and dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2 and not dtype.metadata


class Row:
    """A contiguous array in the tensor table, which answers the writer's questions as a tensor would."""

    is_cpu = True

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.dtype, self.shape, self.nbytes = array.dtype.name, array.shape, array.nbytes

    def data_ptr(self) -> int:
        return address_of(self._array)

    def element_size(self) -> int:
        return self._array.itemsize

    def stride(self) -> tuple[int, ...]:
        return row_major_strides(self.shape)

    def is_contiguous(self) -> bool:
        return True


def has_tensor_dtype(array: np.ndarray) -> bool:
    return array.dtype.isnative and array.dtype.name in NUMPY_DTYPES


def describe(dtype: np.dtype) -> Any:
    return npy.dtype_to_descr(dtype)


def without_padding(array: np.ndarray) -> np.ndarray:
    """A copy with zeros between the fields, where a view of some of them has the others."""
    copy = np.zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def rebuild(data: np.ndarray, description: Any, shape: Any) -> np.ndarray:
    dtype = npy.descr_to_dtype(description)
    if not is_plain(dtype) or dtype.shape:
        raise ValueError(f"an array cannot have dtype {dtype}")
    if type(shape) is not tuple or len(shape) > 64 or not all(map(_is_length, shape)):
        raise ValueError("an array's shape is not a tuple of lengths")
    if math.prod(shape) * dtype.itemsize != data.nbytes:
        raise ValueError(f"an array of {dtype} and shape {shape} came with {data.nbytes} bytes")
    return np.ndarray(shape, dtype, data)


def _is_length(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63  # Multiplying longer ones could take minutes.
