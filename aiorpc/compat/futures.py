"""torch futures that can also be awaited.

Each wraps a native future, which is what `wait` and `await` use. torch's own state follows it, on a thread:
callbacks run where a torch future is completed, and they are free to block.
"""

from __future__ import annotations

import contextvars
import copy
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch

import aiorpc
from aiorpc.compat import _core
from aiorpc.concurrency.future import shielded
from aiorpc.utils.forking import on_fork

T = TypeVar("T")
S = TypeVar("S")

_torch_wait_all = torch.futures.wait_all
_CALLBACK_THREADS = 16


class Future(torch.futures.Future[T]):
    def __init__(self, native: aiorpc.Future[T]) -> None:
        super().__init__()
        self._native = native
        self._error_for_torch: Any = None
        self._has_callbacks = False
        _core.when_done(native, _Completion(self))

    def __await__(self) -> Generator[Any, None, T]:
        return shielded(self._native).__await__()  # Others may wait for it too.

    def done(self) -> bool:
        return self._native.done()

    def wait(self) -> T:
        try:
            return self._native.wait()
        finally:
            del self  # The error's traceback holds this frame.

    def value(self) -> T:
        if not self._native.done():
            raise RuntimeError("the future is not done; call wait()")
        return self.wait()

    def then(self, callback: Callable[[torch.futures.Future[T]], S]) -> Future[S]:
        _check_callback(callback)
        outcome = _core.pending_like(self._native)

        def apply(done: torch.futures.Future[T]) -> None:
            try:
                result = callback(done)
            except Exception as cause:
                error = RuntimeError(f"a future's callback raised {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        self.add_done_callback(apply)
        return Future(outcome)

    def add_done_callback(self, callback: Callable[[torch.futures.Future[T]], object]) -> None:
        _check_callback(callback)
        context, grad = contextvars.copy_context(), torch.is_grad_enabled()

        def run(done: torch.futures.Future[T]) -> None:
            with torch.set_grad_enabled(grad):
                context.run(callback, done)

        # Once the outcome is there, it runs at once, unless that would overtake an earlier callback.
        if self._native.done() and not self._has_callbacks:
            run(self)
        else:
            self._has_callbacks = True
            super().add_done_callback(run)

    def set_result(self, result: T) -> None:
        if result is None or result is not self._error_for_torch:
            raise RuntimeError("this future belongs to a call, which alone can complete it")
        super().set_result(result)  # torch's `set_exception` comes through here.

    def set_exception(self, result: T) -> None:
        self.set_result(result)

    def _complete(self) -> None:
        error = self._native.exception()
        if error is None:
            super().set_result(self._native.result())
        else:
            # The collector cannot see into a torch future, so it gets an error that leads to no frames.
            self._error_for_torch = _bare_copy(error)
            super().set_exception(self._error_for_torch)


class _Completion:
    """A job for the callback threads."""

    __slots__ = ("_future", "over")

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def __call__(self, _: object) -> None:
        self.over: aiorpc.Future[None] = aiorpc.Future()
        _completing.add(self.over)
        _threads.submit(self)

    def run(self) -> None:
        try:
            self._future._complete()
        finally:
            _completing.discard(self.over)
            self.over.set_result(None)

    def refuse(self, _: Exception) -> None:
        self.run()


def callbacks_to_run() -> set[aiorpc.Future[None]]:
    return _completing.copy()


def to_native(future: torch.futures.Future[T]) -> aiorpc.Future[T]:
    native: aiorpc.Future[T] = aiorpc.Future()

    def forward(done: torch.futures.Future[T]) -> None:
        try:
            result = done.wait()
        except Exception as error:
            native.set_exception(error)
        else:
            native.set_result(result)

    future.add_done_callback(forward)
    return native


def wait_all(futures: Iterable[torch.futures.Future[Any]]) -> list[Any]:
    """Stands in for `torch.futures.wait_all`, which returns early only for errors that come from C++."""
    futures = list(futures)
    natives = [each._native for each in futures if isinstance(each, Future)]
    if len(natives) < len(futures) or not futures:
        with _core.blocking():
            return _torch_wait_all(futures)
    ended, pending = _core.pending_like(natives[0]), set(natives)
    first = threading.Lock()

    def on_done(native: aiorpc.Future[Any]) -> None:
        pending.discard(native)
        if (native.exception() is not None or not pending) and first.acquire(blocking=False):
            ended.set_result(native)

    for native in natives:
        _core.when_done(native, on_done)
    ended.wait().result()
    return [native.result() for native in natives]


def take_over_wait_all() -> None:
    torch.futures.wait_all = wait_all


def give_back_wait_all() -> None:
    if torch.futures.wait_all is wait_all:
        torch.futures.wait_all = _torch_wait_all


def _check_callback(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"a callback must be callable, not {type(callback).__name__}")


def _bare_copy(error: BaseException) -> Exception:
    try:
        twin = copy.copy(error)
    except Exception:
        twin = error
    return twin if twin is not error and isinstance(twin, Exception) else RuntimeError(repr(error))


_completing: set[aiorpc.Future[None]]
_threads: _core.Executor


def _start_afresh() -> None:
    global _completing, _threads
    _completing = set()
    _threads = _core.Executor(_CALLBACK_THREADS, aiorpc.Limits().max_threads, "aiorpc-callback")


_start_afresh()
on_fork(after_in_child=_start_afresh)
