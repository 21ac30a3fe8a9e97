"""A round trip without a connection, and a comparison that goes down to the bits."""

import dataclasses
import struct

import numpy as np
import torch

from aiorpc import codec
from aiorpc.codec import Buffer

DIRT = 0xA5
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dirty_buffer(size):
    """As a pool hands them out: with something else still in it."""
    buffer = Buffer.allocate(size)
    np.asarray(buffer).fill(DIRT)
    return buffer


def buffer_of(data):
    buffer = Buffer.allocate(len(data))
    buffer.view()[:] = data
    return buffer


def encode(value, **options):
    return codec.encode(value, codec.Options(allocate=dirty_buffer, **options))


def decode(encoded, **options):
    buffers = [buffer_of(each.view()) for each in encoded.buffers]
    decoder = codec.Decoder(encoded.payload, buffers, codec.Options(**options))
    return decoder.value(encoded.refs, leaves=True)


def round_trip(value, **options):
    return decode(encode(value, **options), **options)


def with_code(value):
    return round_trip(value, allow_code=True)


def bytes_on_the_wire(encoded):
    return encoded.payload + b"".join(each.view() for each in encoded.buffers)


def assert_same(actual, expected):
    assert fingerprint(actual) == fingerprint(expected)


def fingerprint(value):
    """Plain data that is equal for two values only if their types, shapes and bits are."""
    if isinstance(value, torch.Tensor):
        content = value.dtype, value.layout, value.device, value.requires_grad, _content(value.detach())
    elif isinstance(value, np.ndarray | np.generic):
        content = value.dtype, value.shape, _array_content(value)
    elif isinstance(value, dict):
        content = [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        content = [fingerprint(item) for item in value]
    elif isinstance(value, set | frozenset):
        content = sorted(repr(fingerprint(item)) for item in value)
    elif isinstance(value, float | complex):
        content = struct.pack("dd", value.real, value.imag)
    elif dataclasses.is_dataclass(value):
        content = fingerprint(vars(value))
    else:
        content = hex(value) if type(value) is int else value
    return type(value), content


def _array_content(array):
    if array.dtype.names:  # The padding between fields is no part of the value.
        return [_array_content(np.asarray(array)[name]) for name in array.dtype.names]
    return array.tobytes() if array.nbytes else b""


def _content(tensor):
    if tensor.is_nested:
        return [_content(part) for part in tensor.unbind()]
    if tensor.is_meta:
        return tensor.shape, tensor.stride() if tensor.layout is torch.strided else None
    if tensor.is_quantized:
        return tensor.shape, tensor.qscheme(), _quantization(tensor), _bits(tensor.int_repr())
    if tensor.is_mkldnn:
        return _bits(tensor.to_dense())
    if tensor.is_sparse:
        return tensor.shape, tensor.is_coalesced(), _bits(tensor._indices()), _bits(tensor._values())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.shape, *map(_bits, (tensor.crow_indices(), tensor.col_indices(), tensor.values()))
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.shape, *map(_bits, (tensor.ccol_indices(), tensor.row_indices(), tensor.values()))
    return _bits(tensor)


def _quantization(tensor):
    if tensor.qscheme() == torch.per_tensor_affine:
        return fingerprint(tensor.q_scale()), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.q_per_channel_axis(), _bits(scales), _bits(zero_points)


def _bits(tensor):
    if not tensor.numel():
        return tensor.dtype, tensor.shape
    tensor = tensor.as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    data = tensor.view(_INTEGER_OF_SIZE.get(tensor.element_size(), tensor.dtype)).clone().reshape(-1)
    return tensor.dtype, tensor.shape, data.numpy().tobytes()
