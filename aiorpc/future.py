"""One future for every loop and thread."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, TypeVar, overload

from aiorpc import loops
from aiorpc.executor import blocking
from aiorpc.listeners import Callback, Consumer, Gate, Waiter
from aiorpc.modes import Modes, WithModes

T = TypeVar("T")
U = TypeVar("U")

logger = logging.getLogger("aiorpc")

_PENDING, _SUCCEEDED, _FAILED, _CANCELLED = range(4)


class Future(Generic[T]):
    """The outcome of something that has already started.

    Await it on any loop, give it to asyncio's `gather`, `wait` or `wait_for`, or `wait()` for it on a
    thread. `Future()` makes a pending one, to finish with `set_result` or `set_exception` from any thread.
    """

    __slots__ = ("__weakref__", "_home", "_listeners", "_lock", "_outcome", "_state", "_traceback", "_unseen")

    # This attribute is how asyncio tells a future from other awaitables.
    _asyncio_future_blocking = False

    def __init__(self, _home: loops.LoopQueue | None = None) -> None:
        self._unseen = False
        self._home = _home  # The loop that has to run for this future to finish.
        self._state = _PENDING
        self._outcome: Any = None
        self._listeners: list[Callable[[Future[T]], object]] = []
        # Reentrant, because the garbage collector may run a finalizer that cancels this very future.
        self._lock = _thread.RLock()

    def __del__(self) -> None:
        if self._unseen:
            logger.error("a call failed and nobody looked at its future", exc_info=self._outcome)

    def __repr__(self) -> str:
        state = ("pending", "finished", "failed", "cancelled")[self._state]
        return f"<aiorpc.Future {state}{f': {self._outcome!r}' if self._state == _FAILED else ''}>"

    def __await__(self) -> Generator[Any, None, T]:
        if self._state == _PENDING:
            waiter = Waiter()
            self._listen(waiter)
            try:
                yield from waiter.woken
            except asyncio.CancelledError:
                self.cancel()
                self._unseen = False  # It may have failed just before its task was told to give up on it.
                raise
        try:
            return self.result()
        finally:
            del self  # The error's traceback holds this frame.

    def wait(self, timeout: float | None = None) -> T:
        """Blocks until the outcome is there. Past `timeout` it raises `TimeoutError`; the call goes on."""
        try:
            if self._state == _PENDING and not self._block(timeout):
                raise TimeoutError(f"the future is still pending after {timeout} s")
            return self.result()
        finally:
            del self

    def value(self) -> T:
        """The result of a finished future; raises what a failed one failed with."""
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
        future: Future[Any] = Future(self._home or loops.nearest())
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
        self._unseen = False
        return self._outcome if self._state == _FAILED else None

    def cancel(self, msg: object = None) -> bool:
        """Gives up on the outcome, and tells the worker."""
        return self._settle(_CANCELLED, msg)

    def set_result(self, result: T) -> None:
        """Finishes the future. After a cancellation, which any thread may cause, it does nothing."""
        if not self._settle(_SUCCEEDED, result) and self._state != _CANCELLED:
            raise asyncio.InvalidStateError("the future is already done")

    def set_exception(self, exception: BaseException) -> None:
        """Fails the future. After a cancellation it does nothing."""
        if not isinstance(exception, BaseException) or isinstance(exception, StopIteration):
            raise TypeError(f"a future cannot fail with {exception!r}")
        if not self._settle(_FAILED, exception) and self._state != _CANCELLED:
            raise asyncio.InvalidStateError("the future is already done")

    def add_done_callback(
        self, fn: Callable[[Future[T]], object], *, context: contextvars.Context | None = None
    ) -> None:
        """Calls `fn(self)` on the running loop, or without one on the connection's."""
        self._listen(Callback(fn, self.get_loop(), context or contextvars.copy_context()))

    def remove_done_callback(self, fn: Callable[[Future[T]], object]) -> int:
        with self._lock:
            kept = [each for each in self._listeners if not (isinstance(each, Callback) and each.fn == fn)]
            removed = len(self._listeners) - len(kept)
            self._listeners = kept
        return removed

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return loops.running() or (self._home or loops.background()).loop

    @property
    def _cancel_message(self) -> object:
        return self._outcome if self._state == _CANCELLED else None

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        return asyncio.CancelledError() if self._outcome is None else asyncio.CancelledError(self._outcome)

    # For the package itself.

    def _succeed(self, result: T) -> bool:
        return self._settle(_SUCCEEDED, result)

    def _fail(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            return self.cancel()
        if isinstance(error, StopIteration):
            # Raised from an await, it would pass for the end of the coroutine.
            cause, error = error, RuntimeError("StopIteration was raised where a result was due")
            error.__cause__ = cause
        return self._settle(_FAILED, error)

    def _copy_to(self, other: Future[T]) -> None:
        if other._settle(self._state, self._outcome):
            self._unseen = False

    def _ended(self) -> Future[None]:
        """Finishes when this does, however it does. Cancelling it leaves this one alone."""
        end: Future[None] = Future(self._home)
        self._listen(lambda _: end._succeed(None))
        return end

    def _has_failed(self) -> bool:
        return self._state >= _FAILED

    def _ignore_failure(self) -> None:
        self._listen(_mark_seen)

    def _settle(self, state: int, outcome: Any) -> bool:
        with self._lock:
            if self._state != _PENDING:
                return False
            if state == _FAILED:
                self._traceback = outcome.__traceback__
                self._unseen = True
            self._outcome = outcome
            self._state = state
            listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener(self)
        return True

    def _listen(self, listener: Callable[[Future[T]], object]) -> None:
        """Calls `listener` on whichever thread finishes the future. It must neither block nor raise."""
        with self._lock:
            if self._state == _PENDING:
                self._listeners.append(listener)
                return
        listener(self)

    def _block(self, timeout: float | None) -> bool:
        if self._home is not None:
            self._home.refuse_to_block()
        gate = Gate()
        self._listen(gate)
        try:
            with blocking():
                return gate.lock.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), 1e9))
        except KeyboardInterrupt:
            self._ignore_failure()  # The close that follows fails the call, which is no news.
            raise
        finally:
            if self._state == _PENDING:
                with self._lock, contextlib.suppress(ValueError):
                    self._listeners.remove(gate)


