"""Finds what the collector would free if we did not hold it. A list takes no weak reference to tell by."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

_MAX_REFERENCES = 50_000  # Looking at fewer than all only makes more look alive.


def ids_of_garbage(roots: Iterable[Any], is_held: Callable[[Any], bool]) -> set[int]:
    """Those under the roots that only each other refer to, but for one reference each where `is_held`."""
    found, parts = _graph_under(roots)
    found[0] = object()  # Its count is that of the references made here.
    counts = dict(zip(found, list(map(sys.getrefcount, found.values())), strict=True))
    for key in found:
        counts[key] -= is_held(found[key])
        for part in parts.get(key, ()):
            counts[part] -= 1
    garbage = {key for key, count in counts.items() if count == counts[0]}
    alive = list(found.keys() - garbage)
    for key in alive:
        alive += (reached := garbage.intersection(parts.get(key, ())))
        garbage -= reached
    return garbage - {0}


def _graph_under(roots: Iterable[Any]) -> tuple[dict[int, Any], dict[int, list[int]]]:
    found = {id(each): each for each in roots}
    parts: dict[int, list[int]] = {}
    pending, left = list(found), _MAX_REFERENCES
    for key in pending:
        if left <= 0:
            break
        held = gc.get_referents(found[key])[: (left + 1) // 2]  # One long list must not use it all up.
        left -= len(held)
        held = list(filter(_may_be_garbage, held))
        parts[key] = list(map(id, held))
        pending += (new := {id(each): each for each in held if id(each) not in found})
        found |= new
    return found, parts


def _may_be_garbage(value: Any) -> bool:
    """Modules, their globals and their classes lead to everything."""
    if issubclass(kind := type(value), type):
        return "<locals>" in value.__qualname__
    is_module = issubclass(kind, types.ModuleType) or (kind is dict and "__name__" in value)
    return gc.is_tracked(value) and not is_module
