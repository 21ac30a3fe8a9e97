"""Looks inside objects that are no containers, without running their classes' code."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None)})
ABSENT: Any = object()  # The value of an attribute or a variable that does not exist.

_BUILT_IN_SLOTS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    defaultdict: ("default_factory",),
}
# Objects of these packages lead to everything in the process, and are no part of a value.
_MACHINERY = frozenset(
    {"aiorpc", "asyncio", "_asyncio", "uvloop", "logging", "threading", "concurrent", "grpc"}
)


def cached_by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Caches a function of a class, without keeping the class alive, or so the globals of its methods."""
    known: dict[int, T] = {}

    def cached(kind: Any) -> T:
        try:
            return known[id(kind)]
        except KeyError:
            weakref.finalize(kind, known.pop, id(kind), None).atexit = False
            return known.setdefault(id(kind), function(kind))

    return cached


@cached_by_class
def slots_of(kind: Any) -> dict[str, int]:
    """The attributes that instances keep outside `__dict__`, each with its base's position in the MRO."""
    slots = {}
    for position, base in enumerate(kind.__mro__):
        members = vars(base).items() if vars(base).get("__slots__") else ()
        names = [name for name, each in members if type(each) is types.MemberDescriptorType]
        slots.update(dict.fromkeys(_BUILT_IN_SLOTS.get(base, names), position))
    return slots


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's own attributes, from its `__dict__` and its slots."""
    kind = type(obj)
    found = dict(vars(obj)) if kind.__dictoffset__ else {}
    for name, position in slots_of(kind).items():
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            found[name] = vars(kind.__mro__[position])[name].__get__(obj)
    return found


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Sets one of `attributes_of(obj)`, or deletes it if the value is `ABSENT`."""
    if (position := slots_of(type(obj)).get(name)) is None:
        set_entry(vars(obj), name, value)
    else:
        slot = vars(type(obj).__mro__[position])[name]
        slot.__delete__(obj) if value is ABSENT else slot.__set__(obj, value)


def set_entry(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Sets an entry, or deletes it if the value is `ABSENT`."""
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def everything_in(value: Any, ends: Any, *, limit: int | None = None, in_globals: bool = False) -> list[Any]:
    """`value` and all that it holds, in closures too, nearest first and without plain values.

    It does not look inside `ends`, or at more than about `limit` things. `in_globals` takes in the globals
    that travel with a function.
    """
    pending, found, left = [value], {}, limit
    is_open: dict[type, bool] = {}
    for item in pending:
        kind: Any = type(item)
        if kind in ATOMS or id(item) in found:
            continue
        found[id(item)] = item
        if kind not in is_open:
            is_open[kind] = can_hold_data(kind) and not issubclass(kind, ends)
        if left == 0 or not is_open[kind]:
            continue
        members = _held_by(item, in_globals) if kind is types.FunctionType else gc.get_referents(item)
        if left is not None:
            members = members[: (left + 1) // 2]  # One long list must not use it all up.
            left -= len(members)
        pending += members
    return list(found.values())


def ids_held_by(value: Any) -> set[int]:
    """The ids of what `value` holds, down to the members of a pair in a table that is an attribute."""
    found: set[int] = set()
    level: list[Any] = [value]
    for _ in range(4):
        level = gc.get_referents(*(each for each in level if can_hold_data(type(each))))
        found.update(map(id, level))
    return found


def _held_by(function: Any, in_globals: bool) -> list[Any]:
    held = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if in_globals and (function.__module__ == "__main__" or "<" in function.__qualname__):
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            held += map(function.__globals__.get, code.co_names)
    return held


@cached_by_class
def can_hold_data(kind: Any) -> bool:
    is_machinery = str(kind.__module__).partition(".")[0] in _MACHINERY
    return not is_machinery and not issubclass(kind, type | types.ModuleType | types.FrameType)


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
