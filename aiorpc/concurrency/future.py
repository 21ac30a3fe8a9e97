"""One future for every loop and thread."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import operator
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, TypeVar, overload

from aiorpc.concurrency import loops, task_modes
from aiorpc.concurrency.executor import blocking
from aiorpc.concurrency.listeners import Callback, Consumer, Waiter, open_gate, wake
from aiorpc.concurrency.task_modes import DEFAULT, DEFAULT_FLAGS, TaskFactory, WithModes
from aiorpc.errors import without_frames

T = TypeVar("T")
U = TypeVar("U")

logger = logging.getLogger("aiorpc")

_PENDING, _SUCCEEDED, _FAILED, _CANCELLED = range(4)


class Future(Generic[T]):
    """The outcome of something that has already started.

    Await it on any loop, give it to asyncio's `gather`, `wait` or `wait_for`, or `wait()` for it on a
    thread. `Future()` makes a pending one, to finish with `set_result` or `set_exception` from any thread.
    """

    __slots__ = (
        "__weakref__",
        "_has_failed",
        "_listeners",
        "_lock",
        "_outcome",
        "_runs_on",
        "_state",
        "_traceback",
        "_unseen",
    )

    _traceback: types.TracebackType | None

    # This attribute is how asyncio tells a future from other awaitables.
    _asyncio_future_blocking = False

    def __init__(self, _runs_on: loops.Loop | None = None) -> None:
        self._has_failed = False
        self._unseen: _Unseen | None = None
        self._runs_on = _runs_on  # The loop that has to run for this future to finish.
        self._state = _PENDING
        self._outcome: Any = None
        self._listeners: list[Callable[[Future[T]], object]] = []
        # Reentrant, because the garbage collector may run a finalizer that cancels this very future.
        self._lock = _thread.RLock()

    def __repr__(self) -> str:
        state = ("pending", "finished", "failed", "cancelled")[self._state]
        return f"<aiorpc.Future {state}{f': {self._outcome!r}' if self._state == _FAILED else ''}>"

    def __await__(self) -> Generator[Any, None, T]:
        with self._lock:
            woken = asyncio.get_running_loop().create_future() if self._state == _PENDING else None
            if woken is not None:
                self._listeners.append(Waiter(wake, woken))
        if woken is not None:
            if type((loop := woken.get_loop()).get_task_factory()) is not TaskFactory:
                task_modes.adopt(loop)
            if (task := asyncio.current_task(loop)) is not None and isinstance(task.get_coro(), WithModes):
                own = None
            else:
                own = DEFAULT if task_modes.read_flags() == DEFAULT_FLAGS else task_modes.set_aside()
            try:
                yield from woken
            except asyncio.CancelledError:
                self.cancel()
                _mark_seen(self)  # It may have failed just before its task was told to give up on it.
                raise
            finally:
                if own is not None and (own is not DEFAULT or task_modes.read_flags() != DEFAULT_FLAGS):
                    own.install()
        if self._state == _SUCCEEDED:
            return self._outcome
        try:
            return self.result()
        finally:
            del self  # The error's traceback holds this frame.

    def wait(self, timeout: float | None = None) -> T:
        """Blocks until the outcome is there. Past `timeout` it raises `TimeoutError`; the call goes on."""
        try:
            if self._state == _PENDING and not block_on(self, timeout):
                raise TimeoutError(f"the future is still pending after {timeout} s")
            return self._outcome if self._state == _SUCCEEDED else self.result()
        finally:
            del self

    def value(self) -> T:
        """The result of a finished future; raises what a failed one failed with."""
        if self._state == _SUCCEEDED:
            return self._outcome
        try:
            return self.result()
        finally:
            del self

    @overload
    def then(self, fn: Callable[[Future[T]], Awaitable[U]]) -> Future[U]: ...

    @overload
    def then(self, fn: Callable[[Future[T]], U]) -> Future[U]: ...

    def then(self, fn: Callable[[Future[T]], Any]) -> Future[Any]:
        """A future of `fn(self)`, which runs on the connection's loop once this one is done, failed or not.

        `fn` may be `async def` or return another future. Cancelling the new future cancels this one,
        unless something else waits for it.
        """
        if not callable(fn):
            raise TypeError(f"then() takes a callable, not {type(fn).__name__}")
        future: Future[Any] = Future(self._runs_on or loops.nearest())
        _Continuation(self, fn, future)
        return future

    # asyncio's future protocol.

    def done(self) -> bool:
        return self._state != _PENDING

    def cancelled(self) -> bool:
        return self._state == _CANCELLED

    def result(self) -> T:
        if self._state == _SUCCEEDED:
            return self._outcome
        try:
            self.exception()
            raise self._outcome.with_traceback(self._traceback)
        finally:
            del self

    def exception(self) -> BaseException | None:
        if self._state == _PENDING:
            raise asyncio.InvalidStateError("the future is not done; await it or call wait()")
        if self._state == _CANCELLED:
            raise self._make_cancelled_error()
        _mark_seen(self)
        return self._outcome if self._state == _FAILED else None

    def cancel(self, msg: object = None) -> bool:
        """Gives up on the outcome, and tells the worker."""
        return resolve(self, msg, _CANCELLED)

    def set_result(self, result: T) -> None:
        """Finishes the future. After a cancellation, which any thread may cause, it does nothing."""
        if not resolve(self, result) and self._state != _CANCELLED:
            raise asyncio.InvalidStateError("the future is already done")

    def set_exception(self, exception: BaseException) -> None:
        """Fails the future. After a cancellation it does nothing."""
        if not isinstance(exception, BaseException) or isinstance(exception, StopIteration):
            raise TypeError(f"a future cannot fail with {exception!r}")
        if not resolve(self, exception, _FAILED) and self._state != _CANCELLED:
            raise asyncio.InvalidStateError("the future is already done")

    def add_done_callback(
        self, fn: Callable[[Future[T]], object], *, context: contextvars.Context | None = None
    ) -> None:
        """Calls `fn(self)` on the running loop, or without one on the connection's."""
        add_listener(self, Callback(fn, self.get_loop(), context or contextvars.copy_context()))

    def remove_done_callback(self, fn: Callable[[Future[T]], object]) -> int:
        with self._lock:
            kept = [each for each in self._listeners if not (isinstance(each, Callback) and each.fn == fn)]
            removed = len(self._listeners) - len(kept)
            self._listeners = kept
        return removed

    def get_loop(self) -> asyncio.AbstractEventLoop:
        if (loop := loops.running()) is None:
            return (self._runs_on or loops.background()).raw
        task_modes.adopt(loop)  # asyncio's `gather` and `wait` ask this, and never await the future.
        return loop

    @property
    def _cancel_message(self) -> object:
        return self._outcome if self._state == _CANCELLED else None

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        return asyncio.CancelledError() if self._outcome is None else asyncio.CancelledError(self._outcome)


