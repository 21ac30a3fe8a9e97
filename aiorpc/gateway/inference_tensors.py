"""Values to and from the tensors of the Open Inference Protocol. What does not fit raises `ValueError`."""

from __future__ import annotations

import enum
import math
import struct
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiorpc.gateway import tensors, values
from aiorpc.lazy import torch, torch_private
from aiorpc.serving.signatures import bare
from aiorpc.v1 import call_pb2
from aiorpc.v1 import inference_pb2 as pb

# For each datatype, torch's name for it and its field of `InferenceContents`.
_DATATYPES = {
    "BOOL": ("bool", "bool_contents"),
    **{f"INT{bits}": (f"int{bits}", "int_contents") for bits in (8, 16, 32)},
    "INT64": ("int64", "int64_contents"),
    **{f"UINT{bits}": (f"uint{bits}", "uint_contents") for bits in (8, 16, 32)},
    "UINT64": ("uint64", "uint64_contents"),
    "FP16": ("float16", ""),
    "BF16": ("bfloat16", ""),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
    "BYTES": ("", "bytes_contents"),
}
_DATATYPE_OF = {dtype: name for name, (dtype, _) in _DATATYPES.items()}
_SCALARS: dict[Any, str] = {bool: "BOOL", int: "INT64", float: "FP64", str: "BYTES", bytes: "BYTES"}
_LENGTH = struct.Struct("<I")
_MAX_DIMENSIONS = 32


def read(message: pb.InferenceTensor, raw: bytes | None, annotation: Any) -> Any:
    """A tensor, or nested lists for BYTES. An annotation can ask for text, or for a single element."""
    if message.datatype not in _DATATYPES:
        raise ValueError(f"{message.datatype!r:.40} is not a datatype")
    if "shared_memory_region" in message.parameters:
        raise ValueError("shared memory regions are not offered")
    (dtype, field), shape = _DATATYPES[message.datatype], list(message.shape)
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise ValueError(f"{shape!r:.80} is not a shape")
    if any(raw is not None or each.name != field for each, _ in message.contents.ListFields()):
        where = f"{field} or raw_input_contents" if field else "raw_input_contents"
        raise ValueError(f"the elements of {message.datatype} go in {where} alone")
    leaf, depth = _leaf_of(annotation)
    if dtype:
        data = (
            raw if raw is not None else _as_bytes(getattr(message.contents, field), dtype) if field else b""
        )
        value: Any = tensors.read(call_pb2.Tensor(dtype=dtype, shape=shape), data)
        if leaf not in _SCALARS:
            return value.numpy() if leaf is np.ndarray and dtype != "bfloat16" else value
        _check_count(shape)
    else:
        _check_count(shape)
        items = list(message.contents.bytes_contents) if raw is None else _split(raw, math.prod(shape))
        if len(items) != math.prod(shape):
            raise ValueError(f"the shape {shape} takes {math.prod(shape)} elements, not {len(items)}")
        value = np.empty(len(items), object)
        value[:] = [item.decode() for item in items] if leaf is str else items
        value = value.reshape(shape)
    # Clients often send a column, or a batch of one.
    while leaf in _SCALARS and value.ndim > depth and 1 in value.shape:
        value = value.squeeze(max(axis for axis, length in enumerate(value.shape) if length == 1))
    if leaf in _SCALARS and value.ndim != depth:
        raise ValueError(
            f"it takes {f'{depth} dimensions' if depth else 'one element'}, not the shape {shape}"
        )
    return value.tolist()


def _check_count(shape: list[int]) -> None:
    if math.prod(max(length, 1) for length in shape) > values.MAX_VALUES:
        raise ValueError(f"it has more than {values.MAX_VALUES} elements, each of which would be an object")


