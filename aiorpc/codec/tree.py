"""A payload's value tree, checked and turned into steps that build the value from any data that fits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiorpc.codec import arrays, columns, numbers, stdlib_types
from aiorpc.codec.keys import MAX_COLLISIONS, as_keys
from aiorpc.codec.specs import NUMPY_DTYPES
from aiorpc.errors import LimitExceeded
from aiorpc.lazy import has_torch, torch, torch_private
from aiorpc.v1 import payload_pb2 as pb

_CONSTANTS: dict[int, Any] = {pb.NODE_NONE: None, pb.NODE_FALSE: False, pb.NODE_TRUE: True}
_SEQUENCES = {pb.NODE_TUPLE, pb.NODE_LIST, pb.NODE_SET, pb.NODE_FROZEN_SET, pb.NODE_SIZE}


class Tree:
    """The steps that build a value. Each part has a slot: first the table's rows, and then `constants`."""

    def __init__(self, payload: pb.Payload, max_depth: int) -> None:
        self.constants: list[Any] = []  # With None where a step fills the slot.
        self.steps: list[tuple[int, int, Any, Any]] = []  # A slot, a node and two details. Parts come first.
        self.arrays_in_columns = 0
        self._decimals: list[int] = []  # The slots of their texts.
        self._rows, self._max_depth = len(payload.tensors), max_depth
        lists = (
            iter(payload.nodes or bytes([pb.NODE_NONE])),
            iter(payload.ints[:]),
            iter(payload.floats[:]),
            iter(payload.blobs[:]),
        )
        (self.root,) = self._read(1, max_depth + 1, *lists)
        if any(map(operator.length_hint, lists)):
            raise ValueError("the payload goes on after its value")
        self.has_slow_numbers = bool(self._decimals) and numbers.are_too_long(self._numbers())

    def _numbers(self) -> Iterator[int | str]:
        """Yields the decimals and the ints. Comparing the two, as filling a set may, converts the int."""
        texts = {slot - self._rows for slot in self._decimals}
        for index, each in enumerate(self.constants):
            if type(each) is int or (type(each) is str and index in texts):
                yield each

    def _read(self, count: int, depth: int, *lists: Iterator[Any]) -> list[int]:
        """Returns the slots of so many values."""
        if depth < 0:
            raise LimitExceeded(f"the value is nested too deeply (max_depth={self._max_depth})")
        if count < 0:
            raise ValueError("a container has a negative length")
        nodes, ints, floats, blobs = lists
        slots, constants, rows = [], self.constants, self._rows
        for _ in range(count):
            node = next(nodes)
            constant: Any = None
            if node == pb.NODE_TENSOR:
                slots.append(row := next(ints))
                if not 0 <= row < rows:
                    raise ValueError(f"the tensor table has no row {row}")
                continue
            if node == pb.NODE_STR:
                constant = next(blobs).decode("utf-8", "surrogatepass")
            elif node == pb.NODE_INT:
                constant = next(ints)
            elif node == pb.NODE_FLOAT:
                constant = next(floats)
            elif node in _CONSTANTS:
                constant = _CONSTANTS[node]
            elif node == pb.NODE_BYTES:
                constant = next(blobs)
            elif node == pb.NODE_COMPLEX:
                constant = complex(next(floats), next(floats))
            elif node == pb.NODE_BIG_INT:
                constant = int.from_bytes(next(blobs), "little", signed=True)
            elif node in _SEQUENCES:
                parts = self._read(next(ints), depth - 1, *lists)
                self.steps.append((rows + len(constants), node, parts, None))
            elif node == pb.NODE_DICT:
                parts = self._read(2 * next(ints), depth - 1, *lists)
                self.steps.append((rows + len(constants), node, parts[::2], parts[1::2]))
            else:
                first, second = self._details(node, depth - 1, lists)
                self.steps.append((rows + len(constants), node, first, second))
            slots.append(rows + len(constants))
            constants.append(constant)
        return slots

    def _details(self, node: int, depth: int, lists: Sequence[Iterator[Any]]) -> tuple[Any, Any]:
        _, ints, _, blobs = lists
        match node:
            case pb.NODE_OBJECT | pb.NODE_REF | pb.NODE_LONG_BYTES:
                return next(ints), None
            case pb.NODE_DTYPE | pb.NODE_DEVICE:
                return next(blobs).decode(), None
            case pb.NODE_EVERYDAY:
                if (read := stdlib_types.READERS.get(next(blobs).decode())) is None:
                    raise ValueError("a value is of a type that this release does not know")
                parts = self._read(1, depth, *lists)
                if read is stdlib_types.READERS["decimal"]:
                    if parts[0] < self._rows or type(self.constants[parts[0] - self._rows]) is not str:
                        raise ValueError("a decimal is not given as text")
                    self._decimals += parts
                return read, parts
            case pb.NODE_ARRAY | pb.NODE_ARRAY_SCALAR:
                return next(ints), self._read(2, depth, *lists)
            case pb.NODE_COLUMN:
                kind, counts, data = next(blobs).decode(), columns.counts_in(next(blobs)), next(blobs)
                self.arrays_in_columns += len(counts) if kind == "arrays" else 0
                # The items are one level down, and each part is a list of what is in them.
                depth += 1 - columns.LEVELS.get(kind, 1)
                return (kind, counts, data, next(ints)), self._read(next(ints), depth, *lists)
        raise ValueError(f"unknown node {node}")

    def build(self, table: Any, objects: Sequence[Any], refs: Sequence[Any]) -> Any:
        """Builds the value from a `TableReader`'s tensors, the unpickled objects and the refs."""
        slots = table.tensors + self.constants
        get = slots.__getitem__
        for slot, node, first, second in self.steps:
            if node == pb.NODE_TUPLE:
                slots[slot] = tuple(map(get, first))
            elif node == pb.NODE_LIST:
                slots[slot] = list(map(get, first))
            elif node == pb.NODE_DICT:
                keys = map(get, first) if len(first) <= MAX_COLLISIONS else as_keys(list(map(get, first)))
                slots[slot] = dict(zip(keys, map(get, second)))  # noqa: B905
            elif node == pb.NODE_OBJECT:
                slots[slot] = item_of(objects, "pickled object", first)
            elif node == pb.NODE_REF:
                slots[slot] = item_of(refs, "ref", first)
            else:
                slots[slot] = _build_rare(node, first, second, get, table)
        return slots[self.root]


