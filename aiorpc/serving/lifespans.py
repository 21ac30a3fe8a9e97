"""A service's own start and end."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from aiorpc.concurrency.task_modes import WithModes, inherited
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.devices import Choice, Use


class Lifespans:
    """Runs a service's lifespans, in one task: some libraries must be left in the task that entered them."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._started, self._ending = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[Exception | None] | None = None

    async def enter(self, choice: Choice | None) -> None:
        use = choice and Use(choice)

        async def live() -> Exception | None:
            return await WithModes(self._live(), inherited(), [use.step] if use else [])

        task = self._task = asyncio.create_task(live())
        task.add_done_callback(lambda _: self._started.set())
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        if use:
            use.make_lasting()
        if task.done():
            await self.leave()

    async def leave(self) -> None:
        task, self._task = self._task, None
        self._ending.set()
        if task is not None and (error := await task) is not None:
            raise error

    async def _live(self) -> Exception | None:
        """Returns its error, since a `SystemExit` out of a task would stop the loop."""
        before, middleware = set(self._catalog.by_name), len(self._catalog.middleware)
        added: set[str] = set()
        with_own = middleware
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    for lifespan in self._catalog.lifespans:
                        await _enter(stack, lifespan)
                finally:
                    added, with_own = self._catalog.by_name.keys() - before, len(self._catalog.middleware)
                self._started.set()
                # A loop that is ending cancels every task. The server still closes first, and then says so.
                while not self._ending.is_set():
                    with contextlib.suppress(asyncio.CancelledError):
                        await self._ending.wait()
        except SystemExit as error:
            return RuntimeError(f"the lifespan exited: {error}")
        except Exception as error:
            return error
        finally:
            del self._catalog.middleware[middleware:with_own]
            for name in added:  # So that the service can be served again.
                self._catalog.remove(name)
        return None


async def _enter(stack: contextlib.AsyncExitStack, lifespan: Callable[[], Any]) -> None:
    if inspect.isasyncgenfunction(lifespan):
        lifespan = contextlib.asynccontextmanager(lifespan)
    elif inspect.isgeneratorfunction(lifespan):
        lifespan = contextlib.contextmanager(lifespan)
    manager = lifespan()
    if hasattr(manager, "__aenter__"):
        await stack.enter_async_context(manager)
    else:
        stack.enter_context(manager)
