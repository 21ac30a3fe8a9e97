"""Reads a `Payload`. Whatever the bytes are, the outcome is a value or a typed error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.codec import arrays, lone, pickling
from aiorpc.codec.memory import Buffer
from aiorpc.codec.specs import DTYPES, parse_row
from aiorpc.codec.table_reader import TableReader
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded, RpcError, SerializationError, Unauthorized
from aiorpc.v1 import payload_pb2 as pb

_SEQUENCES: dict[int, Any] = {pb.NODE_SET: set, pb.NODE_FROZEN_SET: frozenset, pb.NODE_SIZE: torch.Size}
_CONSTANTS: dict[int, Any] = {pb.NODE_NONE: None, pb.NODE_FALSE: False, pb.NODE_TRUE: True}
_NODE_TENSOR, _NODE_STR, _NODE_INT = pb.NODE_TENSOR, pb.NODE_STR, pb.NODE_INT
_NODE_TUPLE, _NODE_LIST, _NODE_DICT = pb.NODE_TUPLE, pb.NODE_LIST, pb.NODE_DICT
_PLAIN = Options()
_QUICK_PAYLOAD_BYTES = 96 << 10
_QUICK_COPY_BYTES = 1 << 20
_MAX_COLLISIONS = 1024
_COMPARISONS_FOR_A_KEY = 64


def decode_plain(payload: bytes) -> Any:
    return Decoder(payload, (), _PLAIN).value(())


def is_slow_to_read(payload: bytes, size: int, options: Options) -> bool:
    """Whether decoding may take long: it runs code, waits for a device, or has much to parse or copy.

    `size` includes the buffers. Large dense tensors do not count, since they are used where they lie.
    """
    if len(payload) > _QUICK_PAYLOAD_BYTES:
        return True
    try:
        parsed = pb.Payload.FromString(payload)
        if parsed.pickle_row or (options.device_map and parsed.tensors):
            return True
        return size > _QUICK_COPY_BYTES and (
            parsed.packed_buffer > 0
            or pb.NODE_LONG_BYTES in parsed.nodes
            or any(parse_row(row).form for row in parsed.tensors)
        )
    except Exception:
        return False  # The decoder says what is wrong.


class Decoder:
    """Reads the tensor table at once and the value later, so that autograd can step in between."""

    __slots__ = (
        "_blobs",
        "_floats",
        "_ints",
        "_nodes",
        "_objects",
        "_options",
        "_payload",
        "_raw",
        "_refs",
        "table",
    )

    def __init__(self, payload: bytes, buffers: Sequence[Buffer], options: Options) -> None:
        self._options = options
        self._raw = payload
        try:
            self._payload = pb.Payload.FromString(payload)
            if self._payload.pickle_row and not options.allow_code:
                raise Unauthorized(
                    "the value needs pickle, and the receiver does not allow code (allow_code)"
                )
            self.table = TableReader(self._payload, buffers, options)
        except RpcError:
            raise
        except Exception as error:
            raise _unreadable(error) from error

    def differentiable_rows(self, *, module_parameters: bool) -> list[int]:
        """The rows that required gradients at the sender."""
        return [
            row
            for row, spec in self.table.marked.items()
            if spec.requires_grad and (module_parameters or spec.role != pb.ROLE_MODULE_PARAMETER)
        ]

    def module_parameters(self) -> list[torch.Tensor]:
        """Those that required gradients at the sender."""
        rows = self.differentiable_rows(module_parameters=True)
        return [self.table.tensors[row] for row in rows if self.is_module_parameter(row)]

    def is_module_parameter(self, row: int) -> bool:
        return row in self.table.marked and self.table.marked[row].role == pb.ROLE_MODULE_PARAMETER

    def value(self, refs: Sequence[Any], *, leaves: bool = False) -> Any:
        """Builds the value. With `leaves`, plain tensors that required gradients still do."""
        payload = self._payload
        nodes = payload.nodes
        if not nodes:
            return None
        try:
            if self.table.marked:
                self._apply_marks(leaves)
            self._refs = refs
            self._objects: Sequence[Any] = ()
            if payload.pickle_row:
                self._objects = pickling.loads(
                    self.table.copy_bytes(payload.pickle_row - 1), self.table, self._ref
                )
            self._nodes = iter(nodes)
            self._ints = iter(payload.ints[:])
            self._floats = iter(payload.floats[:])
            self._blobs = iter(payload.blobs[:])
            (value,) = self._read(1, self._options.limits.max_depth + 1)
            for rest in (self._nodes, self._ints, self._floats, self._blobs):
                for _ in rest:
                    raise ValueError("the payload goes on after its value")
            if len(nodes) <= 2:
                lone.learn(self._raw, value)
            return value
        except RpcError:
            raise
        except Exception as error:
            raise _unreadable(error) from error

    def _apply_marks(self, leaves: bool) -> None:
        for row, spec in self.table.marked.items():
            tensor = self.table.tensors[row]
            if spec.requires_grad and (spec.role or leaves) and not tensor.requires_grad:
                tensor.requires_grad_()
            if spec.role:
                # Unlike the constructor, this keeps the tensor's place in the autograd graph.
                tensor.__class__ = torch.nn.Parameter

    def _read(self, count: int, depth: int) -> list[Any]:
        if depth < 0:
            raise LimitExceeded(
                f"the value is nested too deeply (max_depth={self._options.limits.max_depth})"
            )
        if count < 0:
            raise ValueError("a container has a negative length")
        nodes, ints = self._nodes, self._ints
        values: list[Any] = []
        add = values.append
        for _ in range(count):
            node = next(nodes)
            if node == _NODE_TENSOR:
                add(self.table.tensor(next(ints)))
            elif node == _NODE_STR:
                add(next(self._blobs).decode("utf-8", "surrogatepass"))
            elif node == _NODE_INT:
                add(next(ints))
            elif node == _NODE_TUPLE:
                add(tuple(self._read(next(ints), depth - 1)))
            elif node == _NODE_LIST:
                add(self._read(next(ints), depth - 1))
            elif node == _NODE_DICT:
                parts = self._read(2 * next(ints), depth - 1)
                add(dict(zip(_as_keys(parts[::2]), parts[1::2], strict=True)))
            else:
                add(self._read_rare(node, depth))
        return values

    def _read_rare(self, node: int, depth: int) -> Any:
        if node in _CONSTANTS:
            return _CONSTANTS[node]
        if node in _SEQUENCES:
            items = self._read(next(self._ints), depth - 1)
            if node == pb.NODE_SIZE and any(type(item) is not int for item in items):
                raise ValueError("a torch.Size holds something other than ints")
            return _SEQUENCES[node](items if node == pb.NODE_SIZE else _as_keys(items))
        match node:
            case pb.NODE_OBJECT:
                return _item(self._objects, next(self._ints), "pickled object")
            case pb.NODE_REF:
                return self._ref(next(self._ints))
            case pb.NODE_FLOAT:
                return next(self._floats)
            case pb.NODE_COMPLEX:
                return complex(next(self._floats), next(self._floats))
            case pb.NODE_BYTES:
                return next(self._blobs)
            case pb.NODE_LONG_BYTES:
                return self.table.copy_bytes(next(self._ints))
            case pb.NODE_BIG_INT:
                return int.from_bytes(next(self._blobs), "little", signed=True)
            case pb.NODE_DTYPE:
                return DTYPES[next(self._blobs).decode()]
            case pb.NODE_DEVICE:
                return torch.device(next(self._blobs).decode())
            case pb.NODE_ARRAY:
                return arrays.rebuild(self.table.raw(next(self._ints)), *self._read(2, depth - 1))
            case pb.NODE_ARRAY_SCALAR:
                row = next(self._ints)
                data = self.table.to_copy(self.table.raw(row))
                return arrays.rebuild(data, *self._read(2, depth - 1))[()]
        raise ValueError(f"unknown node {node}")

    def _ref(self, index: int) -> Any:
        return _item(self._refs, index, "ref")


def _as_keys(keys: list[Any]) -> list[Any]:
    """Keys with equal hashes are easy to make, and filling a table with them takes quadratic time.

    Small groups of them are ordinary, since -1 and -2 have the same hash.
    """
    if len(keys) > _MAX_COLLISIONS:
        comparisons = sum(count * (count - 1) for count in Counter(map(hash, keys)).values())
        if comparisons > _MAX_COLLISIONS**2 + _COMPARISONS_FOR_A_KEY * len(keys):
            raise ValueError("too many keys of a dict or set share their hashes")
    return keys


def _item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"the message has no {what} {index}")
    return items[index]


def _unreadable(error: Exception) -> SerializationError:
    reason = "it ends too early" if isinstance(error, StopIteration) else f"{type(error).__name__}: {error}"
    return SerializationError(f"cannot read the value: {reason:.2000}")
