"""Python values to and from the messages of call.proto."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from aiorpc.codec import stdlib_types
from aiorpc.errors import LimitExceeded, SerializationError
from aiorpc.gateway import tensors
from aiorpc.lazy import torch
from aiorpc.transport.grpc_server import MAX_CALL_BYTES
from aiorpc.v1 import call_pb2 as pb

MAX_VALUES = 1_000_000  # Each one takes time on the loop.
MAX_DEPTH = 32  # Protobuf's parsers stop at 100 messages, and a dict takes three.

_ADVICE = "use the Exchange method"
_SCALAR_TYPES: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_kind_of = operator.methodcaller("WhichOneof", "kind")
_SCALAR_KINDS = {"boolean", "integer", "number", "text", "blob"}
_NUMBER_HEAD = pb.List(items=[{"number": 1.0}]).SerializeToString()[:-8]


class Request:
    def __init__(self, data: bytes) -> None:
        self._values = 0
        try:
            message = pb.CallRequest.FromString(data)
            self.args = tuple(self._read_all(message.args))
            self.kwargs = self._read_entries(message.kwargs)
        except DecodeError:
            raise SerializationError(
                f"the request is not an aiorpc.v1.CallRequest, or is nested more than {MAX_DEPTH} deep"
            ) from None
        except ValueError as error:
            raise SerializationError(f"cannot read the arguments: {error}") from None
        self.name = message.name
        self.tensors_as_numbers = message.tensors_as_numbers

    def _read(self, message: pb.Value) -> Any:
        match message.WhichOneof("kind"):
            case None:
                return None
            case "tensor":
                return tensors.read(message.tensor)
            case "list":
                return self._read_all(message.list.items)
            case "dict":
                return self._read_entries(message.dict.entries)
            case scalar:
                return getattr(message, scalar)

    def _read_entries(self, entries: Mapping[str, pb.Value]) -> dict[str, Any]:
        self._count(len(entries))
        return {key: self._read(entries[key]) for key in sorted(entries)}

    def _read_all(self, repeated: Any) -> list[Any]:
        self._count(len(repeated))
        messages = repeated[:]
        if len(messages) > 4 and len(kinds := set(map(_kind_of, messages))) == 1 and kinds <= _SCALAR_KINDS:
            return list(map(operator.attrgetter(*kinds), messages))
        return list(map(self._read, messages))

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise LimitExceeded(f"the request has more than {MAX_VALUES} values; send tensors, or {_ADVICE}")


def response(result: Any, *, tensors_as_numbers: bool) -> bytes:
    """A serialized `CallResponse`."""
    message, writer = pb.CallResponse(), _Writer(tensors_as_numbers)
    try:
        writer.write(result, message.result, 0)
    except ValueError as error:
        raise SerializationError(f"the result is not a Value: {error}", maybe_ran=True) from None
    data = message.SerializeToString()
    check_size(len(data))
    return data


def check_size(size: int) -> None:
    if size > MAX_CALL_BYTES:
        raise LimitExceeded(f"the result has more than {MAX_CALL_BYTES} bytes; {_ADVICE}", maybe_ran=True)


class _Writer:
    def __init__(self, tensors_as_numbers: bool) -> None:
        self._as_numbers = tensors_as_numbers
        self._values = 0
        self._tensor_bytes = 0

    def _count(self, values: int, depth: int) -> None:
        self._values += values
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise LimitExceeded(
                f"the result has more than {MAX_VALUES} values or {MAX_DEPTH} levels; {_ADVICE}",
                maybe_ran=True,
            )

    def write(self, value: Any, message: pb.Value, depth: int) -> None:
        self._count(1, depth)
        match value:
            case None:
                message.SetInParent()
            case bool():
                message.boolean = value
            case int():
                if not -(1 << 63) <= value < 1 << 63:
                    raise ValueError("an int does not fit in 64 bits")
                message.integer = value
            case float():
                message.number = value
            case str():
                message.text = value
            case bytes():
                message.blob = value
            case torch.Tensor():
                self._tensor_bytes += tensors.size_of(value, as_numbers=self._as_numbers)
                check_size(self._tensor_bytes)
                tensors.write(value, message.tensor, as_numbers=self._as_numbers)
            case list() | tuple() | set() | frozenset():
                message.list.SetInParent()
                if len(value) > 4 and depth < MAX_DEPTH and (packed := _as_items(value)):
                    self._count(len(value), depth)
                    message.list.MergeFromString(packed)
                    return
                for item in value:
                    self.write(item, message.list.items.add(), depth + 1)
            case dict():
                self._write_entries(value, message.dict, depth + 1)
            case _:
                self.write(_simpler(value), message, depth)

    def _write_entries(self, value: dict[Any, Any], message: pb.Dict, depth: int) -> None:
        message.SetInParent()
        for key, item in value.items():
            if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
                raise ValueError(f"a dict's keys must be strings or ints, not {type(key).__name__}")
            text = str(key)
            text.encode()  # Raises for a lone surrogate, which protobuf would not report clearly.
            if text in message.entries:
                raise ValueError(f"a dict has the key {text:.80} as both a string and an int")
            self.write(item, message.entries[text], depth)


def _as_items(values: Any) -> bytes:
    """A serialized `List` of floats or of ints, or else nothing. A message for each would take longer."""
    kinds = set(map(type, values))
    if kinds == {float}:
        items = np.empty(len(values), [("head", "S3"), ("number", "<f8")])
        items["head"], items["number"] = _NUMBER_HEAD, list(values)
        return items.tobytes()
    is_small = kinds == {int} and min(values) >= -(1 << 63) and max(values) < 1 << 63
    return b"".join(map(_int_item, values)) if is_small else b""


@functools.lru_cache(maxsize=1 << 16)
def _int_item(value: int) -> bytes:
    return pb.List(items=[{"integer": value}]).SerializeToString()


def _simpler(value: Any) -> Any:
    if type(value) in stdlib_types.WRITERS:
        return stdlib_types.simplest(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "US" else tensors.of_array(value)
    if isinstance(value, np.generic) and value.dtype.kind in _SCALAR_TYPES:
        return _SCALAR_TYPES[value.dtype.kind](value)
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    raise ValueError(f"it holds a {type(value).__name__}")
