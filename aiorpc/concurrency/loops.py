"""Event loops: handing work to one from any thread, and the shared one behind the plain (non-async) API."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiorpc.concurrency import task_modes
from aiorpc.concurrency.task_modes import WithModes
from aiorpc.utils.forking import on_fork

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

running: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop

_UNHURRIED_SECONDS = 0.002

FORKED = (
    "aiorpc cannot be used in a process that was forked after its parent had used gRPC. "
    "Fork before the first connect() or serve(), or use the 'spawn' start method."
)


def _uvloop() -> Any:
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop


def new_loop() -> asyncio.AbstractEventLoop:
    loop = (_uvloop() or asyncio).new_event_loop()
    task_modes.adopt(loop, is_ours=True)
    return loop


def run(coro: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on uvloop where there is one. Each task has its own grad mode and autocast."""
    if (uvloop := _uvloop()) is not None:
        return uvloop.run(coro, loop_factory=new_loop)

    async def main() -> T:
        task_modes.adopt(asyncio.get_running_loop(), is_ours=True)
        return await WithModes(coro, task_modes.inherited())

    return asyncio.run(main() if asyncio.iscoroutine(coro) else coro)


async def ready(fd: int, *, to_write: bool = False) -> None:
    """Waits until the descriptor can be read or written. uvloop leaves it non-blocking."""
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


class Loop:
    """An event loop that any thread can post work to. Work keeps its order, and a batch wakes it once."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: int | None) -> None:
        self.raw = loop
        self.forked = False
        self._thread = thread
        self._queue: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = self._busy = self._timer_is_set = False
        self._tasks: set[asyncio.Task[Any]] = set()
        # Posted work must not keep its poster's context variables, or what they hold, alive.
        self._context = contextvars.Context()
        _all_loops.add(self)

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """Runs `fn(*args)` on the loop: at once if this is the loop's thread and nothing is ahead of it.

        Nothing else runs inside this call, so the caller knows what can change under it.
        """
        if self._queue or self._busy or running() is not self.raw:
            self._queue.append((fn, args))
            if not self._woken or (self.raw.is_closed() and not self._busy):
                self._wake()
            return
        self._busy = True
        try:
            fn(*args)
        except Exception:
            logger.exception("internal error in %r", fn)
        finally:
            self._busy = False

    def post_unhurried(self, fn: Callable[..., object], *args: Any) -> None:
        """For a thread that is about to post more. The next `post` takes this along, or else a timer does."""
        self._queue.append((fn, args))
        if not self._timer_is_set:
            self._timer_is_set = True
            self.post_later(self._set_timer)

    def _set_timer(self) -> None:
        if self.raw.is_closed():
            self._on_timer()
        else:
            self.call_later(_UNHURRIED_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_is_set = False
        self._on_wake()

    def post_later(self, fn: Callable[..., object], *args: Any) -> None:
        """Never runs `fn` inside the caller, so a finalizer may use it."""
        try:
            if running() is self.raw:
                self.raw.call_soon(fn, *args, context=self._context)
            elif not self.forked:
                self.raw.call_soon_threadsafe(fn, *args, context=self._context)
        except RuntimeError:  # The loop is closed, so nothing is left to disturb.
            fn(*args)

    def call_later(self, delay: float, fn: Callable[..., object], *args: Any) -> asyncio.TimerHandle:
        return self.raw.call_later(delay, fn, *args, context=self._context)

    def start_task(self, coro: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """In torch's default modes, since it may outlive the block that happens to start it."""
        task = self.raw.create_task(WithModes(coro, task_modes.DEFAULT))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def would_block_itself(self) -> bool:
        """Whether the loop cannot run while this thread waits."""
        loop = self.raw
        is_paused_here = threading.get_ident() == self._thread and not (loop.is_running() or loop.is_closed())
        return running() is loop or is_paused_here

    def refuse_to_block(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)
        if (threading.get_ident() == self._thread or running() is self.raw) and self.would_block_itself():
            raise RuntimeError(
                "blocking here would stop the event loop that has to deliver the result. Use the awaitable "
                "form: `await future`, `async with`, `async for` or `await aiorpc.backward(loss)`."
            )

    def _wake(self) -> None:
        self._woken = True
        try:
            if running() is self.raw:
                self.raw.call_soon(self._on_wake, context=self._context)
            elif not self.forked:
                self.raw.call_soon_threadsafe(self._on_wake, context=self._context)
        except RuntimeError:  # The loop is closed; what was posted finds its connection closed and fails.
            self._on_wake()

    def _on_wake(self) -> None:
        queue, self._busy = self._queue, True
        try:
            while queue:
                fn, args = queue.popleft()
                try:
                    fn(*args)
                except Exception:
                    logger.exception("internal error in %r", fn)
                del fn, args
        finally:
            self._woken = self._busy = False
        if queue:  # Posted just before the flag was cleared.
            self._wake()


class Alarm:
    """Calls `fn` on the loop, and not before `deadline` on the monotonic clock, which a loop's timer may."""

    __slots__ = ("_deadline", "_loop", "_timer")

    def __init__(self, loop: Loop, deadline: float, fn: Callable[[], object]) -> None:
        self._loop, self._deadline = loop, deadline
        self._timer = loop.call_later(deadline - time.monotonic(), self._ring, fn)

    def cancel(self) -> None:
        self._timer.cancel()

    def _ring(self, fn: Callable[[], object]) -> None:
        if (left := self._deadline - time.monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._ring, fn)
        else:
            self.cancel()  # Breaks the cycle through the timer.
            fn()


_all_loops: weakref.WeakSet[Loop] = weakref.WeakSet()
_by_id: weakref.WeakValueDictionary[int, Loop] = weakref.WeakValueDictionary()
_background: Loop | None = None
_lock = threading.Lock()


def nearest() -> Loop:
    """The running loop, or without one the background loop."""
    raw = running()
    if raw is None:
        return background()
    loop = _by_id.get(id(raw))
    if loop is None:
        loop = _by_id[id(raw)] = Loop(raw, threading.get_ident())
        task_modes.adopt(raw)
    return loop


def background() -> Loop:
    global _background
    with _lock:
        if _background is None:
            raw = new_loop()
            raw.set_exception_handler(_unless_for_a_closed_loop)
            loop = _by_id[id(raw)] = Loop(raw, None)
            thread = threading.Thread(target=raw.run_forever, name="aiorpc-loop", daemon=True)
            thread.start()
            loop._thread = thread.ident
            _background = loop
        return _background


def _unless_for_a_closed_loop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Any loop may get gRPC's news for another, such as the end of a call that a closed one had cancelled."""
    if "PollerCompletionQueue" not in context["message"] or "is closed" not in str(context.get("exception")):
        loop.default_exception_handler(context)


def stop_background() -> None:
    """A daemon thread that is inside torch or gRPC when the interpreter ends can abort the process."""
    global _background
    with _lock:
        loop, _background = _background, None
    if loop is not None:
        loop.raw.call_soon_threadsafe(loop.raw.stop)
        for thread in threading.enumerate():
            if thread.ident == loop._thread and thread is not threading.current_thread():
                thread.join(timeout=2)


_inherited: list[Loop] = []


def _after_fork() -> None:
    global _background, _lock
    for loop in _all_loops:
        loop.forked = True
        loop._thread = None
        _inherited.append(loop)  # Finalizing a loop here would touch descriptors that the parent uses.
    _by_id.clear()
    _background = None
    _lock = threading.Lock()


on_fork(after_in_child=_after_fork)
