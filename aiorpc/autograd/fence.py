"""Keeps a backward pass behind the optimizer calls that were started before it.

Backward takes no turn on a module, so it could overtake a `zero_grad()` that nobody awaited.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from aiorpc.future import Future

# Each unfinished call, with the id of the gradient context that it works on and what it has to keep alive.
_pending: dict[Future[Any], tuple[int, object]] = {}


def add(future: Future[Any], context_id: int, keep: object = None) -> None:
    _pending[future] = (context_id, keep)
    future._listen(_pending.pop)


def ahead_of(context_id: int) -> list[Future[Any]]:
    return [future for future, (context, _) in _pending.copy().items() if context == context_id]


def wait_for(futures: Iterable[Future[Any]]) -> None:
    """Their failures are for whoever started them."""
    for future in futures:
        if not future.done():
            future._block(None)
