"""Looks inside a value, for every feature that has to find or replace its tensors.

A *container* is a list, a tuple, a deque, a mapping, a dataclass, or a type that is registered as one of
torch's pytrees. Subclasses count. Anything else is a *leaf*, and so is a module, an enum, or a mapping that
loads its values on demand.

Unlike torch's own functions, these go by identity. An object that appears twice is visited once and stays one
object, and a container may hold itself.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import types
from collections import UserDict, deque
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

from aiorpc.lazy import imported, is_tensor, numpy, torch, torch_private
from aiorpc.utils.objects import ATOMS, ids_held_by

_SEQUENCES = (list, tuple, deque)
_FINGERPRINT_DEPTH = 8


def leaves(value: Any, kind: Any = object) -> list[Any]:
    """The distinct leaves that are instances of `kind`, depth first. Numbers, text and None are left out."""
    return _walk(value, kind, None)


def containers(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    opened: dict[int, Any] = {}
    _walk(value, object, opened, is_leaf)
    return [container for container, _ in opened.values()]


def replace(
    value: Any,
    function: Callable[[Any], Any],
    kind: Any = object,
    *,
    copy_all: bool = False,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Returns `value` with `function(leaf)` in place of each of `leaves(value, kind)`, called in that order.

    Without `copy_all`, only the containers that lead to a changed leaf are copied, so the result may be
    `value` itself. `function` also gets whatever `is_leaf` accepts, even a container.
    """
    opened: dict[int, tuple[Any, Collection[Any]]] = {}
    found = _walk(value, kind, opened, is_leaf)
    copies = {id(leaf): new for leaf in found if (new := function(leaf)) is not leaf}
    if not (opened and (copies or copy_all)):
        return copies.get(id(value), value)
    return _Rebuilder(opened, copies, copy_all).rebuilt(value)


def children(value: Any) -> dict[Any, Any] | None:
    """A container's children by key, index or attribute name. None for a leaf."""
    kind = type(value)
    if kind is dict:
        return value
    if kind in ATOMS or issubclass(kind, enum.Enum):
        return None
    if issubclass(kind, _SEQUENCES):
        return dict(enumerate(value))
    if imported("torch") and issubclass(kind, (torch.Tensor, torch.nn.Module)):
        return None
    if issubclass(kind, Mapping):
        return dict(value.items()) if _holds_its_values(value) else None
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
        return fields | getattr(value, "__dict__", {})  # `__post_init__` may have added some.
    node = _as_pytree(value)
    return node and dict(enumerate(node[0]))