def failed(error: BaseException, home: loops.LoopQueue | None = None) -> Future[Any]:
    future: Future[Any] = Future(home)
    future._fail(error)
    return future


def finished(result: T, home: loops.LoopQueue | None = None) -> Future[T]:
    future: Future[T] = Future(home)
    future._succeed(result)
    return future


def run_on(home: loops.LoopQueue, work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Runs `work()` as a task of `home`, from any thread. Cancelling the future cancels the task."""
    future: Future[T] = Future(home)
    home.post(_start_task, home, work, future)
    return future


def _start_task(home: loops.LoopQueue, work: Callable[[], Awaitable[T]], future: Future[T]) -> None:
    if home.loop.is_closed():
        future._fail(RuntimeError("the event loop that this belongs to is closed"))
        return
    task = home.start_task(_finish(work, future))
    task.add_done_callback(lambda _: future.cancel())
    future._listen(lambda done: home.post(task.cancel) if done.cancelled() else None)


async def _finish(work: Callable[[], Awaitable[T]], future: Future[T]) -> None:
    try:
        future._succeed(await work())
    except BaseException as error:
        future._fail(error)
    finally:
        del work, future  # The error's traceback holds this frame.


def _mark_seen(future: Future[Any]) -> None:
    future._unseen = False


class _Continuation(Consumer):
    """The traceback of what `fn` raises holds this object, so it lets go of both futures when it ends."""

    __slots__ = ("_context", "_fn", "_following", "_future", "_home", "_modes", "_source")

    def __init__(self, source: Future[Any], fn: Callable[[Future[Any]], Any], future: Future[Any]) -> None:
        assert future._home is not None
        self._home = future._home
        self._fn = fn
        self._modes = Modes.current()
        self._context = contextvars.copy_context()
        self._source: Future[Any] | None = source
        self._future: Future[Any] | None = future
        self._following = False  # The source is now the future that `fn` returned.
        future._listen(self._on_end)
        source._listen(self)

    def __call__(self, source: Future[Any]) -> None:
        if not self._following:
            self._home.post_later(self._context.run, self._apply, source)
        elif (future := self._future) is not None:
            self._home.post(source._copy_to, future)

    def _on_end(self, future: Future[Any]) -> None:
        source, self._source, self._future = self._source, None, None
        if source is not None and future.cancelled():
            with source._lock:
                source._listeners = others = [each for each in source._listeners if each is not self]
            if not any(isinstance(each, Consumer) for each in others):
                # Through the queue, so that a long chain does not recurse.
                self._home.post(source.cancel)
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
            future._fail(error)
        else:
            self._follow(result, future)
        finally:
            del future, source

    def _follow(self, result: Any, future: Future[Any]) -> None:
        if isinstance(result, Future):
            self._source, self._following = result, True
            result._listen(self)
        elif inspect.isawaitable(result):
            _start_task(self._home, functools.partial(WithModes, result, self._modes), future)
        else:
            future._succeed(result)