class _Unseen:
    """Logs a failure if it goes with its future before anyone has looked at it."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error

    def __del__(self) -> None:
        if self.error is not None:
            logger.error("a call failed and nobody looked at its future", exc_info=self.error)


def _mark_seen(future: Future[Any]) -> None:
    if future._unseen is not None:
        future._unseen.error = None


# The rest is for the package itself. They are functions so that users' futures do not show them.


def resolve(future: Future[Any], outcome: Any = None, state: int = _SUCCEEDED) -> bool:
    """Finishes the future, unless it is done already. Returns whether it did."""
    with future._lock:
        if future._state != _PENDING:
            return False
        if state == _FAILED:
            future._traceback, future._unseen = outcome.__traceback__, _Unseen(outcome)
        future._outcome = outcome
        future._has_failed = state != _SUCCEEDED
        future._state = state
        listeners, future._listeners = future._listeners, []
    for listener in listeners:
        listener(future)
    return True


def reject(future: Future[Any], error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):
        return future.cancel()
    if isinstance(error, StopIteration):
        # Raised from an await, it would pass for the end of the coroutine.
        cause, error = error, RuntimeError("StopIteration was raised where a result was due")
        error.__cause__ = cause
    return resolve(future, error, _FAILED)


def add_listener(future: Future[T], listener: Callable[[Future[T]], object]) -> None:
    """Calls `listener` on whichever thread finishes the future. It must neither block nor raise."""
    with future._lock:
        if future._state == _PENDING:
            future._listeners.append(listener)
            return
    listener(future)


def remove_listener(future: Future[T], listener: Callable[[Future[T]], object]) -> None:
    with future._lock, contextlib.suppress(ValueError):
        future._listeners.remove(listener)


def copy_outcome(source: Future[T], target: Future[T]) -> None:
    if resolve(target, source._outcome, source._state):
        _mark_seen(source)


def end_of(future: Future[Any]) -> Future[None]:
    """Finishes when `future` does, however it does. Cancelling it leaves that one alone."""
    end: Future[None] = Future(future._runs_on)
    add_listener(future, lambda _: resolve(end))
    return end


async def shielded(future: Future[T]) -> T:
    """Awaits the future, which goes on if the task is cancelled."""
    end: Future[object] = Future(future._runs_on)
    add_listener(future, Waiter(resolve, end))
    ignore_failure(future)
    try:
        await end
        return future.result()
    finally:
        del future, end  # The error's traceback holds this frame.


has_failed: Callable[[Future[Any]], bool] = operator.attrgetter("_has_failed")  # Or has been cancelled.
loop_of: Callable[[Future[Any]], loops.Loop | None] = operator.attrgetter("_runs_on")
# In place of `add_listener`, for a pending future that no other thread has seen yet.
listeners_of: Callable[[Future[Any]], list[Any]] = operator.attrgetter("_listeners")


def failure_of(future: Future[Any]) -> BaseException | None:
    """Unlike `exception`, this never raises, and does not count as a look at the failure."""
    return future._outcome if future._state == _FAILED else None


def ignore_failure(future: Future[Any]) -> None:
    add_listener(future, _mark_seen)


def drop_frames(future: Future[Any]) -> None:
    """See `without_frames`."""
    if future._state == _FAILED:
        without_frames(future._outcome)
        future._traceback = None


def block_on(future: Future[Any], timeout: float | None = None) -> bool:
    """Returns whether the future is done."""
    if future._runs_on is not None:
        future._runs_on.refuse_to_block()
    lock = threading.Lock()
    lock.acquire()
    gate = Waiter(open_gate, lock)
    add_listener(future, gate)
    try:
        with blocking():
            return lock.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), 1e9))
    except KeyboardInterrupt:
        ignore_failure(future)  # The close that follows fails the call, which is no news.
        raise
    finally:
        if future._state == _PENDING:
            remove_listener(future, gate)


def failed(error: BaseException, loop: loops.Loop | None = None) -> Future[Any]:
    future: Future[Any] = Future(loop)
    reject(future, error)
    return future


def finished(result: T, loop: loops.Loop | None = None) -> Future[T]:
    future: Future[T] = Future(loop)
    resolve(future, result)
    return future


def run_on(loop: loops.Loop, work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Runs `work()` as a task of `loop`, from any thread. Cancelling the future cancels the task."""
    future: Future[T] = Future(loop)
    loop.post(_start_task, loop, work, future)
    return future


