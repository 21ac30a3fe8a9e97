"""How a finished future reaches a blocked thread, a waiting task, or a callback's loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from aiorpc.concurrency import loops


class Consumer:
    """A listener that wants the outcome, as opposed to one that only keeps books."""

    __slots__ = ()


class Waiter(functools.partial[object], Consumer):
    """`open_gate` for a thread, or `wake` for a task."""


def open_gate(lock: threading.Lock, _: object) -> None:
    lock.release()


def wake(woken: asyncio.Future[None], _: object) -> None:
    loop = woken.get_loop()
    if loops.running() is not loop:
        with contextlib.suppress(RuntimeError):  # The loop is closed, and its task with it.
            loop.call_soon_threadsafe(wake, woken, None)
    elif not woken.done():
        woken.set_result(None)


class Callback(Consumer):
    __slots__ = ("_context", "_loop", "fn")

    def __init__(self, fn: Callable[..., object], loop: asyncio.AbstractEventLoop, context: Any) -> None:
        self.fn = fn
        self._loop = loop
        self._context = context

    def __call__(self, future: object) -> None:
        loop = self._loop
        if loops.running() is loop:
            loop.call_soon(self.fn, future, context=self._context)
        else:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self.fn, future, context=self._context)
