"""Long lists, written a column at a time, so that C code visits the items and Python only the columns.

A list of records becomes one list for each key, a list of lists their lengths and one list of all their
items, and so on, until a column holds one kind of number or text. `payload.proto` has the format.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiorpc.codec import arrays
from aiorpc.codec.keys import MAX_COLLISIONS, as_keys
from aiorpc.utils.objects import ATOMS

SHORTEST = 24  # Fewer items are written sooner one by one.
_MOST_FIELDS = 256
_LARGEST_MEAN_BYTES = 16 << 10  # Larger arrays gain more from a buffer of their own.
_LONGEST_MEAN_TEXT = 1 << 10  # Longer strings and bytes take more time to join than to visit.
_SEQUENCES = {"lists": list, "tuples": tuple, "sets": set, "frozen_sets": frozenset}
_CONTAINERS = frozenset({dict, *_SEQUENCES.values()})

# How many levels of `max_depth` lie between a column and its parts, if not one.
LEVELS = {"mixed": 0, "only": -1}

_flatten = itertools.chain.from_iterable


class Column(NamedTuple):
    kind: str
    counts: bytes = b""  # One number for each item. So no short message stands for a huge value.
    data: bytes = b""
    parts: Sequence[list[Any]] = ()


class Tangled(Exception):
    """The value may contain itself. Taken apart level by level, it would grow without end."""


Reserve = Callable[[int], None]  # Raises if so many more bytes would not fit the message.


def kind_of(items: list[Any]) -> type | None:
    """The type that all of them have."""
    kinds = list(map(type, items))
    return kinds[0] if kinds.count(kinds[0]) == len(kinds) else None


def take_apart(items: list[Any], kind: type | None, reserve: Reserve) -> Column | None:
    """None if the items, whose `kind_of` this is, are better written one by one."""
    if kind in _WRITERS:
        return _WRITERS[kind](items, reserve)
    if kind in _CONTAINERS:
        _check_untangled(items, kind)
        reserve(sum(map(len, items)))
        # Copies, since another thread may change them between one pass and the next.
        return _dicts(list(map(dict.copy, items))) if kind is dict else _sequences(items, kind)
    return _scalars(items) if kind is not None and issubclass(kind, np.number | np.bool_) else None


def _numbers(values: Sequence[int]) -> bytes:
    """The size of each, and then the values."""
    wide = np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)
    most = max(int(wide.max(initial=0)), ~int(wide.min(initial=0)))
    size = next(size for size in (1, 2, 4, 8) if most < 1 << 8 * size - 1)
    return bytes([size]) + wide.astype(f"<i{size}", copy=False).tobytes()


def _zeros(count: int) -> bytes:
    return b"\1" + bytes(count)


def _ints(items: list[int], _: Reserve) -> Column | None:
    try:
        return Column("ints", _numbers(items))
    except struct.error:
        return None


def _strings(items: list[str], reserve: Reserve) -> Column | None:
    reserve(size := sum(map(len, items)))
    if size > len(items) * _LONGEST_MEAN_TEXT:
        return None
    data = "\0".join(items).encode("utf-8", "surrogatepass")
    return Column("strings", data=data) if data.count(0) == len(items) - 1 else None


def _bytes(items: list[bytes], reserve: Reserve) -> Column | None:
    reserve(size := sum(lengths := list(map(len, items))))
    is_short = size <= len(items) * _LONGEST_MEAN_TEXT
    return Column("bytes", _numbers(lengths), b"".join(items)) if is_short else None


def _scalars(items: list[Any]) -> Column | None:
    dtype = items[0].dtype
    if dtype.kind not in "biufc" or np.dtype(dtype.str).type is not type(items[0]):
        return None
    return Column("scalars", data=dtype.str.encode() + b" " + np.array(items, dtype).tobytes())


def _arrays(items: list[np.ndarray], reserve: Reserve) -> Column | None:
    dtypes = list(map(operator.attrgetter("dtype"), items))
    distinct = dict(zip(map(id, dtypes), dtypes, strict=True)).values()
    shapes = list(map(operator.attrgetter("shape"), items))
    if len({each.str if each.kind in "biufc" and arrays.is_plain(each) else None for each in distinct}) > 1:
        return None
    dtype = dtypes[0]
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    if dtype.kind not in "biufc" or not arrays.is_plain(dtype) or size > len(items) * _LARGEST_MEAN_BYTES:
        return None
    if has_repeats(items):  # They have to stay one.
        return None
    reserve(size)
    dimensions = list(map(len, shapes))
    data = b"".join([dtype.str.encode() + b" ", *map(np.ndarray.tobytes, items)])
    return Column("arrays", _numbers(dimensions), data, [list(_flatten(shapes))])


def has_repeats(items: list[Any]) -> bool:
    ids = np.sort(np.fromiter(map(id, items), np.intp, len(items)))
    return bool((ids[1:] == ids[:-1]).any())


def _check_untangled(items: list[Any], kind: type) -> None:
    if has_repeats(items):
        distinct = dict(zip(map(id, items), items, strict=True)).values()
        if not ATOMS.issuperset(
            map(type, _flatten(map(dict.values, distinct) if kind is dict else distinct))
        ):
            raise Tangled


def _sequences(items: list[Any], kind: type) -> Column:
    items = items if kind is tuple else list(map(tuple, items))
    lengths, flat = list(map(len, items)), _joined(items)
    if kind is tuple and 0 < (width := lengths[0]) <= len(items) and lengths.count(width) == len(items):
        return Column("rows", _zeros(len(items)), parts=[flat[at::width] for at in range(width)])
    name = next(name for name, each in _SEQUENCES.items() if each is kind)
    return Column(name, _numbers(lengths), parts=[flat])


def _dicts(items: list[dict[Any, Any]]) -> Column:
    keys, values, first = _joined(items), _joined(map(dict.values, items)), list(items[0])
    has_fields = len(items) > 1 and 0 < (width := len(first)) <= _MOST_FIELDS and kind_of(keys) is str
    if has_fields and keys == first * len(items):
        return Column(
            "records", _zeros(len(items)), parts=[first, *(values[at::width] for at in range(width))]
        )
    return Column("dicts", _numbers(list(map(len, items))), parts=[keys, values])


def _joined(parts: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, parts, [])


def _mixed(items: list[Any], _: Reserve) -> Column | None:
    kinds = list(map(type, items))
    numbers = dict(zip(dict.fromkeys(kinds), itertools.count()))
    if len(numbers) > min(len(items) // SHORTEST + 1, 16):
        return None
    tags = bytes(map(numbers.__getitem__, kinds))
    chosen = ((np.frombuffer(tags, np.uint8) == number).tobytes() for number in numbers.values())
    return Column("mixed", b"\1" + tags, parts=[list(itertools.compress(items, each)) for each in chosen])


_WRITERS: dict[type | None, Callable[[list[Any], Reserve], Column | None]] = {
    int: _ints,
    float: lambda items, _: Column("floats", data=struct.Struct(f"<{len(items)}d").pack(*items)),
    bool: lambda items, _: Column("bools", b"\1" + bytes(items)),
    type(None): lambda items, _: Column("nones", _zeros(len(items))),
    str: _strings,
    bytes: _bytes,
    np.ndarray: _arrays,
    None: _mixed,
}


# Reading. Nothing in a column is trusted.


def counts_in(data: bytes) -> np.ndarray:
    if data and data[0] not in (1, 2, 4, 8):
        raise ValueError("a column's numbers are of no known size")
    return np.frombuffer(data, f"<i{data[0]}", offset=1) if data else np.empty(0, np.int8)


def put_together(kind: str, counts: np.ndarray, data: memoryview, parts: Sequence[Any]) -> Any:
    if any(type(each) is not list for each in parts):
        raise ValueError("a part of a column is not a list")
    if kind in _SEQUENCES:
        (flat,) = parts
        pieces = _cut(flat, counts)
        if kind in ("sets", "frozen_sets") and counts.max(initial=0) > MAX_COLLISIONS:
            pieces = map(as_keys, pieces)
        return list(pieces if kind == "lists" else map(_SEQUENCES[kind], pieces))
    outline: list[Any] = [kind, *parts]
    match outline:
        case ["ints"]:
            return counts.tolist()
        case ["bools"]:
            return counts.astype(bool).tolist()
        case ["nones"]:
            return [None] * len(counts)
        case ["floats"]:
            return np.frombuffer(data, "<f8").tolist()
        case ["strings"]:
            return str(data, "utf-8", "surrogatepass").split("\0")
        case ["bytes"]:
            return list(_cut(bytes(data), counts))
        case ["scalars"]:
            return list(_typed(data))
        case ["arrays", lengths] if _are_shapes(lengths, counts):
            return _read_arrays(list(map(tuple, _cut(lengths, counts))), _typed(data))
        case ["only", [value]]:
            return value
        case ["rows", *fields] if _fit(fields, counts):
            return list(zip(*fields, strict=True))
        case ["records", keys, *fields] if _fit(fields, counts) and kind_of(keys) is str:
            records = list(map(dict.copy, itertools.repeat(dict.fromkeys(keys), len(counts))))
            for key, field in zip(keys, fields, strict=True):
                deque(map(operator.setitem, records, itertools.repeat(key), field), 0)
            return records
        case ["dicts", keys, values]:
            pieces = _cut(keys, counts)
            pieces = map(as_keys, pieces) if counts.max(initial=0) > MAX_COLLISIONS else pieces
            return list(map(dict, map(zip, pieces, _cut(values, counts))))
        case ["mixed", *_] if _are_tags(counts, parts):
            return list(map(next, map(list(map(iter, parts)).__getitem__, counts.tolist())))
    raise ValueError(f"a column of {kind!r:.40} is unknown, or does not fit its parts")


def _fit(fields: Sequence[list[Any]], counts: np.ndarray) -> bool:
    return set(map(len, fields)) == {len(counts)}


def _are_shapes(lengths: list[Any], dimensions: np.ndarray) -> bool:
    are_ints = set(map(type, lengths)) <= {int} and dimensions.max(initial=0) <= 64
    return bool(are_ints) and min(lengths, default=0) >= 0 and max(lengths, default=0) < 1 << 63


def _are_tags(tags: np.ndarray, parts: Sequence[list[Any]]) -> bool:
    is_in_range = tags.min(initial=0) >= 0 and tags.max(initial=0) < len(parts)
    return bool(is_in_range) and np.bincount(tags, minlength=len(parts)).tolist() == list(map(len, parts))


def _cut(flat: Any, lengths: np.ndarray | list[int]) -> Iterator[Any]:
    lengths = lengths if isinstance(lengths, list) else lengths.tolist()
    edges = [0, *itertools.accumulate(lengths)]
    if min(lengths, default=0) < 0 or edges[-1] != len(flat):
        raise ValueError("a column's lengths do not add up to its items")
    return map(flat.__getitem__, map(slice, edges, edges[1:]))


def _typed(data: memoryview) -> np.ndarray:
    name = bytes(data[:8]).partition(b" ")[0]
    if name[1:2] not in (b"b", b"i", b"u", b"f", b"c") or not name[2:].isdigit():
        raise ValueError("a column's dtype is not that of a number")
    return np.frombuffer(data, name.decode(), offset=len(name) + 1)


def _read_arrays(shapes: list[tuple[int, ...]], flat: np.ndarray) -> list[np.ndarray]:
    pieces = _cut(flat, list(map(math.prod, shapes)))
    return list(map(np.ndarray.copy, map(np.ndarray.reshape, pieces, shapes)))
