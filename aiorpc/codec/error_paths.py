"""Finds the part of a value that cannot be sent, and names it as the user would."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import reprlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from aiorpc.codec import bytecode, definitions

Steps = Iterable[tuple[str, Any]]

_KEYS = reprlib.Repr()  # It survives a `__repr__` that raises.
_KEYS.maxstring = 100
_WRAPPED = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}


@dataclasses.dataclass
class Search:
    can_send: Callable[[Any], bool]
    allows_code: bool
    _seen: dict[int, Any] = dataclasses.field(default_factory=dict)

    def path_among(self, steps: Steps, depth: int) -> str | None:
        """The path to a part that cannot be sent. None if all that fails leads back to where it has been."""
        leads_back = False
        for step, part in steps if depth else ():
            if id(part) in self._seen:
                leads_back = True
            elif not self.can_send(part):
                self._seen[id(part)] = part
                inside = _parts_of(part) if self.allows_code else items_of(part)
                if (rest := self.path_among(inside, depth - 1)) is not None:
                    return step + rest
                leads_back = True
        return None if leads_back else ""


def items_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield f".keys()[{_KEYS.repr(key)}]", key
            yield f"[{_KEYS.repr(key)}]", item
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{each.name}", getattr(value, each.name, None)) for each in dataclasses.fields(value))


def _parts_of(value: Any) -> Steps:
    kind = type(value)
    if kind in definitions.FUNCTIONS:
        return (
            [(".__wrapped__", value.__wrapped__)] if definitions.is_wrapper(value) else _variables_of(value)
        )
    if kind in _WRAPPED:
        return [(f".{name}", getattr(value, name)) for name in _WRAPPED[kind]]
    if isinstance(value, type):
        own = [(f".{name}", each) for name, each in vars(value).items() if name[0] != "_" or callable(each)]
        return [*own, *((f".__bases__[{index}]", base) for index, base in enumerate(value.__bases__))]
    steps = list(items_of(value))
    if not steps and kind.__reduce__ is object.__reduce__ and not isinstance(value, types.ModuleType):
        # A module's hooks stay behind, so they are never to blame.
        steps = [(f".{name}", each) for name, each in _state_of(value).items() if "_hooks" not in name]
    return [*steps, (".__class__", kind)] if definitions.goes_by_value(kind) else steps


def _state_of(value: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        if type(state := value.__getstate__() if hasattr(value, "__getstate__") else vars(value)) is dict:
            return state
    return {}


def _variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    code, label = function.__code__, function.__name__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            yield f" -> {label}'s captured variable {name}", cell.cell_contents
    for name in bytecode.global_names(code):
        if name in function.__globals__:
            yield f" -> {label}'s global {name}", function.__globals__[name]
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, default in (defaults | (function.__kwdefaults__ or {})).items():
        yield f" -> {label}'s default {name}", default
    yield from ((f".{name}", each) for name, each in vars(function).items())
