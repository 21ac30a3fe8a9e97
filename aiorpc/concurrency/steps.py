"""Runs a generator that waits for futures. Unlike a task, it never waits for a turn of the loop."""

from __future__ import annotations

import contextvars
from collections.abc import Generator
from typing import Any, TypeVar

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve
from aiorpc.errors import without_frames

T = TypeVar("T")

Steps = Generator[Future[Any], None, T]  # It goes on when the future that it has yielded is done.


class _Driver:
    def __init__(self, loop: loops.Loop, steps: Steps[Any]) -> None:
        self.future: Future[Any] = Future(loop)
        self._loop, self._steps, self._context = loop, steps, contextvars.Context()
        self._awaited: Future[Any] | None = None

    def advance(self) -> None:
        self._awaited = None
        try:
            awaited = self._context.run(next, self._steps)
        except StopIteration as end:
            resolve(self.future, end.value)
        except BaseException as error:
            reject(self.future, without_frames(error))
        else:
            self._awaited = awaited
            add_listener(awaited, self._on_done)

    def _on_done(self, _: object) -> None:
        if self.future.done():
            return
        if loops.running() is self._loop.raw:
            self.advance()
        else:
            self._loop.post(self.advance)

    def on_end(self, _: object) -> None:
        if (awaited := self._awaited) is not None:
            ignore_failure(awaited)
            awaited.cancel()


def run_steps(loop: loops.Loop, steps: Steps[T]) -> Future[T]:
    """Call it on `loop`. Cancelling the result, also on `loop`, cancels what the generator waits for."""
    driver = _Driver(loop, steps)
    add_listener(driver.future, driver.on_end)
    driver.advance()
    return driver.future
