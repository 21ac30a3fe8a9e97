"""Looking inside containers and other objects, and giving them other contents."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from aiorpc.utils.objects import can_hold_data, everything_in

_MUTABLE: tuple[Any, ...] = (dict, list, deque)


def replace_in(value: Any, ends: Any, replaced: Callable[[Any], Any]) -> None:
    """Changes the holders in `value` in place. A tuple is for `replaced` to rebuild."""
    for holder in list(everything_in(value, ends)):
        kind: Any = type(holder)
        if can_hold_data(kind) and not issubclass(kind, ends):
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
