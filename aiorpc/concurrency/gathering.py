"""One future for several."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    has_failed,
    ignore_failure,
    loop_of,
    reject,
    resolve,
)
from aiorpc.errors import without_frames

T = TypeVar("T")


def gather(futures: Sequence[Future[T]]) -> Future[list[T]]:
    """Finishes once all have, with their results or with the first failure in their order.

    Cancelling it leaves them running.
    """
    return combine(
        futures, lambda: None if any(map(has_failed, futures)) else list(map(Future.value, futures))
    )


def all_done(futures: Sequence[Future[Any]]) -> Future[None]:
    """Like `gather`, without the results."""
    return combine(futures, None)


def combine(futures: Sequence[Future[Any]], finish: Callable[[], Any] | None) -> Future[Any]:
    """Like `gather`, with what `finish` returns. That runs where the last one ends, even after a failure."""
    whole: Future[Any] = Future(next(filter(None, map(loop_of, futures)), None))
    ends = itertools.count(1)

    def on_done(_: object) -> None:
        if next(ends) < len(futures):
            return
        failures = list(filter(has_failed, futures))
        for failure in failures:
            ignore_failure(failure)
        result, error = None, None
        try:
            result = None if finish is None else finish()
        except Exception as raised:
            error = without_frames(raised)
        if failures:
            copy_outcome(failures[0], whole)
        elif error is not None:
            reject(whole, error)
        else:
            resolve(whole, result)

    for future in futures:
        add_listener(future, on_done)
    if not futures:
        on_done(None)
    return whole
