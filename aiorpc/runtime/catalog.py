"""The names that a worker answers to, and what callers may do with each."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from aiorpc.errors import ALLOW_CODE, NotFound, Unauthorized
from aiorpc.lazy import torch
from aiorpc.runtime.gates import Capacity
from aiorpc.runtime.inputs import OPEN, Outflow


@dataclasses.dataclass(frozen=True)
class Exposed:
    name: str
    target: Any
    kind: Literal["function", "class", "object"]
    methods: frozenset[str]
    grad: bool
    is_async: bool
    capacity: Capacity | None = None
    validators: Mapping[str | None, Callable[..., Any]] | None = None  # By method. None is the target itself.
    is_batched: bool = False
    is_internal: bool = False  # aiorpc's own, which middleware does not see.

    @property
    def handler(self) -> Any:
        """The target as it was given."""
        return self.target.function if self.is_batched else self.target

    def check_method(self, method: str) -> None:
        # The same answer whether or not the method exists, so that a caller learns nothing from it.
        if method not in self.methods:
            offered = ", ".join(sorted(self.methods)) or "none"
            raise NotFound(
                f"{self.name!r} exposes no method {method!r:.100} (see methods= of expose); "
                f"its methods: {offered}"
            )


_OUTFLOW = Exposed("streamed", Outflow, "class", frozenset([OPEN]), True, False, is_internal=True)


class Catalog:
    """What the runtime sees of a `Service`."""

    def __init__(self) -> None:
        self.by_name: dict[str, Exposed] = {}
        self.by_identity: dict[int, Exposed] = {}
        self.middleware: list[Callable[..., Any]] = []
        self.lifespans: list[Callable[[], Any]] = []
        self._unlisted: dict[str, Exposed] = {}

    def add(self, exposed: Exposed) -> None:
        self.by_name[exposed.name] = exposed
        if exposed.kind != "function":
            self.by_identity[id(exposed.target)] = exposed

    def remove(self, name: str) -> None:
        target = self.by_name.pop(name).target
        if not any(each.target is target for each in self.by_name.values()):
            self.by_identity.pop(id(target), None)

    def extended_by(self, internal: Catalog) -> Catalog:
        """A view that also answers to the names of `internal`, without listing them. Later additions show."""
        view = copy.copy(self)
        view._unlisted = {
            name: dataclasses.replace(each, is_internal=True) for name, each in internal.by_name.items()
        }
        return view

    def find(self, name: str) -> tuple[Exposed, str | None]:
        """What `name` stands for, and the method to call if that is an object."""
        exposed = self._unlisted.get(name) or self.by_name.get(name)
        method = "__call__"
        if exposed is None:
            owner, _, method = name.rpartition(".")
            exposed = self.by_name.get(owner)
            if exposed is None or exposed.kind != "object":
                raise self._not_found(name)
        if exposed.kind != "object":
            return exposed, None
        exposed.check_method(method)
        return exposed, method

    def find_object(self, name: str) -> Exposed:
        exposed = self.by_name.get(name)
        if exposed is None:
            raise self._not_found(name)
        if exposed.kind != "object":
            raise NotFound(f"{name!r} is a {exposed.kind}, not an object; use call() or remote()")
        return exposed

    def _not_found(self, name: str) -> NotFound:
        names = ", ".join(sorted(self.by_name)[:20]) or "nothing"
        return NotFound(f"the worker exposes no name {name!r:.100}; it exposes: {names}")

    def policy_of(self, value: object) -> Exposed | None:
        """The entry that says what may be done with `value`, if it is an exposed object or instance."""
        exposed = self.by_identity.get(id(value))
        if exposed is not None and exposed.kind == "object":
            return exposed
        return _OUTFLOW if type(value) is Outflow else self.by_identity.get(id(type(value)))

    def check_method(self, value: object, method: str) -> Exposed:
        exposed = self.policy_of(value)
        if exposed is None:
            raise Unauthorized(
                f"a {type(value).__name__} is not an exposed class or object, so its methods run only "
                f"where code is allowed ({ALLOW_CODE})"
            )
        exposed.check_method(method)
        return exposed

    def check_passed(self, arguments: Iterable[object]) -> None:
        """`by_value` would hand an exposed object out without middleware seeing a fetch."""
        for exposed in filter(None, map(self.policy_of, arguments)) if self.middleware else ():
            if exposed.kind == "object":
                raise Unauthorized(f"{exposed.name!r} cannot be passed by_value(); pass the ref itself")

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                **_summary(exposed.name, exposed.target),
                "kind": exposed.kind,
                "methods": [
                    _summary(method, as_called(exposed, method))
                    for method in sorted(exposed.methods - {"__call__"})
                ],
            }
            for exposed in self.by_name.values()
        ]


def is_async(function: object) -> bool:
    if type(function) is types.FunctionType and not vars(function):  # The usual case, and ten times quicker.
        return bool(function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def as_called(exposed: Exposed, method: str) -> Any:
    """The method without its `self`."""
    member = getattr(exposed.target, method, None)
    is_unbound = exposed.kind == "class" and inspect.isfunction(
        inspect.getattr_static(exposed.target, method, None)
    )
    return types.MethodType(member, exposed.target) if is_unbound and member else member


def _summary(name: str, member: Any) -> dict[str, Any]:
    try:
        signature = str(inspect.signature(member.forward if isinstance(member, torch.nn.Module) else member))
    except (TypeError, ValueError):
        signature = "(...)" if callable(member) else ""
    documented = member.func if isinstance(member, functools.partial) else member
    return {"name": name, "signature": signature, "doc": inspect.cleandoc(documented.__doc__ or "")}