def _build_rare(node: int, first: Any, second: Any, get: Callable[[int], Any], table: Any) -> Any:
    match node:
        case pb.NODE_COLUMN:
            kind, counts, data, row = first
            data = table.to_copy(table.raw(row - 1)).data if row else memoryview(data)
            return columns.put_together(kind, counts, data, list(map(get, second)))
        case pb.NODE_LONG_BYTES:
            return table.copy_bytes(first)
        case pb.NODE_EVERYDAY:
            return first(get(second[0]))
        case pb.NODE_DTYPE:
            return torch_private.DTYPES[first] if has_torch() else NUMPY_DTYPES.get(first, first)
        case pb.NODE_DEVICE:
            return torch.device(first) if has_torch() else first
        case pb.NODE_ARRAY:
            return arrays.rebuild(table.raw(first), *map(get, second))
        case pb.NODE_ARRAY_SCALAR:
            return arrays.rebuild(table.to_copy(table.raw(first)), *map(get, second))[()]
    items = list(map(get, first))
    if node != pb.NODE_SIZE:
        return (set if node == pb.NODE_SET else frozenset)(as_keys(items))
    if any(type(item) is not int for item in items):
        raise ValueError("a torch.Size holds something other than ints")
    return torch.Size(items) if has_torch() else tuple(items)


def item_of(items: Sequence[Any], what: str, index: int) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"the message has no {what} {index}")
    return items[index]
