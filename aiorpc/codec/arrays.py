"""NumPy arrays, as a row of bytes with a dtype description and a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy


def is_plain(dtype: np.dtype) -> bool:
    """Whether the array's bytes are its values, and its dtype can be described without pickle."""
    return not dtype.hasobject and dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2 and not dtype.metadata


def describe(dtype: np.dtype) -> Any:
    return npy.dtype_to_descr(dtype)


def without_padding(array: np.ndarray) -> np.ndarray:
    """A copy with zeros between the fields, where a view of some of them has the others."""
    copy = np.zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def rebuild(data: torch.Tensor, description: Any, shape: Any) -> np.ndarray:
    dtype = npy.descr_to_dtype(description)
    if not is_plain(dtype) or dtype.shape:
        raise ValueError(f"an array cannot have dtype {dtype}")
    if type(shape) is not tuple or len(shape) > 64 or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("an array's shape is not a tuple of lengths")
    if math.prod(shape) * dtype.itemsize != data.nbytes:
        raise ValueError(f"an array of {dtype} and shape {shape} came with {data.nbytes} bytes")
    return np.ndarray(shape, dtype, data.numpy())
