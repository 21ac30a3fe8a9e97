"""Writes a value as a `Payload` and its buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from aiorpc.codec import arrays, columns, error_paths, pickling, stdlib_types, templates
from aiorpc.codec.definitions import Reduced
from aiorpc.codec.memory import Buffer
from aiorpc.codec.structure import serialize
from aiorpc.codec.table_writer import TableWriter
from aiorpc.codec.types import Borrowed, Encoded, Options, Reference
from aiorpc.errors import ALLOW_CODE, LimitExceeded, RpcError, SerializationError
from aiorpc.lazy import has_torch, imported, torch, torch_private
from aiorpc.utils import collector
from aiorpc.v1 import payload_pb2 as pb

_LONG_BYTES = 4096
_SEQUENCES: dict[type, int] = {
    list: pb.NODE_LIST,
    tuple: pb.NODE_TUPLE,
    set: pb.NODE_SET,
    frozenset: pb.NODE_FROZEN_SET,
}
_CONTAINERS = frozenset({dict, *_SEQUENCES})
_NODE_TENSOR, _NODE_STR, _NODE_INT, _NODE_DICT = pb.NODE_TENSOR, pb.NODE_STR, pb.NODE_INT, pb.NODE_DICT
_PLAIN = Options(large=sys.maxsize)


Name = str | Callable[[], Mapping[str, Any]]


def encode(
    value: Any,
    options: Options,
    name: Name = "value",
    later: bool = False,
    keeps_code: bool = False,
) -> Encoded:
    """Turns a value into a payload, buffers and refs.

    `name` is for errors: what to call the value, or a function that gives its parts by name.

    With `later`, this waits for no device, and leaves `downloads` for the caller to run. With `keeps_code`,
    it leaves the `definitions` for the caller to send.
    """
    try:
        try:
            encoded = templates.fill(value, options, keeps_code)
            return encoded or _Encoder(options, later, keeps_code).encode(value)
        except (_TooDeep, RecursionError):
            if not options.allow_code or not _is_cyclic(value, set(), set()):
                raise
            return _Encoder(options, later, keeps_code).encode(_Opaque(value))
    except (_TooDeep, RecursionError):
        limit = options.limits.max_depth
        raise LimitExceeded(
            f"the value contains itself or is nested too deeply (max_depth={limit})"
        ) from None
    except RpcError:
        raise
    except Exception as error:
        raise unsendable(value, options, name, error) from error


def unsendable(value: Any, options: Options, name: Name, error: BaseException) -> SerializationError:
    """Walks the value again, slowly, so that the usual walk need not track where it is."""
    # Plain memory, which is never touched unless a tensor is copied into it.
    options = dataclasses.replace(options, allocate=Buffer.allocate)
    parts = {name: value} if isinstance(name, str) else name()
    search = error_paths.Search(lambda part: _encodes(part, options), options.allow_code)
    path = search.path_among(parts.items(), options.limits.max_depth)
    return SerializationError(f"cannot send {path or 'the value'}: {error}")


def encode_with(make_pickler: pickling.MakePickler, value: Any, options: Options) -> Encoded:
    """Encodes a value as one pickle, by that pickler. Errors are raised as they come."""
    encoder = _Encoder(options)
    encoder.make_pickler = make_pickler
    return encoder.encode(_Opaque(value))


def encode_naming(ids: Collection[int], value: Any, options: Options) -> Encoded:
    """The objects with these ids count among the `definitions`."""
    kept: list[Any] = []
    encoded = encode_with(functools.partial(pickling.SharingPickler, ids, kept), value, options)
    encoded.definitions = kept
    return encoded


def encode_plain(value: Any) -> bytes:
    """Encodes a small internal value: no pickle, no refs, and everything in the payload."""
    encoded = encode(value, _PLAIN)
    if encoded.buffers or encoded.refs:
        raise SerializationError("the value does not fit in a payload alone")
    return encoded.payload


class _TooDeep(Exception):
    pass


@dataclasses.dataclass
class _Opaque:
    value: Any


class _Encoder:
    make_pickler: pickling.MakePickler | None = None
    _has_columns = False

    def __init__(self, options: Options, later: bool = False, keeps_code: bool = False) -> None:
        self._options, self._later = options, later
        self._table = TableWriter(options, later)
        self._kept: list[Any] | None = [] if keeps_code else None
        self._room = options.limits.max_message_bytes  # Less a lower bound on the size of the tree so far.
        self._nodes = bytearray()
        self._ints: list[int] = []
        self._floats: list[float] = []
        self._blobs: list[bytes] = []
        self._objects: list[Any] = []
        self._refs: dict[int, tuple[int, Reference]] = {}
        self._columns_from = columns.SHORTEST if options.reads_columns else sys.maxsize
        self._tensor = torch.Tensor if imported("torch") else None

    def encode(self, value: Any) -> Encoded:
        table, encoded, pickle_row = self._table, Encoded(), 0
        self._write((value,), self._options.limits.max_depth + 1)
        if self._objects:
            pickled, memo = self._pickled()
            pickle_row = 1 + table.add_bytes(pickled)
            if self._kept:
                encoded.definitions, encoded.memo = self._kept, memo
        if table.are_entangled():
            options = dataclasses.replace(self._options, reads_columns=False)
            return _Encoder(options, self._later, self._kept is not None).encode(value)
        encoded.has_columns = self._has_columns
        with torch_private.ignoring_subclasses() if table.has_subclasses else contextlib.nullcontext():
            rows, pack, packed_bytes, packed_buffer = table.write()
        tree = {"nodes": bytes(self._nodes), "ints": self._ints, "floats": self._floats, "blobs": self._blobs}
        head, rest = serialize(
            packed_bytes, **tree, tensors=rows, pickle_row=pickle_row, packed_buffer=packed_buffer
        )
        encoded.payload = b"".join((head, *pack, rest))
        encoded.size = len(encoded.payload) + sum(buffer.size for buffer in table.buffers)
        encoded.rows, encoded.buffers, encoded.downloads = table.rows, table.buffers, table.downloads
        encoded.refs = [ref for _, ref in self._refs.values()]
        if table.differentiable:
            encoded.differentiable = list(table.differentiable.values())
            encoded.module_parameters = [
                each for row, each in table.differentiable.items() if table.is_module_parameter(row)
            ]
            encoded.has_nested_gradient = table.has_nested_gradient
        return encoded

    def _pickled(self) -> tuple[bytes, Any]:
        objects, options = self._objects, self._options
        if len(objects) == 1 and (named := pickling.by_name(objects[0], options.shares_main)):
            return named, None
        make = self.make_pickler or pickling.pickler_for(options, self._kept)
        with collector.Pause() if self._has_columns else contextlib.nullcontext():
            return pickling.dumps(objects, self._table, self._add_ref, make)

    def _write(self, values: Any, depth: int) -> None:
        if depth < 0:
            raise _TooDeep
        self._room -= len(values)
        if self._room < 0:
            self._refuse()
        node, integer = self._nodes.append, self._ints.append
        for value in values:
            kind = type(value)
            if kind is self._tensor:
                node(_NODE_TENSOR)
                integer(self._table.add(value))
            elif kind is str:
                self._room -= len(value)
                if self._room < 0:
                    self._refuse()
                node(_NODE_STR)
                self._blobs.append(value.encode("utf-8", "surrogatepass"))
            elif kind is int and -(1 << 63) <= value < 1 << 63:
                node(_NODE_INT)
                integer(value)
            elif kind in _CONTAINERS and len(value) >= self._columns_from and self._write_long(value, depth):
                self._has_columns = True
            elif kind in _SEQUENCES:
                items = tuple(value)  # Another thread may change the length.
                self._indexed(_SEQUENCES[kind], len(items))
                self._write(items, depth - 1)
            elif kind is dict:
                pairs = list(itertools.chain.from_iterable(value.items()))
                self._indexed(_NODE_DICT, len(pairs) // 2)
                self._write(pairs, depth - 1)
            elif kind is float:
                node(pb.NODE_FLOAT)
                self._floats.append(value)
            elif value is None:
                node(pb.NODE_NONE)
            elif kind is bool:
                node(pb.NODE_TRUE if value else pb.NODE_FALSE)
            else:
                self._write_rare(value, kind, depth)

    def _write_long(self, container: Any, depth: int) -> bool:
        """Writes it without visiting its items, if that is quicker."""
        if depth < 1:
            raise _TooDeep
        if self._options.allow_code and (data := pickling.of_numbers(container, depth, self._check_room)):
            self._write_object(Reduced(pickle.loads, Reduced(pickling.bytes_at, self._add_data(data))))
            return True
        with collector.Pause():
            return self._write_column(container, depth)

    def _write_column(self, container: Any, depth: int) -> bool:
        is_list = type(container) is list
        items = container.copy() if is_list else [container]
        kind = columns.kind_of(items)
        if kind is not None and self._is_foreign(kind):
            if self._options.allow_code:
                self._write_object(items)
                return True
            if columns.has_repeats(items):  # Once simplified they would look distinct, even in a cycle.
                return False
            kind = columns.kind_of(items := list(map(_simplified, items)))
        if kind is np.ndarray and not has_torch():  # They arrive as tensors.
            return False
        try:
            column = columns.take_apart(items, kind, self._check_room)
        except columns.Tangled:
            self._columns_from, column = sys.maxsize, None
        if column is None:
            return False
        if kind is np.ndarray:
            self._table.note_copied(items)
        if not is_list:
            self._start_column(columns.Column("only", parts=[items]))
            depth += 1
        self._start_column(column)
        self._write(column.parts, depth - columns.LEVELS.get(column.kind, 1))
        return True

    def _start_column(self, column: columns.Column) -> None:
        self._check_room(size := len(column.counts) + len(column.data))
        is_large = len(column.data) >= self._options.large
        self._room -= size
        self._indexed(pb.NODE_COLUMN, 1 + self._add_data(column.data) if is_large else 0)
        self._ints.append(len(column.parts))
        self._blobs += column.kind.encode(), column.counts, b"" if is_large else column.data

    def _add_data(self, data: bytes) -> int:
        """Unlike long bytes, it is read where it arrives."""
        return self._table.add_array(np.frombuffer(data, np.uint8))

    def _check_room(self, size: int) -> None:
        if size > self._room:
            self._table.check_room(self._options.limits.max_message_bytes - self._room + size)

    def _is_foreign(self, kind: type) -> bool:
        """Whether the values of this kind have no node of their own."""
        is_ours = issubclass(kind, Reference | Borrowed | np.generic) or hasattr(kind, "__aiorpc_by_value__")
        has_node = kind.__module__ in ("builtins", "numpy", "torch", "torch.nn.parameter")
        return not (is_ours or has_node or kind is _Opaque) and (
            self._options.allow_code or kind not in stdlib_types.WRITERS
        )

    def _write_rare(self, value: Any, kind: type, depth: int) -> None:
        if issubclass(kind, Reference):
            self._indexed(pb.NODE_REF, self._add_ref(value))
        elif kind is bytes:
            if len(value) < _LONG_BYTES:
                self._blob(pb.NODE_BYTES, value)
            else:
                self._indexed(pb.NODE_LONG_BYTES, self._table.add_bytes(value))
        elif kind is int:
            self._blob(pb.NODE_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        elif kind is complex:
            self._nodes.append(pb.NODE_COMPLEX)
            self._floats += value.real, value.imag
        elif kind is Borrowed:
            self._table.borrow(value.tensor)
            self._write((value.tensor,), depth)
        elif hasattr(kind, "__aiorpc_by_value__") and not self._options.allow_code:
            self._write((value.detach().clone().as_subclass(torch.Tensor),), depth)
        elif self._tensor is not None and self._write_torch_type(value, kind, depth):
            pass
        elif kind is np.ndarray and not has_torch() and arrays.has_tensor_dtype(value):
            self._indexed(_NODE_TENSOR, self._table.add_array(value, as_tensor=True))
        elif (kind is np.ndarray or issubclass(kind, np.generic)) and arrays.is_plain(value.dtype):
            array = np.asarray(value)
            node = pb.NODE_ARRAY if kind is np.ndarray else pb.NODE_ARRAY_SCALAR
            self._indexed(node, self._table.add_array(array))
            self._write((arrays.describe(array.dtype), array.shape), depth - 1)
        elif self._options.allow_code:
            self._write_object(value.value if kind is _Opaque else value)
        elif (writer := stdlib_types.WRITERS.get(kind)) is not None:
            self._blob(pb.NODE_EVERYDAY, writer[0])
            self._write((writer[1](value),), depth - 1)
        else:
            self._write((_simplified(value),), depth)

    def _write_torch_type(self, value: Any, kind: type, depth: int) -> bool:
        if kind is torch.nn.Parameter:
            self._indexed(_NODE_TENSOR, self._table.add_parameter(value))
        elif kind is torch.Size:
            self._indexed(pb.NODE_SIZE, len(value))
            self._write(value, depth - 1)
        elif kind is torch.dtype:
            self._blob(pb.NODE_DTYPE, torch_private.DTYPE_NAMES[value].encode())
        elif kind is torch.device:
            self._blob(pb.NODE_DEVICE, str(value).encode())
        else:
            return False
        return True

    def _write_object(self, value: Any) -> None:
        self._indexed(pb.NODE_OBJECT, len(self._objects))
        self._objects.append(value)

    def _indexed(self, node: int, index: int) -> None:
        self._nodes.append(node)
        self._ints.append(index)

    def _refuse(self) -> None:
        self._table.check_room(self._options.limits.max_message_bytes - self._room)

    def _blob(self, node: int, blob: bytes) -> None:
        self._room -= len(blob)
        if self._room < 0:
            self._refuse()
        self._nodes.append(node)
        self._blobs.append(blob)

    def _add_ref(self, ref: Reference) -> int:
        return self._refs.setdefault(id(ref), (len(self._refs), ref))[0]


def _simplified(value: Any) -> Any:
    # A tensor subclass that only keeps books, such as a value of a split model's state dict.
    if (as_plain := getattr(type(value), "as_plain_tensor", None)) is not None:
        return as_plain(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # The second kind is torch's own, such as the result of `topk`.
    if isinstance(value, tuple) and (hasattr(value, "_fields") or hasattr(value, "n_fields")):
        return tuple(value)
    kind = type(value)
    raise TypeError(
        f"a {kind.__module__}.{kind.__qualname__} needs pickle, and the receiver does not allow code. "
        f"Send plain data or a dataclass instead ({ALLOW_CODE})"
    )


def _is_cyclic(value: Any, above: set[int], cleared: set[int]) -> bool:
    if id(value) in above:
        return True
    if type(value) not in (dict, list, tuple) or id(value) in cleared:
        return False
    above.add(id(value))
    cyclic = any(_is_cyclic(child, above, cleared) for _, child in error_paths.items_of(value))
    above.remove(id(value))
    cleared.add(id(value))
    return cyclic


def _encodes(value: Any, options: Options) -> bool:
    try:
        # Whatever is wrong with a tensor shows before its data is copied.
        if imported("torch") and type(value) is torch.Tensor:
            TableWriter(options).add(value)
            return True
        _Encoder(options).encode(value)
    except Exception:
        return False
    return True
