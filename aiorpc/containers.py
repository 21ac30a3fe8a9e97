"""Looking inside containers and other objects, and giving them other contents."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None)})

_MUTABLE: tuple[Any, ...] = (dict, list, deque)
# Objects of these packages lead to everything in the process, and are no part of a value.
_MACHINERY = frozenset(
    {"aiorpc", "asyncio", "_asyncio", "uvloop", "logging", "threading", "concurrent", "grpc"}
)


def children_of(value: Any, mappings: type[Any] = dict) -> dict[Any, Any] | None:
    """By key, index or field name. None if `value` is no container; `mappings` are those that count."""
    if isinstance(value, mappings):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def with_children(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A shallow copy of the same type, in which some children are replaced."""
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return getattr(type(container), "_make", type(container))(items)
    result = copy.copy(container)
    for key, item in changes.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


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
        if left == 0 or not _can_hold_data(kind) or issubclass(kind, ends):
            continue
        members = _held_by(item, in_globals) if kind is types.FunctionType else gc.get_referents(item)
        if left is not None:
            members = members[: (left + 1) // 2]  # One long list must not use it all up.
            left -= len(members)
        pending.extend(members)


def _held_by(function: Any, in_globals: bool) -> list[Any]:
    held = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if in_globals and (function.__module__ == "__main__" or "<" in function.__qualname__):
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            held += map(function.__globals__.get, code.co_names)
    return held


@functools.lru_cache(maxsize=1024)
def _can_hold_data(kind: Any) -> bool:
    is_machinery = str(kind.__module__).partition(".")[0] in _MACHINERY
    return not is_machinery and not issubclass(kind, type | types.ModuleType | types.FrameType)


def replace_in(value: Any, ends: Any, replaced: Callable[[Any], Any]) -> None:
    """Changes the holders in `value` in place. A tuple is for `replaced` to rebuild."""
    for holder in list(everything_in(value, ends)):
        kind: Any = type(holder)
        if _can_hold_data(kind) and not issubclass(kind, ends):
            for put, member in _settable_in(holder):
                if (new := replaced(member)) is not member:
                    with contextlib.suppress(AttributeError):  # It is read-only.
                        put(new)


def _settable_in(holder: Any) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """Each member, with a function that sets it and runs none of the class's own code."""
    kind: Any = type(holder)
    base = next((each for each in _MUTABLE if issubclass(kind, each)), None)
    if base is not None:
        items = list(dict.items(holder) if base is dict else enumerate(base.__iter__(holder)))
        yield from ((functools.partial(base.__setitem__, holder, key), member) for key, member in items)
    for descriptor in _attributes_of(kind):
        try:
            member = descriptor.__get__(holder)
        except (AttributeError, ValueError):  # An empty slot or cell.
            continue
        if descriptor.__name__ == "__dict__":
            yield from _settable_in(member)
        else:
            yield functools.partial(descriptor.__set__, holder), member


@functools.lru_cache(maxsize=1024)
def _attributes_of(kind: Any) -> list[Any]:
    """The descriptors of its instances' `__dict__` and slots. Reading those runs none of the class's code."""
    return [
        each
        for base in kind.__mro__
        for name, each in vars(base).items()
        if type(each) is types.MemberDescriptorType
        or (
            type(each) is types.GetSetDescriptorType and name in ("__dict__", "__defaults__", "cell_contents")
        )
    ]
