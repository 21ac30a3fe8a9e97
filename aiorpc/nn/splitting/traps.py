"""A call that was put off may change an object, such as a cache. Using that object makes the call."""

from __future__ import annotations

from typing import Any

from torch import nn

from aiorpc.nn.splitting import pending
from aiorpc.nn.splitting.snapshots import cached_by_class

_PLAIN = "__aiorpc_plain__"


def can_catch(kind: type) -> bool:
    return _trap_for(plain(kind)) is not None


def plain(kind: type) -> type:
    return vars(kind).get(_PLAIN, kind)


def arm(target: Any) -> None:
    object.__setattr__(target, "__class__", _trap_for(plain(type(target))))


def disarm(target: Any) -> None:
    object.__setattr__(target, "__class__", plain(type(target)))


@cached_by_class
def _trap_for(kind: Any) -> type | None:
    """A subclass, if that harms nothing and all use of an instance goes through its attributes."""
    is_watched = any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
    if is_watched or kind is object or kind.__new__ is not object.__new__ or issubclass(kind, nn.Module):
        return None

    def flushing(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            pending.flush()
            return getattr(kind, name)(self, *args)

        return method

    methods = {name: flushing(name) for name in ("__getattribute__", "__setattr__", "__delattr__")}
    namespace = {"__slots__": (), "__module__": kind.__module__, _PLAIN: kind, **methods}
    return type(kind)(kind.__name__, (kind,), namespace)
