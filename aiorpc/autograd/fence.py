"""Keeps a backward pass behind the optimizer calls that were started before it.

Backward takes no lock on a module, so it could overtake a `zero_grad()` that nobody awaited.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiorpc.concurrency.future import Future, block_on
from aiorpc.concurrency.gathering import combine

# Unfinished calls, with the id of the gradient context that they work on and what they have to keep alive.
_pending: dict[object, tuple[Sequence[Future[Any]], int, object]] = {}


def add(
    calls: Sequence[Future[Any]], context_id: int, keep: object, finish: Callable[[], Any] | None = None
) -> Future[Any]:
    """Returns their `combine`."""
    key = object()
    _pending[key] = calls, context_id, keep

    def end() -> Any:
        del _pending[key]
        return None if finish is None else finish()

    return combine(calls, end)


def ahead_of(context_id: int) -> list[Future[Any]]:
    ahead: list[Future[Any]] = []
    for calls, context, _ in _pending.copy().values():
        if context == context_id:
            ahead += calls
    return ahead


def wait_for(futures: Iterable[Future[Any]]) -> None:
    """Their failures are for whoever started them."""
    for future in futures:
        if not future.done():
            block_on(future, None)


def wait() -> None:
    """Blocks until the optimizer calls that have been started are through."""
    wait_for(ahead_of(0))
