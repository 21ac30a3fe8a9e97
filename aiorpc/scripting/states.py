"""What one object of a script holds at one moment, and the three-way merge of two sets of changes to it.

An object has *items*, *attributes* and *data*, each of which may be empty. A kept object inside it counts
only by its identity, since it has a state of its own. An object whose insides cannot be reached is all data.
"""

from __future__ import annotations

import copy
import enum
import io
import itertools
import marshal
import operator
import pickle
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from aiorpc.codec import Reference, arrays, definitions, layouts
from aiorpc.lazy import is_tensor, torch, torch_private
from aiorpc.scripting import digests, generators
from aiorpc.utils.objects import ABSENT, ATOMS, attributes_of, cached_by_class, set_attribute, set_entry

_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_OPEN_TYPES = (*_CONTAINERS, types.SimpleNamespace, object)
_BY_IDENTITY = (*definitions.FUNCTIONS, type, types.ModuleType, types.CodeType, Reference)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_QUICK_ITEMS, _QUICK_BYTES = 512, 64 << 10

Fields = Any  # A list or a dict.


class Conflict(Exception):
    """Both sides have changed one field. The argument names it."""


class Ties(enum.Enum):
    """What a merge does with a field that both sides have changed."""

    AGREE = enum.auto()  # It raises unless the two values are equal.
    RAISE = enum.auto()  # The same, but equal numbers raise too: both may have counted up.
    OVERWRITE = enum.auto()