def _leaf_of(annotation: Any) -> tuple[Any, int]:
    """The element type of an annotation of nested lists, and their depth."""
    depth, annotation = 0, bare(annotation)
    while typing.get_origin(annotation) in (list, Sequence) and typing.get_args(annotation):
        depth, annotation = depth + 1, bare(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is typing.Literal:
        annotation = type(typing.get_args(annotation)[0])
    elif isinstance(annotation, enum.EnumMeta):
        annotation = next((type(member.value) for member in list[Any](annotation)), None)
    annotation = typing.get_origin(annotation) or annotation
    return annotation if isinstance(annotation, type) else None, depth


def _as_bytes(numbers: Any, dtype: str) -> bytes:
    listed = list(numbers)
    if (
        listed
        and "int" in dtype
        and not np.iinfo(dtype).min <= min(listed) <= max(listed) <= np.iinfo(dtype).max
    ):
        raise ValueError(f"an element does not fit in {dtype}")
    return np.array(listed, dtype).tobytes()


def _split(raw: bytes, count: int) -> list[bytes]:
    items: list[bytes] = []
    position = 0
    while position + _LENGTH.size <= len(raw) and len(items) < count:
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(raw, position)[0]
        items.append(raw[start:position])
    if position != len(raw):
        raise ValueError(f"its bytes are not {count} elements, each after its length")
    return items


def write(value: Any, message: pb.InferenceTensor, annotation: Any) -> bytes:
    """Fills in the datatype and the shape, and returns the raw contents."""
    if isinstance(value, list | tuple) and value and all(isinstance(each, torch.Tensor) for each in value):
        if len({(each.shape, each.dtype) for each in value}) > 1:
            raise ValueError("its tensors differ in shape or dtype")
        value = torch.stack(list(value))
    if _leaf_of(annotation)[0] in _SCALARS and not isinstance(value, torch.Tensor | np.ndarray):
        value = _as_declared(value, describe("", annotation))
    if not isinstance(value, torch.Tensor):
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        if (array.size or _leaf_of(annotation)[0] in (str, bytes)) and all(
            isinstance(each, str | bytes) for each in array.flat
        ):
            message.datatype = "BYTES"
            message.shape.extend(array.shape)
            items = (each.encode() if isinstance(each, str) else each for each in array.flat)
            return b"".join(_LENGTH.pack(len(item)) + item for item in items)
        value = tensors.of_array(np.asarray(value))
    values.check_size(tensors.size_of(value, as_numbers=False))
    if (datatype := _DATATYPE_OF.get(torch_private.DTYPE_NAMES[value.dtype])) is None:
        raise ValueError(f"the protocol has no datatype for {value.dtype}")
    message.datatype = datatype
    message.shape.extend(value.shape)
    return tensors.bytes_of(value)


def _as_declared(value: Any, declared: pb.InferenceTensor) -> Any:
    """Converts Python values to the datatype in the model's metadata, which a client goes by."""
    value = value if isinstance(value, list | tuple) else [value]
    if not (dtype := _DATATYPES[declared.datatype][0]):
        return value
    found = tensors.of_array(np.asarray(value))
    cast = found.to(torch_private.DTYPES[dtype])
    if not cast.is_floating_point() and cast.tolist() != found.tolist():
        raise ValueError(f"it does not fit in {declared.datatype}")
    return cast


def describe(name: str, annotation: Any) -> pb.InferenceTensor:
    """The metadata for an annotation. `Annotated[torch.Tensor, "FP32", (-1, 3)]` gives type and shape."""
    leaf, depth = _leaf_of(annotation)
    datatype, shape = _SCALARS.get(leaf, "FP32"), [-1] * depth or [1 if leaf in _SCALARS else -1]
    optional = typing.get_args(annotation) if type(None) in typing.get_args(annotation) else ()
    for extra in (extra for each in (annotation, *optional) for extra in getattr(each, "__metadata__", ())):
        if isinstance(extra, str) and extra in _DATATYPES:
            datatype = extra
        elif isinstance(extra, tuple):
            shape = list(extra)
    return pb.InferenceTensor(name=name, datatype=datatype, shape=shape)