def _start_task(loop: loops.Loop, work: Callable[[], Awaitable[T]], future: Future[T]) -> None:
    if loop.raw.is_closed():
        reject(future, RuntimeError("the event loop that this belongs to is closed"))
        return
    task = loop.start_task(_finish(work, future))
    task.add_done_callback(lambda _: future.cancel())
    add_listener(future, lambda done: loop.post(task.cancel) if done.cancelled() else None)


async def _finish(work: Callable[[], Awaitable[T]], future: Future[T]) -> None:
    try:
        resolve(future, await work())
    except BaseException as error:
        reject(future, error)
    finally:
        del work, future  # The error's traceback holds this frame.


class _Continuation(Consumer):
    """The traceback of what `fn` raises holds this object, so it lets go of both futures when it ends."""

    __slots__ = ("_context", "_fn", "_following", "_future", "_modes", "_runs_on", "_source")

    def __init__(self, source: Future[Any], fn: Callable[[Future[Any]], Any], future: Future[Any]) -> None:
        assert future._runs_on is not None
        self._runs_on = future._runs_on
        self._fn = fn
        self._modes = task_modes.inherited()
        self._context = contextvars.copy_context()
        self._source: Future[Any] | None = source
        self._future: Future[Any] | None = future
        self._following = False  # The source is now the future that `fn` returned.
        add_listener(future, self._on_end)
        add_listener(source, self)

    def __call__(self, source: Future[Any]) -> None:
        if not self._following:
            self._runs_on.post_later(self._context.run, self._apply, source)
        elif (future := self._future) is not None:
            self._runs_on.post(copy_outcome, source, future)

    def _on_end(self, future: Future[Any]) -> None:
        source, self._source, self._future = self._source, None, None
        if source is not None and future.cancelled():
            with source._lock:
                source._listeners = others = [each for each in source._listeners if each is not self]
            if not any(isinstance(each, Consumer) for each in others):
                # Through the queue, so that a long chain does not recurse.
                self._runs_on.post(source.cancel)
        elif source is not None and source._state == _FAILED and source._outcome is future._outcome:
            # `fn` only passed the failure on. Its frame holds `source`, so keeping that would make a cycle.
            future._traceback = source._outcome.__traceback__ = source._traceback

    def _apply(self, source: Future[Any]) -> None:
        future = self._future
        if future is None:
            return
        try:
            outer = self._modes.install()
            try:
                result = self._fn(source)
            finally:
                outer.install()
            if result is future:
                raise RuntimeError("a then() callback returned the future that waits for it")
        except BaseException as error:
            reject(future, error)
        else:
            self._follow(result, future)
        finally:
            del future, source

    def _follow(self, result: Any, future: Future[Any]) -> None:
        if isinstance(result, Future):
            self._source, self._following = result, True
            add_listener(result, self)
        elif inspect.isawaitable(result):
            _start_task(self._runs_on, functools.partial(WithModes, result, self._modes), future)
        else:
            resolve(future, result)