@cached_by_class
def _open_base(kind: type) -> Any:
    """The built-in type under a class that keeps all else in attributes. None if it hides something."""
    if kind is types.CellType:
        return kind
    for each in kind.__mro__:
        is_python = each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        has_own_layout = type(vars(each).get("__new__")) is types.BuiltinFunctionType
        if each not in _OPEN_TYPES and (has_own_layout or not is_python):
            return None
    base = next(each for each in _OPEN_TYPES if issubclass(kind, each))
    is_reduced = (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
    return None if base is object and is_reduced else base


def is_dense(obj: Any) -> bool:
    """Whether it is a tensor or an array whose data has a digest."""
    if type(obj) is np.ndarray:
        return arrays.is_plain(obj.dtype)
    return digests.is_own_data(obj)


def _items_of(obj: Any) -> Fields:
    base: Any = _open_base(type(obj))
    if base not in _CONTAINERS:
        return {}
    if base is set:
        return dict.fromkeys(set.__iter__(obj))
    return dict(base.items(obj)) if issubclass(base, dict) else list(base.__iter__(obj))


def _attributes_of(obj: Any) -> dict[str, Any]:
    if _open_base(type(obj)) is not None:
        return attributes_of(obj)
    if not digests.is_own_data(obj):
        return {}
    with torch_private.ignoring_subclasses():
        return {"requires_grad": obj.requires_grad, **vars(obj)}


def _set_items(obj: Any, old: Fields, new: Fields) -> None:
    base: Any = _open_base(type(obj))
    if base is set:
        set.difference_update(obj, old.keys() - new.keys())
        set.update(obj, new)
    elif type(new) is dict and len(new) >= len(old) and all(map(is_same, old, new)):
        for key, value in new.items():
            if old.get(key, ABSENT) is not value:
                base.__setitem__(obj, key, value)
    elif len(old) != len(new) or type(new) is dict or not all(map(operator.is_, old, new)):
        base.clear(obj)
        _set_items(obj, {}, new) if type(new) is dict else base.extend(obj, new)


def _set_attributes(obj: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    for name in {**old, **new}:
        if (value := new.get(name, ABSENT)) is old.get(name, ABSENT):
            continue
        if name == "requires_grad" and is_tensor(obj):
            obj.requires_grad_(value)
        else:
            set_attribute(obj, name, value)


def blank_like(obj: Any) -> Any:
    """An empty object of its type, or None if only unpickling can make one."""
    if (base := _open_base(type(obj))) is None:
        return None
    if base is deque:
        deque.clear(blank := copy.copy(obj))  # For its `maxlen`.
        return blank
    return base.__new__(type(obj))


def _is_scalar(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is str:
        return type(second) is str and first == second
    return _is_scalar(first) and _is_scalar(second) and marshal.dumps(first, 2) == marshal.dumps(second, 2)


class _Digester(pickle.Pickler):
    """Digests objects by pickling them. It names kept objects by their ids, and so keeps those alive."""

    def __init__(self, kept: Container[int]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.fast = True  # A memo would show which equal strings are one object.
        self._kept, self._root = kept, None
        self.held: dict[int, Any] = {}

    def counts_by_identity(self, obj: Any) -> bool:
        if id(obj) in self.held or id(obj) in self._kept or issubclass(type(obj), _BY_IDENTITY):
            self.held[id(obj)] = obj
            return True
        return False

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in ATOMS:
            return None
        if obj is self._root:
            self._root = None
            return None
        if self.counts_by_identity(obj):
            return id(obj)
        return self.digest(obj) if is_dense(obj) else None

    def digest(self, obj: Any) -> bytes:
        if type(obj) in _CONTAINERS and not obj:
            return b""
        if is_dense(obj):
            return digests.of_marks(digests.of_data(obj) if is_tensor(obj) else digests.of_array(obj))
        self._root = obj
        try:
            self.dump(obj)
            return digests.digest(self._file.getvalue())
        except Exception:
            return b"?"  # Such as a lock that the object has made as it was rebuilt.
        finally:
            self._root = None
            self._file.seek(0)
            self._file.truncate()


class _Table:
    """The items or the attributes of an object, as they were."""

    __slots__ = ("_digests", "_is_ordered", "_values")

    def __init__(self, values: Fields, digester: _Digester, is_ordered: bool = True) -> None:
        self._values, self._is_ordered = values, is_ordered
        self._digests: dict[Any, bytes] = {}  # Of the values that can change unnoticed.
        if values and not ATOMS.issuperset(map(type, _values_in(values))):
            for key, value in _pairs_in(values):
                if (
                    type(value) not in ATOMS
                    and not _is_scalar(value)
                    and not digester.counts_by_identity(value)
                ):
                    self._digests[key] = digester.digest(value)

    def __len__(self) -> int:
        return len(self._values)

    def _had(self, key: Any, value: Any, digester: _Digester) -> bool:
        old = self._values[key] if type(self._values) is list else self._values.get(key, ABSENT)
        if key not in self._digests:
            return is_same(old, value)
        return type(value) is type(old) and digester.digest(value) == self._digests[key]

    def matches(self, now: Fields, digester: _Digester) -> bool:
        old = self._values
        if len(now) != len(old) or not old:
            return len(now) == len(old)
        is_in_order = type(old) is list or all(map(operator.is_, old, now)) or all(map(is_same, old, now))
        if not is_in_order and (self._is_ordered or old.keys() != now.keys()):
            return False
        digested = self._digests
        if not digested and is_in_order and all(map(operator.is_, _values_in(old), _values_in(now))):
            return True
        for key, value in _pairs_in(now):
            was = old[key] if type(old) is list else old.get(key, ABSENT)
            if key not in digested:
                is_kept = value is was or is_same(was, value)
            elif is_kept := type(value) is type(was):  # Most are empty tables of hooks.
                is_kept = not (digested[key] or value) or digester.digest(value) == digested[key]
            if not is_kept:
                return False
        return True

    def merge(self, ours: Fields, theirs: Fields, ties: Ties, digester: _Digester) -> Fields:
        """Merges two descendants of this table. Where ours is unchanged it takes theirs, a newer copy."""
        if self.matches(ours, digester):
            return theirs
        # After `clear()` the worker's own entries should go too, but not after a `del` of each other one.
        is_emptied = len(self) > 0 and not theirs and ties is not Ties.OVERWRITE
        if is_emptied and type(ours) is dict and ours.keys() - self._values.keys():
            raise Conflict("the items")
        if type(ours) is dict:
            return self._merge_dicts(ours, theirs, ties, digester)
        if self.matches(theirs[: len(self)], digester):
            return ours + theirs[len(self) :]
        if len(ours) == len(theirs) == len(self):
            merged = self._merge_dicts(dict(enumerate(ours)), dict(enumerate(theirs)), ties, digester)
            return list(merged.values())
        if ties is Ties.OVERWRITE or (
            ties is Ties.AGREE and _Table(ours, digester).matches(theirs, digester)
        ):
            return theirs
        raise Conflict("the items")

    def _merge_dicts(self, ours: Fields, theirs: Fields, ties: Ties, digester: _Digester) -> Fields:
        merged = dict(ours)
        for key in dict.fromkeys(itertools.chain((key for key, _ in _pairs_in(self._values)), theirs)):
            own, other = ours.get(key, ABSENT), theirs.get(key, ABSENT)
            if not self._had(key, own, digester):
                if self._had(key, other, digester):
                    continue
                if ties is not Ties.OVERWRITE and not _agree(own, other, ties, digester):
                    raise Conflict(f"the entry {key!r:.100}")
            set_entry(merged, key, other)
        return merged


def _agree(own: Any, other: Any, ties: Ties, digester: _Digester) -> bool:
    if ties is Ties.RAISE and type(own) in (int, float):
        return False
    if is_same(own, other):
        return True
    is_comparable = type(own) is type(other) and not _is_scalar(own)
    return is_comparable and digester.digest(own) == digester.digest(other) != b"?"


def _values_in(fields: Fields) -> Any:
    return fields.values() if type(fields) is dict else fields


def _pairs_in(fields: Fields) -> Any:
    return fields.items() if type(fields) is dict else enumerate(fields)


class State:
    def __init__(self, obj: Any, kept: Container[int]) -> None:
        """`kept` has the ids of the objects that have states of their own."""
        self._digester = digester = _Digester(kept)
        self._items = _Table(_items_of(obj), digester, not issubclass(type(obj), set))
        self._attributes = _Table(_attributes_of(obj), digester, False)
        self._data = self._data_of(obj)
        size = digests.bytes_in(obj) if self._data is not None and is_dense(obj) else 0
        self.is_slow = len(self._items) >= _QUICK_ITEMS or size >= _QUICK_BYTES

    def _data_of(self, obj: Any) -> bytes | None:
        return None if _open_base(type(obj)) else self._digester.digest(obj)

    def matches(self, obj: Any) -> bool:
        return (
            self._items.matches(_items_of(obj), self._digester)
            and self._attributes.matches(_attributes_of(obj), self._digester)
            and self._data == self._data_of(obj)
        )

    def merge(
        self, ours: Any, theirs: Any, ties: Ties, their_state: State | None = None, was_written: bool = False
    ) -> Callable[[Any], Any]:
        """Raises `Conflict`, or returns what puts the result in an object and returns that or a stand-in.

        That object is `ours` or a blank. `was_written` says that their data counts as changed in any case.
        """
        digester = self._digester
        if type(ours) is not type(theirs):
            if ties is not Ties.OVERWRITE and not self.matches(ours):
                raise Conflict("the class")
            return lambda _: theirs
        old_items, old_attributes = _items_of(ours), _attributes_of(ours)
        items = self._items.merge(old_items, _items_of(theirs), ties, digester)
        attributes = self._attributes.merge(old_attributes, _attributes_of(theirs), ties, digester)
        own_data, other_data = (
            self._data_of(ours),
            their_state._data if their_state and is_dense(theirs) else self._data_of(theirs),
        )
        is_ours_new, is_theirs_new = own_data != self._data, was_written or other_data != self._data
        is_tie = is_ours_new and is_theirs_new and own_data != other_data
        if is_tie and ties is not Ties.OVERWRITE and not is_reseeded(theirs):
            raise Conflict("the values")

        def put_in(target: Any) -> Any:
            if own_data is not None and not is_dense(ours):
                return _merged_whole(ours, theirs, target is ours, is_ours_new, is_theirs_new)
            if own_data is not None:
                is_taken = is_theirs_new and own_data != other_data
                target = _merged_data(ours, theirs, target is ours, is_taken, was_written)
            is_ours = target is ours
            if own_data is None and _open_base(type(target)) in _CONTAINERS:
                _set_items(target, old_items if is_ours else _items_of(target), items)
            _set_attributes(target, old_attributes if is_ours else _attributes_of(target), attributes)
            return target

        return put_in


def count_writes(obj: Any) -> int:
    """How many writes to a tensor torch has counted. 0 for any other object."""
    return digests.count_writes(obj) if digests.is_own_data(obj) else 0


def is_reseeded(obj: Any) -> bool:
    """Such a generator owes nothing to its earlier state, so its change never conflicts."""
    return generators.is_generator(obj) and generators.is_newly_seeded(generators.core_of(obj))


def _merged_whole(ours: Any, theirs: Any, in_place: bool, is_ours_new: bool, is_theirs_new: bool) -> Any:
    if not is_theirs_new:
        return ours if is_ours_new or (in_place and generators.is_generator(ours)) else theirs
    if in_place and generators.is_generator(ours) and generators.core_of(ours) is ours:
        generators.copy_state(theirs, ours)
        return ours
    return theirs


def _merged_data(ours: Any, theirs: Any, in_place: bool, is_taken: bool, was_written: bool) -> Any:
    """Returns one of the two tensors or arrays, with their data if that `is_taken`, and else with ours."""
    if not is_tensor(ours):
        if is_taken and in_place and ours.flags.writeable and _have_one_layout(ours, theirs, "strides"):
            ours[...], is_taken = theirs, False
        return theirs if is_taken else ours
    with torch_private.ignoring_subclasses():
        if not is_taken:
            if in_place:
                return ours
            theirs.data, theirs.grad = ours.data, ours.grad
            return theirs
        if (
            not (in_place and ours.is_leaf and layouts.is_dense(ours) and layouts.is_dense(theirs))
            or ours.is_inference()
        ):
            return theirs
        torch_private.drop_gradient(ours)  # It was for other values.
        try:
            if not _have_one_layout(ours, theirs, "device") or ours.is_quantized:
                raise RuntimeError
            ours.data.copy_(theirs.data)
        except RuntimeError:  # Also if its elements overlap.
            ours.requires_grad_(ours.requires_grad and theirs.requires_grad).data = theirs.data
        if was_written:  # A graph that has saved the old values now fails, as it would at home.
            torch.autograd.graph.increment_version(ours)
    return ours


def _have_one_layout(first: Any, second: Any, also: str) -> bool:
    layout_of = operator.attrgetter("shape", "dtype", also)
    return layout_of(first) == layout_of(second)
