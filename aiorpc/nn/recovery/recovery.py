"""The user's side of `Recovery`. The `Driver` blocks, so on an event loop it gets a thread."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiorpc.client import Client
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    end_of,
    failed,
    finished,
    ignore_failure,
    shielded,
)
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import Overloaded
from aiorpc.nn.recovery import inventory
from aiorpc.nn.recovery.driver import Driver, Failure
from aiorpc.nn.recovery.steps import Step
from aiorpc.nn.splitting import patterns

T = TypeVar("T")

_MAX_WAITING = 1024  # Each keeps its batch.


class Recovery:
    """Lets training go on, with the same result, when a worker is lost. Open it by `with` or `async with`.

    `stateful` are models, optimizers, and anything else with `state_dict` and `load_state_dict`. Their state
    is copied `every` so many steps. A lost worker's place goes to one of the `spares`, or to whoever answers
    at its address within `timeout` seconds.

    A `state_dict()` that is still held at the next step is fetched then, so that it outlives the workers.
    After Ctrl-C, the block's end waits for no replacement, and restores the last snapshot if a worker is
    missing.
    """

    def __init__(
        self, *stateful: Any, every: int = 50, spares: Sequence[Any] = (), timeout: float = 60.0
    ) -> None:
        if not stateful:
            raise TypeError("Recovery needs the model, and all else whose state a step changes")
        for each in stateful:
            inventory.check(each)
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"every is a positive number of steps, not {every!r}")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= math.inf:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        if isinstance(spares, Client | str | dict):
            raise TypeError(f"spares is a list of clients, not a {type(spares).__name__}")
        destinations = patterns.workers_of(listed) if (listed := list(spares)) else []
        for each in destinations:
            patterns.check_takes_code(each.client, "Recovery")
        self.failures: list[Failure] = []
        self._open = functools.partial(Driver, stateful, every, destinations, timeout, self.failures)
        self._driver: Driver | None = None
        self._lock = threading.Lock()
        self._latest: Future[Any] = finished(None)  # Of the steps that were started on a loop.
        self._waiting: set[int] = set()

    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """A future of `fn(*args, **kwargs)`, which is plain or async, and may run again after a loss.

        Without an event loop, `fn` runs on this thread before this returns.
        """
        if not callable(fn):
            raise TypeError(f"step() takes a function, not {type(fn).__name__}")
        if (driver := self._driver) is None:
            raise RuntimeError("this Recovery is not open; use it in `with` or `async with`")
        if driver.watch.is_in_a_step:
            raise RuntimeError("a step cannot start another")
        if len(self._waiting) >= _MAX_WAITING:
            raise Overloaded(f"{_MAX_WAITING} steps wait for their turn; await some before you start more")
        step = Step(fn, args, kwargs, is_queued=not self._latest.done())
        if loops.running() is None:
            end_of(self._latest).wait()
            try:
                return finished(self._take(driver, step))
            except Exception as error:
                return failed(error)
        future: Future[Any] = Future(driver.loop_needed_for(fn))
        job = self._latest = _after(self._latest, lambda: self._take(driver, step))
        self._waiting.add(key := id(job))
        add_listener(job, lambda _: self._waiting.discard(key))
        add_listener(job, lambda done: copy_outcome(done, future))
        add_listener(future, lambda done: step.cancel() if done.cancelled() else None)
        return future

    def _take(self, driver: Driver, step: Step) -> Any:
        with self._lock:
            if step.is_cancelled:
                raise asyncio.CancelledError
            return driver.take(step)

    def __enter__(self) -> Recovery:
        if self._driver is not None:
            raise RuntimeError("this Recovery is open already")
        self._driver = self._open()
        return self

    def __exit__(self, _kind: object = None, error: BaseException | None = None, *_: object) -> None:
        end_of(self._latest).wait()
        driver, self._driver, self._latest = self._driver, None, finished(None)
        if driver is not None:
            with self._lock:
                driver.close(error)

    async def __aenter__(self) -> Recovery:
        opening = in_thread(self.__enter__)
        try:
            return await shielded(opening)
        except asyncio.CancelledError:
            _after(opening, lambda: self.__exit__(None, asyncio.CancelledError()))
            raise

    async def __aexit__(self, *outcome: Any) -> None:
        await shielded(in_thread(lambda: self.__exit__(*outcome)))


def _after(earlier: Future[Any], work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a thread, with this task's context variables."""
    context = contextvars.copy_context()
    later: Future[T] = Future()
    ignore_failure(later)

    def start(_: object) -> None:
        ignore_failure(job := context.run(in_thread, work))
        add_listener(job, lambda done: copy_outcome(done, later))

    add_listener(earlier, start)
    return later
