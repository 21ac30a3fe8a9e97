"""What a worker offers."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, overload

from aiorpc.batching import Batch, Batched
from aiorpc.config import MAX_NAME_LENGTH, is_name
from aiorpc.lazy import imported, torch
from aiorpc.runtime.catalog import Catalog, Exposed, is_async

T = TypeVar("T")

_UNSET: Any = object()


class Service:
    """A set of functions, classes and objects that clients may call by name."""

    def __init__(self) -> None:
        self._catalog = Catalog()

    def __repr__(self) -> str:
        return f"<aiorpc.Service: {', '.join(self._catalog.by_name) or 'empty'}>"

    def __getstate__(self) -> dict[str, Exposed]:
        return self._catalog.by_name

    def __setstate__(self, by_name: dict[str, Exposed]) -> None:
        self._catalog = Catalog()
        for exposed in by_name.values():
            self._catalog.add(exposed)

    @overload
    def expose(
        self,
        target: T,
        *,
        name: str | None = ...,
        methods: Iterable[str] | None = ...,
        grad: bool = ...,
        batch: Batch | None = ...,
    ) -> T: ...

    @overload
    def expose(
        self,
        *,
        name: str | None = ...,
        methods: Iterable[str] | None = ...,
        grad: bool = ...,
        batch: Batch | None = ...,
    ) -> Callable[[T], T]: ...

    def expose(
        self,
        target: Any = _UNSET,
        *,
        name: str | None = None,
        methods: Iterable[str] | None = None,
        grad: bool = False,
        batch: Batch | None = None,
    ) -> Any:
        """Offers a function, a class or an object, and returns it. Works as a decorator too.

        `methods` lists what clients may call on the object, or on instances of the class. The default is
        the public methods that its own class defines. Without `grad`, the code runs under `no_grad`.
        With `batch`, concurrent calls of a function reach it as one call: see `Batch`.
        """
        if target is _UNSET:
            return functools.partial(self.expose, name=name, methods=methods, grad=grad, batch=batch)
        if isinstance(target, str):
            raise TypeError(f"expose() takes what to expose first; to rename it, pass name={target!r:.80}")
        kind = _kind_of(target)
        if name is None:
            name = getattr(target, "__name__", None) if kind != "object" else None
            if name is None or name == "<lambda>":
                raise ValueError(f"{target!r:.80} has no name of its own; pass name=")
        if not is_name(name):
            raise ValueError(f"a name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}")
        if name in self._catalog.by_name:
            raise ValueError(f"{name!r} is already exposed")
        if kind == "function" and methods is not None:
            raise ValueError(f"{name!r} is a function, so methods= does not apply")
        allowed = frozenset() if kind == "function" else _methods_of(target, kind, methods)
        exposed = Exposed(name, target, kind, allowed, bool(grad), kind == "function" and is_async(target))
        if batch is not None:
            exposed = _batched(exposed, batch)
        earlier = self._catalog.by_identity.get(id(target))
        if earlier is not None and (earlier.methods, earlier.grad) != (allowed, exposed.grad):
            raise ValueError(f"{name!r} is already exposed as {earlier.name!r}, with other methods or grad")
        self._catalog.add(exposed)
        return target


def catalog_of(service: Service | None) -> Catalog:
    return Catalog() if service is None else service._catalog


def _batched(exposed: Exposed, batch: Batch) -> Exposed:
    if exposed.kind != "function":
        raise ValueError(
            f"batch= applies to functions, not to the {exposed.kind} {exposed.name!r}; expose a bound "
            "method, or a function that calls it"
        )
    if exposed.grad:
        raise ValueError("batch= cannot go with grad=True: a batch would join its callers' graphs into one")
    return dataclasses.replace(exposed, target=Batched(exposed.name, exposed.target, batch), is_async=True)


def _kind_of(target: object) -> Literal["function", "class", "object"]:
    if inspect.isclass(target):
        return "class"
    if imported("torch") and isinstance(target, torch.nn.Module):
        return "object"
    if inspect.isroutine(target) or isinstance(target, functools.partial) or hasattr(target, "__wrapped__"):
        return "function"
    return "object"


def _methods_of(target: Any, kind: str, listed: Iterable[str] | None) -> frozenset[str]:
    cls = target if kind == "class" else type(target)
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if listed is None:
        names = {name for name, member in vars(cls).items() if name[0] != "_" and _is_method(member)}
        return frozenset(names | {"__call__"} if is_callable else names)
    if isinstance(listed, str):
        raise TypeError(f"methods= takes a list of names, such as [{listed!r}]")
    names = set(listed)
    for name in names:
        if not callable(getattr(target, name, None)) or (name == "__call__" and not is_callable):
            raise ValueError(f"{cls.__name__} has no method {name!r}")
    # Calling a module is how its `forward` is meant to run.
    return frozenset(names | {"__call__"} if is_callable and "forward" in names else names)


def _is_method(member: object) -> bool:
    return isinstance(member, classmethod) or (callable(member) and not inspect.isclass(member))
