"""What `connect`, `serve`, `spawn`, `join` and `pool` return."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import multiprocessing.util
import os
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

from aiorpc import loops
from aiorpc.future import Future, run_on

_EXIT_SECONDS = 5.0


class Closable(Protocol):
    def close(self) -> Future[None]: ...


R = TypeVar("R", bound=Closable)


class Opening(Generic[R]):
    """Something about to be opened.

    `await` and `async with` open it on the running loop. `with` and `wait()` open it on the shared
    background loop, and so work in plain code and in notebooks.
    """

    def __init__(self, open_resource: Callable[[], Awaitable[R]]) -> None:
        self._open = open_resource
        self._resource: R | None = None

    def __await__(self) -> Generator[Any, None, R]:
        return self._start(loops.nearest()).__await__()

    async def __aenter__(self) -> R:
        self._resource = await self
        return self._resource

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())

    def wait(self) -> R:
        """Opens it and returns it; the caller closes it."""
        home = loops.background()
        home.refuse_to_block()
        future = self._start(home)
        try:
            return future.wait()
        finally:
            future.cancel()

    def __enter__(self) -> R:
        self._resource = self.wait()
        return self._resource

    def __exit__(self, *_: object) -> None:
        self._close().wait()

    def _start(self, home: loops.LoopQueue) -> Future[R]:
        _close_at_exit()
        # A connection outlives the handler that opens it, and must not inherit its deadline.
        return contextvars.Context().run(run_on, home, self._open)

    def _close(self) -> Future[None]:
        resource, self._resource = self._resource, None
        assert resource is not None
        return resource.close()


class Lifetime:
    """Makes an async `shut_down` into a `close()` that any thread can call, any number of times.

    It also runs when the loop ends (`asyncio.run` cancels the task that waits here) or the process exits.
    """

    def __init__(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        self.home = loops.nearest()
        self.closing = False
        self.abrupt = False  # Nobody asked for the close, so there is no time for a graceful one.
        self._closed: Future[None] = Future(self.home)
        self._asked = asyncio.Event()
        self.home.start_task(self._live(shut_down))
        _open[self] = None

    def close(self) -> Future[None]:
        self.closing = True
        if not self._closed.done() and not self.home.loop.is_closed():
            self.home.post(self._asked.set)
        return self.closed()

    def closed(self) -> Future[None]:
        """A new future each time, so that cancelling one caller's wait disturbs nothing else."""
        waiting: Future[None] = Future(self.home)
        if self.home.forked or self.home.loop.is_closed():
            waiting._succeed(None)
        else:
            self._closed._listen(lambda closed: closed._copy_to(waiting))
        return waiting

    async def _live(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._asked.wait()
        except asyncio.CancelledError:
            self.closing = self.abrupt = True
        try:
            await shut_down()
        except Exception as error:
            self._closed._fail(error)
        finally:
            _open.pop(self, None)
            self._closed._succeed(None)


_open: dict[Lifetime, None] = {}
_registered_in = 0


def _close_at_exit() -> None:
    global _registered_in
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        atexit.register(_close_all)
        # A child of multiprocessing leaves without running atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    live = [each for each in reversed(list(_open)) if each.home.loop.is_running() and not each.home.forked]
    for lifetime in live:
        lifetime.abrupt = True
        with contextlib.suppress(Exception):
            lifetime.close().wait(_EXIT_SECONDS)
    loops.stop_background()
