"""One future for several."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from aiorpc.future import Future, finished

T = TypeVar("T")


def gather(futures: Sequence[Future[T]]) -> Future[list[T]]:
    """Finishes once all have, with their results or with the first failure in their order.

    Cancelling it leaves them running.
    """
    if not futures:
        return finished([])
    whole: Future[list[T]] = Future(next((each._home for each in futures if each._home), None))
    arrivals = itertools.count(1)

    def on_done(_: object) -> None:
        if next(arrivals) < len(futures):
            return
        failures: list[Future[Any]] = [each for each in futures if each._has_failed()]
        for failure in failures:
            failure._ignore_failure()
        if failures:
            failures[0]._copy_to(whole)
        else:
            whole._succeed([each.value() for each in futures])

    for future in futures:
        future._listen(on_done)
    return whole


def all_done(futures: Sequence[Future[Any]]) -> Future[None]:
    """Like `gather`, without the results."""
    whole = gather(futures)
    done: Future[None] = Future(whole._home)
    whole._listen(lambda each: each._copy_to(done) if each._has_failed() else done._succeed(None))  # type: ignore[arg-type]
    return done
