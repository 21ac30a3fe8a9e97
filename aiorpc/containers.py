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

_HEAP_TYPE = 1 << 9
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
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})  # `__post_init__` may have added some.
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


def everything_in(value: Any, ends: Any) -> Iterator[Any]:
    """`value` and all that it holds, in attributes and closures too. It does not look inside `ends`."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) not in ATOMS and id(item) not in seen:
            seen[id(item)] = item
            yield item
            if not isinstance(item, ends):
                pending.extend(member for _, member in _members_of(item))


def replace_in(value: Any, ends: Any, replaced: Callable[[Any], Any]) -> None:
    """Changes the holders in `value` in place. A tuple is for `replaced` to rebuild."""
    for holder in [each for each in everything_in(value, ends) if not isinstance(each, ends)]:
        for key, member in _members_of(holder):
            if key is not None and (new := replaced(member)) is not member:
                if isinstance(key, types.MemberDescriptorType | types.GetSetDescriptorType):
                    with contextlib.suppress(AttributeError):  # It is read-only.
                        key.__set__(holder, new)
                else:
                    next(kind for kind in _MUTABLE if isinstance(holder, kind)).__setitem__(
                        holder, key[0], new
                    )


def _members_of(item: Any) -> list[tuple[Any, Any]]:
    """Each with how to set it: a descriptor, a key in a tuple of one, or None."""
    kind: Any = type(item)
    members: list[tuple[Any, Any]] = []
    if (
        issubclass(kind, type | types.ModuleType | types.FrameType)
        or str(kind.__module__).partition(".")[0] in _MACHINERY
    ):
        return members
    if issubclass(kind, dict):
        members = [((key,), member) for key, member in dict.copy(item).items()]
    elif issubclass(kind, list | deque):
        members = [((index,), member) for index, member in enumerate(list(item))]
    elif issubclass(kind, tuple | set | frozenset):
        members = [(None, member) for member in tuple(item)]
    elif kind is types.FunctionType:
        return [(None, item.__closure__), (vars(kind)["__defaults__"], item.__defaults__)]
    elif not kind.__flags__ & _HEAP_TYPE:  # Such as a mapping proxy, an iterator or a generator.
        members = [(None, member) for member in gc.get_referents(item)]
    for descriptor in _attributes_of(kind):
        with contextlib.suppress(AttributeError, ValueError):  # An empty slot or cell.
            members.append((descriptor, descriptor.__get__(item)))
    return members


@functools.lru_cache(maxsize=1024)
def _attributes_of(kind: Any) -> list[Any]:
    """The descriptors of its instances' `__dict__` and slots. Reading those runs none of the class's code."""
    return [
        each
        for base in kind.__mro__
        for name, each in vars(base).items()
        if type(each) is types.MemberDescriptorType
        or (type(each) is types.GetSetDescriptorType and name in ("__dict__", "cell_contents"))
    ]
