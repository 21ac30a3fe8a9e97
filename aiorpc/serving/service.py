"""What a worker offers."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, overload

from aiorpc.config import MAX_NAME_LENGTH, is_name
from aiorpc.lazy import imported, torch
from aiorpc.runtime.catalog import Catalog, Exposed, as_called, is_async
from aiorpc.runtime.gates import Capacity
from aiorpc.serving.batching import Batch, Batched
from aiorpc.serving.signatures import callers_signature

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_UNSET: Any = object()


class Service:
    """A set of functions, classes and objects that clients may call by name."""

    def __init__(self) -> None:
        self._catalog = Catalog()

    def __repr__(self) -> str:
        return f"<aiorpc.Service: {', '.join(self._catalog.by_name) or 'empty'}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._catalog.by_name, self._catalog.middleware, self._catalog.lifespans

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._catalog = Catalog()
        by_name, self._catalog.middleware, self._catalog.lifespans = state
        for exposed in by_name.values():
            self._catalog.add(exposed)

    def middleware(self, function: F) -> F:
        """Runs `await function(call, next)` around every call. The first to be added is the outermost.

        `call` is `current()`. `await next()` runs the handler and gives its result, or a stream to its end.

        It may return something else. Context variables that it sets reach the handler, unless that is
        batched. An object stays locked until it returns. A handler's calls on a ref to an exposed object
        count as those of the caller who gave it the ref, and such an object cannot be passed `by_value()`.
        """
        if not (is_async(function) or is_async(type(function).__call__)):
            raise TypeError(f"middleware is an `async def` of (call, next), unlike {function!r:.80}")
        self._catalog.middleware.append(function)
        return function

    def lifespan(self, function: F) -> F:
        """Runs a generator up to its `yield` before the worker is ready, and the rest after its last call."""
        inner = inspect.unwrap(function)
        if not (inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner)):
            raise TypeError(f"a lifespan is a function with one `yield`, unlike {function!r:.80}")
        self._catalog.lifespans.append(function)
        return function

    @overload
    def expose(
        self,
        target: T,
        *,
        name: str | None = ...,
        methods: Iterable[str] | None = ...,
        grad: bool = ...,
        batch: Batch | None = ...,
        concurrency: int | None = ...,
        max_queue: int | None = ...,
        validate: bool = ...,
    ) -> T: ...

    @overload
    def expose(
        self,
        *,
        name: str | None = ...,
        methods: Iterable[str] | None = ...,
        grad: bool = ...,
        batch: Batch | None = ...,
        concurrency: int | None = ...,
        max_queue: int | None = ...,
        validate: bool = ...,
    ) -> Callable[[T], T]: ...

    def expose(
        self,
        target: Any = _UNSET,
        *,
        name: str | None = None,
        methods: Iterable[str] | None = None,
        grad: bool = False,
        batch: Batch | None = None,
        concurrency: int | None = None,
        max_queue: int | None = None,
        validate: bool = False,
    ) -> Any:
        """Offers a function, a class or an object, and returns it. Works as a decorator too.

        `methods` lists what clients may call on the object, or on instances of the class. The default is
        `forward` for a `torch.nn.Module`, and otherwise the public methods that its own class defines.
        Without `grad`, the code runs under `no_grad`.
        With `batch`, concurrent calls of a function reach it as one call: see `Batch`.
        At most `concurrency` calls run and `max_queue` wait; more get `Overloaded`. With `validate`, pydantic
        checks and converts the arguments by their annotations.
        """
        if target is _UNSET:
            limits = {"concurrency": concurrency, "max_queue": max_queue, "validate": validate}
            return functools.partial(
                self.expose, name=name, methods=methods, grad=grad, batch=batch, **limits
            )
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
        capacity = _capacity_of(exposed, batch, concurrency, max_queue)
        if batch is not None:
            exposed = _batched(exposed, batch, concurrency)
        validators = _validators_of(exposed) if validate else None
        exposed = dataclasses.replace(exposed, capacity=capacity, validators=validators)
        earlier = self._catalog.by_identity.get(id(target))
        if earlier is not None and _policy(earlier) != _policy(exposed):
            raise ValueError(
                f"{name!r} is already exposed as {earlier.name!r}, with other methods or options"
            )
        self._catalog.add(exposed)
        return target


def catalog_of(service: Service | None) -> Catalog:
    return Catalog() if service is None else service._catalog


def _policy(exposed: Exposed) -> tuple[Any, ...]:
    """A ref knows its object, and not the name by which it was found."""
    return exposed.methods, exposed.grad, exposed.capacity, exposed.validators is None


def _capacity_of(
    exposed: Exposed, batch: Any, concurrency: int | None, max_queue: int | None
) -> Capacity | None:
    given = {"concurrency": concurrency, "max_queue": max_queue}
    for (name, count), least in zip(given.items(), (1, 0), strict=True):
        if count is not None and (type(count) is not int or count < least):
            raise ValueError(f"{name} is an int of at least {least}, not {count!r}")
    if concurrency is None and max_queue is None:
        return None
    in_words = ", ".join(f"{name}={count}" for name, count in given.items() if count is not None)
    if isinstance(batch, Batch):  # Its calls have to wait in the batcher, or batches would not fill.
        running = min(concurrency or batch.max_size, batch.max_size)
        return None if max_queue is None else Capacity(running + max_queue, 0, in_words)
    if concurrency is None:
        raise ValueError("max_queue needs concurrency, which says when calls begin to wait")
    return Capacity(concurrency, math.inf if max_queue is None else max_queue, in_words)


def _validators_of(exposed: Exposed) -> dict[str | None, Any]:
    from aiorpc.serving.validation import Validator

    handlers: dict[str | None, Any] = {method: as_called(exposed, method) for method in exposed.methods}
    if exposed.kind != "object":
        handlers[None] = exposed.handler
    if "__call__" in handlers and exposed.kind == "object":
        handlers["__call__"] = exposed.target
    elif "__call__" in handlers and imported("torch") and issubclass(exposed.target, torch.nn.Module):
        handlers["__call__"] = as_called(exposed, "forward")
    validators = {}
    for method, handler in handlers.items():
        name = exposed.name if method in (None, "__call__") else f"{exposed.name}.{method}"
        try:
            validators[method] = Validator(name, callers_signature(handler, is_batched=exposed.is_batched))
        except (NameError, ValueError) as error:
            raise TypeError(f"validate=True cannot read the annotations of {name!r}: {error}") from None
    return validators


def _batched(exposed: Exposed, batch: Batch, concurrency: int | None) -> Exposed:
    if exposed.kind != "function":
        raise ValueError(
            f"batch= applies to functions, not to the {exposed.kind} {exposed.name!r}; expose a bound "
            "method, or a function that calls it"
        )
    if exposed.grad:
        raise ValueError("batch= cannot go with grad=True: a batch would join its callers' graphs into one")
    if isinstance(batch, Batch) and concurrency is not None:
        batch = dataclasses.replace(batch, max_size=min(batch.max_size, concurrency))
    target = Batched(exposed.name, exposed.target, batch)
    return dataclasses.replace(exposed, target=target, is_async=True, is_batched=True)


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
    if listed is None and imported("torch") and issubclass(cls, torch.nn.Module):
        listed = ["forward"]  # Its other methods, such as `reset_parameters`, were not written for clients.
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
