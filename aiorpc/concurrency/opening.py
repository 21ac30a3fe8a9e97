"""What `connect`, `serve`, `spawn`, `join` and `pool` return."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import multiprocessing.util
import os
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    ignore_failure,
    reject,
    resolve,
    run_on,
    shielded,
)

_EXIT_SECONDS = 5.0


class Closable(Protocol):
    def close(self) -> Future[None]: ...


R = TypeVar("R", bound=Closable)


class Opening(Generic[R]):
    """Something about to be opened.

    `await` and `async with` open it on the running loop. `with` and `wait()` open it on the shared
    background loop, and so work in plain code and in notebooks.
    """

    def __init__(
        self,
        open_resource: Callable[[], Awaitable[R]],
        leave: Callable[[R, bool], Future[Any]] = lambda resource, _: resource.close(),
    ) -> None:
        """`leave` ends a `with` block, and is told whether that has failed."""
        self._open = open_resource
        self._leave = leave
        self._entered: list[R] = []

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"this is not open yet, so it has no {name!r}: use `async with`, `await`, `with` or .wait()"
            )

    def __await__(self) -> Generator[Any, None, R]:
        attempt = _Attempt(loops.nearest(), self._open)
        try:
            return (yield from attempt.future.__await__())
        except BaseException:
            attempt.abandon()
            raise

    async def __aenter__(self) -> R:
        self._entered.append(await self)
        return self._entered[-1]

    async def __aexit__(self, kind: object = None, *_: object) -> None:
        await shielded(self._leave(self._entered.pop(), kind is not None))

    def wait(self) -> R:
        """Opens it and returns it; the caller closes it."""
        loop = loops.background()
        loop.refuse_to_block()
        attempt = _Attempt(loop, self._open)
        try:
            return attempt.future.wait()
        except BaseException:
            attempt.abandon()
            raise

    def __enter__(self) -> R:
        self._entered.append(self.wait())
        return self._entered[-1]

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._leave(self._entered.pop(), kind is not None).wait()


class _Attempt(Generic[R]):
    """An opening under way. Whenever its caller gives up, what has been opened is closed."""

    def __init__(self, loop: loops.Loop, open_resource: Callable[[], Awaitable[R]]) -> None:
        _close_at_exit()
        self._opened: Future[R] = Future(loop)
        # A connection outlives the handler that opens it, and must not inherit its deadline.
        self.future = contextvars.Context().run(run_on, loop, lambda: self._open(open_resource))

    async def _open(self, open_resource: Callable[[], Awaitable[R]]) -> R:
        resource = await open_resource()
        resolve(self._opened, resource)
        return resource

    def abandon(self) -> None:
        self.future.cancel()
        add_listener(self._opened, lambda opened: ignore_failure(opened.value().close()))


class Lifetime:
    """Makes an async `shut_down` into a `close()` that any thread can call, any number of times.

    It also runs when the loop ends (`asyncio.run` cancels the task that waits here) or the process exits.
    """

    def __init__(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        self.loop = loops.nearest()
        self.closing = False
        self.abrupt = False  # Nobody asked for the close, so there is no time for a graceful one.
        self._closed: Future[None] = Future(self.loop)
        self._asked = asyncio.Event()
        self.loop.start_task(self._live(shut_down))
        _open[self] = None

    def close(self) -> Future[None]:
        self.closing = True
        if not self._closed.done() and not self.loop.raw.is_closed():
            self.loop.post(self._asked.set)
        return self.closed()

    def closed(self) -> Future[None]:
        """A new future each time, so that cancelling one caller's wait disturbs nothing else."""
        waiting: Future[None] = Future(self.loop)
        if self.loop.forked or self.loop.raw.is_closed():
            resolve(waiting, None)
        else:
            add_listener(self._closed, lambda closed: copy_outcome(closed, waiting))
        return waiting

    async def _live(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._asked.wait()
        except asyncio.CancelledError:
            self.closing = self.abrupt = True
        try:
            await shut_down()
        except Exception as error:
            reject(self._closed, error)
        finally:
            _open.pop(self, None)
            resolve(self._closed, None)


_open: dict[Lifetime, None] = {}
_registered_in = 0


def _close_at_exit() -> None:
    global _registered_in
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        multiprocessing.util.Finalize(None, _close_unless_atexit_will, exitpriority=1)


def _close_unless_atexit_will() -> None:
    """A forked child of multiprocessing never gets there. A spawned one first waits for its own children."""
    has_children = not all(each.daemon for each in multiprocessing.active_children())
    if has_children or multiprocessing.get_start_method(allow_none=True) != "spawn":
        _close_all()


# On import, so that it comes after the program's own handlers. One of them may be a graceful shutdown.
@atexit.register
def _close_all() -> None:
    live = [each for each in reversed(list(_open)) if each.loop.raw.is_running() and not each.loop.forked]
    for lifetime in live:
        lifetime.abrupt = True
        with contextlib.suppress(Exception):
            lifetime.close().wait(_EXIT_SECONDS)
    loops.stop_background()
