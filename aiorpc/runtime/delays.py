"""Requests that are encoded at once, and sent only after something else has happened."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from aiorpc.concurrency.future import (
    Future,
    add_listener,
    end_of,
    failure_of,
    has_failed,
    ignore_failure,
    reject,
    resolve,
)
from aiorpc.concurrency.gathering import all_done

# By the id of a ref whose creation is delayed, that delay. Its owner does not know the ref yet.
unmade: dict[int, Delay] = {}


class Delay:
    """Sends its calls, in order, once `waits` and `needs` are done. If one of `needs` fails, they fail too.

    It takes one call or, with `collects`, all until `close`. It holds `lock` while it sends them.
    """

    def __init__(
        self,
        waits: Sequence[Future[Any]] = (),
        needs: Sequence[Future[Any]] = (),
        *,
        collects: bool = False,
        lock: Any = None,
    ) -> None:
        self.sent: Future[None] = Future()
        ignore_failure(self.sent)
        self._waits, self._needs = list(waits), list(needs)
        self._collects, self._lock = collects, lock or contextlib.nullcontext()
        self._calls: list[Any] = []
        self._is_closed = False

    def add(self, call: Any, creations: Sequence[Delay]) -> None:
        self._needs += [each.sent for each in creations if each is not self]
        self._calls.append(call)
        if call.new_ref is not None:
            unmade[id(call.new_ref)] = self
        if not self._collects:
            self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            add_listener(all_done([end_of(each) for each in (*self._waits, *self._needs)]), self._on_due)

    def _on_due(self, _: object) -> None:
        if self._calls:
            # Through the queue, so that a long chain of delays does not recurse.
            self._calls[0].connection.loop.post_later(self._release)
        else:
            self._release()

    def _release(self) -> None:
        calls, failures = self._calls, list(filter(has_failed, self._needs))
        self._calls, self._waits, self._needs = [], [], []
        error = None
        if failures:
            errors = (each for each in map(failure_of, failures) if each is not None)
            error = next(errors, RuntimeError("it depends on earlier work that was cancelled"))
            for call in calls:
                if call.new_ref is not None:
                    ignore_failure(call.future)  # A use of the ref reports it.
                reject(call.future, error)
        else:
            with self._lock:
                for call in calls:
                    call.connection.loop.post(call.connection.sent.add, call)
        for call in calls:
            unmade.pop(id(call.new_ref), None)
        if error is None:
            resolve(self.sent)
        else:
            reject(self.sent, error)


def take(call: Any) -> bool:
    """Delays a call that has been given a `delay`, or that uses a ref whose creation is delayed."""
    places = (call.target, *(row.place for row in call.message.refs))
    creations = [delay for place in places if (delay := unmade.get(id(place))) is not None]
    delay, call.delay = call.delay, None
    if delay is None and not creations:
        return False
    call.connection.loop.post(call.connection.sent.delay, call)
    (delay or Delay()).add(call, creations)
    return True
