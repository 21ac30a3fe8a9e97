"""How a finished future reaches a blocked thread, a waiting task, or a callback's loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any

from aiorpc import loops


class Consumer:
    """A listener that wants the outcome, as opposed to one that only keeps books."""

    __slots__ = ()


class Gate(Consumer):
    __slots__ = ("lock",)

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def __call__(self, _: object) -> None:
        self.lock.release()


class Waiter(Consumer):
    __slots__ = ("_thread", "woken")

    def __init__(self) -> None:
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._thread = threading.get_ident()

    def __call__(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            self._wake()
        else:
            with contextlib.suppress(RuntimeError):  # The loop is closed, and its task with it.
                self.woken.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.woken.done() and not self.woken.get_loop().is_closed():
            self.woken.set_result(None)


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
