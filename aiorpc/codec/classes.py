"""The classes that have travelled by value. cloudpickle gives each a key, which its copies share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
"""Whether the class was defined in this process."""
keepers: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()
"""For a copy that keeps its state between calls, the script that may change it."""
by_key: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The original, or else the copy that was last given a keeper."""

_KEY = -2  # Its place among the arguments with which cloudpickle makes a class.


def key_in(args: tuple[Any, ...]) -> str:
    return args[_KEY]


def with_key(args: tuple[Any, ...], key: str) -> tuple[Any, ...]:
    return (*args[:_KEY], key, *args[_KEY + 1 :])


def separate_key(key: str, client: bytes) -> str:
    """The key of a second copy of a class, for another client of the same program."""
    return f"{key}/{client.hex()}"


def on_leaving(cls: type, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments with the key that other processes know."""
    key = key_in(args).partition("/")[0]
    if is_original.setdefault(cls, True):
        by_key[key] = cls
    return with_key(args, key)


def find_or_make(make: Callable[..., type], *args: Any) -> type:
    found = by_key.get(key_in(args))
    return make(*args) if found is None else found


def find(key: str) -> type:
    """Looks up a class that the sender knows to be here."""
    if (found := by_key.get(key)) is None:
        raise LookupError("the value's class no longer exists in this process")
    return found
