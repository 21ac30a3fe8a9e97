"""Event loops: handing work to one from any thread, and the shared one behind the plain (non-async) API."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

running: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop

FORKED = (
    "aiorpc cannot be used in a process that was forked after its parent had used gRPC. "
    "Fork before the first connect() or serve(), or use the 'spawn' start method."
)


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def run(coro: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on uvloop where there is one."""
    try:
        import uvloop
    except ImportError:
        uvloop = None  # type: ignore[assignment]
    return asyncio.run(coro) if uvloop is None else uvloop.run(coro)


class LoopQueue:
    """Runs functions on one loop in the order they were posted, and wakes the loop once for a batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: int | None) -> None:
        self.loop = loop
        self.forked = False
        self._thread = thread
        self._queue: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False
        self._busy = False
        self._tasks: set[asyncio.Task[Any]] = set()
        # Posted work must not keep its poster's context variables, or what they hold, alive.
        self._context = contextvars.Context()
        _all_queues.add(self)

    def is_current(self) -> bool:
        return running() is self.loop

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """Runs `fn(*args)` on the loop: at once if this is the loop's thread and nothing is ahead of it.

        Nothing else runs inside this call, so the caller knows what can change under it.
        """
        if not self._queue and not self._busy and running() is self.loop:
            self._run(fn, args)
        else:
            self._queue.append((fn, args))
            if not self._woken or (self.loop.is_closed() and not self._busy):
                self._wake()

    def post_later(self, fn: Callable[..., object], *args: Any) -> None:
        """Never runs `fn` inside the caller, so a finalizer may use it."""
        try:
            if self.is_current():
                self.loop.call_soon(fn, *args, context=self._context)
            elif not self.forked:
                self.loop.call_soon_threadsafe(fn, *args, context=self._context)
        except RuntimeError:  # The loop is closed, so nothing is left to disturb.
            fn(*args)

    def call_later(self, delay: float, fn: Callable[..., object], *args: Any) -> asyncio.TimerHandle:
        return self.loop.call_later(delay, fn, *args, context=self._context)

    def start_task(self, coro: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(coro)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def would_block_itself(self) -> bool:
        """Whether the loop cannot run while this thread waits."""
        loop = self.loop
        is_paused_here = threading.get_ident() == self._thread and not (loop.is_running() or loop.is_closed())
        return running() is loop or is_paused_here

    def refuse_to_block(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)
        if self.would_block_itself():
            raise RuntimeError(
                "blocking here would stop the event loop that has to deliver the result. Use the awaitable "
                "form: `await future`, `async with`, `async for` or `await aiorpc.backward(loss)`."
            )

    def _wake(self) -> None:
        self._woken = True
        try:
            if not self.forked:
                self.loop.call_soon_threadsafe(self._on_wake, context=self._context)
        except RuntimeError:  # The loop is closed; what was posted finds its connection closed and fails.
            self._on_wake()

    def _on_wake(self) -> None:
        queue = self._queue
        try:
            while queue:
                self._run(*queue.popleft())
        finally:
            self._woken = False
        if queue:  # Posted just before the flag was cleared.
            self._wake()

    def _run(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._busy = True
        try:
            fn(*args)
        except Exception:
            logger.exception("internal error in %r", fn)
        finally:
            self._busy = False


class Alarm:
    """Calls `fn` on the loop, and not before `deadline` on the monotonic clock, which a loop's timer may."""

    __slots__ = ("_deadline", "_home", "_timer")

    def __init__(self, home: LoopQueue, deadline: float, fn: Callable[[], object]) -> None:
        self._home, self._deadline = home, deadline
        self._timer = home.call_later(deadline - time.monotonic(), self._ring, fn)

    def cancel(self) -> None:
        self._timer.cancel()

    def _ring(self, fn: Callable[[], object]) -> None:
        if (left := self._deadline - time.monotonic()) > 0:
            self._timer = self._home.call_later(left, self._ring, fn)
        else:
            self.cancel()  # Breaks the cycle through the timer.
            fn()


_all_queues: weakref.WeakSet[LoopQueue] = weakref.WeakSet()
_queue_of: weakref.WeakValueDictionary[int, LoopQueue] = weakref.WeakValueDictionary()
_background: LoopQueue | None = None
_lock = threading.Lock()


def nearest() -> LoopQueue:
    """The running loop's queue, or without one the background loop's."""
    loop = running()
    if loop is None:
        return background()
    queue = _queue_of.get(id(loop))
    if queue is None:
        queue = _queue_of[id(loop)] = LoopQueue(loop, threading.get_ident())
    return queue


def background() -> LoopQueue:
    global _background
    with _lock:
        if _background is None:
            loop = new_loop()
            queue = _queue_of[id(loop)] = LoopQueue(loop, None)
            thread = threading.Thread(target=loop.run_forever, name="aiorpc-loop", daemon=True)
            thread.start()
            queue._thread = thread.ident
            _background = queue
        return _background


def stop_background() -> None:
    """A daemon thread that is inside torch or gRPC when the interpreter ends can abort the process."""
    global _background
    with _lock:
        queue, _background = _background, None
    if queue is not None:
        queue.loop.call_soon_threadsafe(queue.loop.stop)
        for thread in threading.enumerate():
            if thread.ident == queue._thread and thread is not threading.current_thread():
                thread.join(timeout=2)


_inherited: list[LoopQueue] = []


def _after_fork() -> None:
    global _background, _lock
    for queue in _all_queues:
        queue.forked = True
        queue._thread = None
        _inherited.append(queue)  # Finalizing a loop here would touch descriptors that the parent uses.
    _queue_of.clear()
    _background = None
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
