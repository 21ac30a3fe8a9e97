"""Tensors to and from call.proto's `Tensor`. Both ways raise `ValueError` for what does not fit."""

from __future__ import annotations

import math

import numpy as np

from aiorpc.lazy import torch, torch_private
from aiorpc.v1 import call_pb2 as pb

_MAX_DIMENSIONS = 64


def read(message: pb.Tensor, data: bytes = b"") -> torch.Tensor:
    """`data`, if it is given, stands for the message's."""
    data, floats, ints, shape = data or message.data, message.floats, message.ints, list(message.shape)
    if sum(map(bool, (data, floats, ints))) > 1:
        raise ValueError("a tensor has more than one of data, floats and ints")
    name = message.dtype or ("float32" if floats else "int64" if ints else "")
    dtype = torch_private.DTYPES.get(name)
    if dtype is None or dtype in torch_private.QUANTIZED_DTYPES:
        raise ValueError(f'a tensor needs a dtype such as "float32" or "int64", not {name[:40]!r}')
    if len(shape) > _MAX_DIMENSIONS or math.prod(max(length, 1) for length in shape) * dtype.itemsize >> 63:
        raise ValueError("a tensor's shape is too large")
    if floats or ints:
        given, unit, each = len(floats or ints), "numbers", 2 if dtype.is_complex else 1
    else:
        given, unit, each = len(data), "bytes", dtype.itemsize
    if given != (needed := math.prod(shape) * each):
        raise ValueError(f"a {name} tensor of shape {shape} takes {needed} {unit}, not {given}")
    if not given:
        return torch.empty(shape, dtype=dtype)
    try:
        flat = _of_bytes(data, dtype) if data else _of_numbers(message, dtype)
    except (RuntimeError, TypeError):
        raise ValueError(f"a {name} tensor can be given only as data") from None
    return flat.reshape(shape)


def _of_bytes(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    raw = torch.from_numpy(np.frombuffer(data, np.uint8).copy())  # NumPy asks for huge pages.
    if dtype is torch.bool and raw.max() > 1:
        raise ValueError("the bytes of a bool tensor are 0 or 1")
    return raw.view(dtype)


def _of_numbers(message: pb.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if bool(message.floats) != _is_inexact(dtype):
        field = "floats" if _is_inexact(dtype) else "ints"
        raise ValueError(f"the numbers of a {torch_private.DTYPE_NAMES[dtype]} tensor go in {field}")
    if message.floats:
        wide = torch.from_numpy(np.array(message.floats, np.float64))
        return (wide.view(torch.complex128) if dtype.is_complex else wide).to(dtype)
    wide = torch.from_numpy(np.array(message.ints, np.int64))
    lowest, highest = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if wide.min().item() < lowest or wide.max().item() > highest:
        raise ValueError(
            f"the numbers of a {torch_private.DTYPE_NAMES[dtype]} tensor lie from {lowest} to {highest}"
        )
    return wide.to(dtype)


def of_array(array: np.ndarray) -> torch.Tensor:
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise ValueError(f"an array of {array.dtype} has no tensor") from None


def size_of(tensor: torch.Tensor, *, as_numbers: bool) -> int:
    """At least how many bytes `write` takes, which for an expanded tensor is far more than it has."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise ValueError("only dense tensors can be returned")
    return tensor.numel() * (tensor.itemsize if not as_numbers else 8 if _is_inexact(tensor.dtype) else 1)


def write(tensor: torch.Tensor, message: pb.Tensor, *, as_numbers: bool) -> None:
    message.dtype = torch_private.DTYPE_NAMES[tensor.dtype]
    message.shape.extend(tensor.shape)
    if not tensor.numel():
        return
    if not as_numbers:
        message.data = bytes_of(tensor)
        return
    flat = _flat(tensor)
    try:
        if flat.is_complex():
            message.floats.extend(flat.to(torch.complex128).view(torch.float64).tolist())
        elif flat.is_floating_point():
            message.floats.extend(flat.double().tolist())
        else:
            message.ints.extend((flat.long() if flat.dtype is torch.bool else flat).tolist())
    except (RuntimeError, ValueError):
        raise ValueError(f"this {message.dtype} tensor can be returned only as data") from None


def bytes_of(tensor: torch.Tensor) -> bytes:
    return _flat(tensor).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
