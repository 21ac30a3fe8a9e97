"""Looks inside objects that are no containers, without running their classes' code."""

from __future__ import annotations

import gc
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None)})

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


def everything_in(
    value: Any, ends: Any, *, limit: int | None = None, in_globals: bool = False
) -> Iterator[Any]:
    """`value` and all that it holds, in attributes and closures too, nearest first and without plain values.

    It does not look inside `ends`, or at more than about `limit` things. `in_globals` takes in the globals
    that travel with a function.
    """
    pending, seen, left = deque([value]), {}, limit
    while pending:
        item = pending.popleft()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        yield item
        kind: Any = type(item)
        if left == 0 or not can_hold_data(kind) or issubclass(kind, ends):
            continue
        members = _held_by(item, in_globals) if kind is types.FunctionType else gc.get_referents(item)
        if left is not None:
            members = members[: (left + 1) // 2]  # One long list must not use it all up.
            left -= len(members)
        pending.extend(members)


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