def with_children(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A shallow copy of the same type, in which some children are replaced."""
    if _is_mutable(container):
        return _fill(_shallow_copy(container), changes)
    new = {**children(container), **changes}  # type: ignore[dict-item]
    kind: Any = type(container)
    if isinstance(container, Mapping):
        return kind(new)
    if not issubclass(kind, tuple):
        return _as_pytree(container)[2](list(new.values()))
    try:
        result = tuple.__new__(kind, new.values())  # A subclass's constructor may take other arguments.
    except TypeError:  # It is written in C, like the result of `topk`.
        return kind(list(new.values()))
    if hasattr(container, "__dict__"):
        vars(result).update(vars(container))
    return result


def has_changed(container: Any, earlier: dict[Any, Any]) -> bool:
    """Whether it has other children than the `earlier` ones."""
    now = children(container) or {}
    return _is_mutable(container) and (
        list(now) != list(earlier) or any(now[key] is not child for key, child in earlier.items())
    )


def set_children(container: Any, earlier: dict[Any, Any]) -> None:
    """Gives a container its `earlier` children again, in place, if it can be changed."""
    if not has_changed(container, earlier):
        return
    if isinstance(container, list | deque):
        container.clear()
        container.extend(earlier.values())
        return
    if isinstance(container, MutableMapping):
        container.clear()
    else:
        for name in (children(container) or {}).keys() - earlier.keys():
            object.__delattr__(container, name)
    _fill(container, earlier)


def constants(container: Any) -> Any:
    """What a container holds besides its children. Every copy gets that unchanged."""
    if issubclass(type(container), (*_SEQUENCES, Mapping)):
        return getattr(container, "__dict__", None)
    return None if dataclasses.is_dataclass(container) else _as_pytree(container)[1]


def fingerprint(value: Any, depth: int = _FINGERPRINT_DEPTH) -> Any:
    """A snapshot that is equal for equal values, NaN included. Later changes in place do not affect it."""
    if type(value) in ATOMS or not depth:
        return value if value == value else "nan"
    if is_tensor(value):
        own = value.detach().cpu().clone(memory_format=torch.contiguous_format)  # NumPy would pin its size.
        return value.shape, own.view(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.shape, value.tobytes()
    inside = children(value)
    if inside is None and (callable(value) or not hasattr(value, "__dict__")):
        return repr(value)
    pairs = (inside or getattr(value, "__dict__", {})).items()
    return [fingerprint(item, depth - 1) for pair in pairs for item in pair]


def _walk(
    value: Any, wanted: Any, opened: dict[int, Any] | None, is_leaf: Callable[[Any], bool] | None = None
) -> list[Any]:
    """Returns the leaves. It notes in `opened` each container with its children."""
    found, pending = [], [value]
    seen = {}  # It keeps them alive: a pytree may make its children anew, and their ids would be reused.
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if is_leaf is not None and is_leaf(item):
            found.append(item)
            continue
        if kind is tuple or kind is list:
            inside = item
        elif wanted is not object and issubclass(kind, wanted):
            found.append(item)
            continue
        elif (inside := item if kind is dict else children(item)) is None:
            if wanted is object:
                found.append(item)
            continue
        pending += reversed(inside.values() if type(inside) is dict else inside)
        if opened is not None:
            opened[id(item)] = item, inside
    return found


class _Rebuilder:
    """Copies the containers that lead to a replaced leaf."""

    def __init__(self, opened: dict[int, Any], copies: dict[int, Any], copy_all: bool) -> None:
        """`copies` starts with the new leaves, by the ids of the old ones."""
        self._opened, self._copies = opened, copies
        slots: dict[int, list[tuple[int, Any, Any]]] = {}
        for holder, (_, inside) in opened.items():
            for key, child in inside.items() if type(inside) is dict else enumerate(inside):
                if type(child) not in ATOMS:
                    slots.setdefault(id(child), []).append((holder, key, child))
        # For each container that is to be copied, the children that change.
        self._outdated: dict[int, dict[Any, Any]] = {key: {} for key in opened} if copy_all else {}
        changed = [*copies, *self._outdated]
        for each in changed:
            for holder, key, child in slots.pop(each, ()):
                self._outdated.setdefault(holder, {})[key] = child
                changed.append(holder)

    def rebuilt(self, value: Any) -> Any:
        # Mutable containers are copied first and filled last, so that a cycle leads to the copy.
        mutable = [key for key in self._outdated if _is_mutable(self._opened[key][0])]
        self._copies.update((key, _shallow_copy(self._opened[key][0])) for key in mutable)
        for key in mutable:
            _fill(self._copies[key], self._new_children(key))
        return self._copy_of(value)

    def _new_children(self, holder: int) -> dict[Any, Any]:
        return {key: self._copy_of(child) for key, child in self._outdated[holder].items()}

    def _copy_of(self, item: Any) -> Any:
        if id(item) not in self._copies:
            self._copies[id(item)] = with_children(item, self._new_children(id(item)))
        return self._copies[id(item)]


def _as_pytree(value: Any) -> Any:
    return torch_private.take_apart(value) if imported("torch") else None


def _holds_its_values(mapping: Mapping[Any, Any]) -> bool:
    """False for a shelf or a dataset, which would load all its values if it were looked into."""
    if isinstance(mapping, dict | UserDict | types.MappingProxyType) or _as_pytree(mapping):
        return True
    held = ids_held_by(mapping)
    with contextlib.suppress(Exception):  # Such as a file that is closed.
        return all(id(each) in held for each in mapping.values())
    return False


def _is_mutable(container: Any) -> bool:
    kind = type(container)
    if issubclass(kind, (tuple, Mapping)):
        return issubclass(kind, MutableMapping)
    return issubclass(kind, _SEQUENCES) or dataclasses.is_dataclass(kind)


def _shallow_copy(container: Any) -> Any:
    result = copy.copy(container)
    if isinstance(result, Mapping) and not isinstance(result, dict) and not hasattr(result, "__copy__"):
        # The copy would share the dict that has the items.
        vars(result).update(
            {name: each.copy() for name, each in vars(result).items() if isinstance(each, dict)}
        )
    return result


def _fill(container: Any, changes: Mapping[Any, Any]) -> Any:
    has_items = isinstance(container, list | deque | Mapping)
    for key, child in changes.items():
        container.__setitem__(key, child) if has_items else object.__setattr__(container, key, child)
    return container
