"""Streamed arguments. The caller keeps the iterable behind a ref, and the handler streams it from there."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, Generic, TypeVar

from aiorpc.protocol.owned import new_id, owned
from aiorpc.runtime.handles import Handle, Ref, make_ref

T = TypeVar("T")

OPEN = "open"


class Outflow:
    """What the caller keeps. Any holder of its ref may run `open`, and nothing else."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._is_taken = threading.Lock()

    def open(self) -> Any:
        items = self._items
        is_iterator = hasattr(items, "__next__") or hasattr(items, "__anext__")
        if is_iterator and not self._is_taken.acquire(blocking=False):
            raise RuntimeError("another call has already read from this streamed iterator")
        return items if hasattr(items, "__aiter__") else iter(items)


class Inflow(Generic[T]):
    """What a handler gets for a `streamed` argument. Iterate with `for` or `async for`."""

    def __init__(self, ref: Any) -> None:
        self._ref = ref
        self._stream: Any = None
        self.convert: Callable[[Any], T] = _as_it_is
        self.admit: Callable[[Any], Any] | None = None  # If it is set, items come with their history.

    def __reduce__(self) -> Any:
        raise TypeError("to pass a streamed argument on, wrap it in aiorpc.streamed() again")

    def _opened(self) -> Any:
        if self._stream is None:
            self._stream = self._ref.with_options(grad=self.admit is not None).stream(OPEN)
        return self._stream

    def __iter__(self) -> Inflow[T]:
        return self

    def __next__(self) -> T:
        return self.convert((self.admit or _as_it_is)(next(self._opened())))

    def __aiter__(self) -> Inflow[T]:
        return self

    async def __anext__(self) -> T:
        return self.convert((self.admit or _as_it_is)(await anext(self._opened())))


def _as_it_is(item: Any) -> Any:
    return item


def streamed(items: Iterable[T] | AsyncIterable[T]) -> Any:
    """As an argument, arrives as an iterator. Items are read only a few ahead of the handler."""
    if not hasattr(items, "__aiter__") and not isinstance(items, Iterable):
        raise TypeError(f"streamed() takes an iterable, not {type(items).__name__}")
    own = owned.create(new_id())
    own.resolve(Outflow(items))
    return make_ref(Ref, Handle(own, streamed=True))
