"""Runs a handler inside middleware and a gate. A request that has neither never comes here."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, add_listener, end_of, ignore_failure, resolve
from aiorpc.concurrency.jobs import FutureJob
from aiorpc.errors import RpcError
from aiorpc.runtime.gates import Gate
from aiorpc.runtime.ordering import ObjectLock
from aiorpc.runtime.scope import Current


class Raised(Exception):
    """Carries a handler's own exception to the middleware."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Place:
    """Keeps a request's place in its line, or later calls on its object would overtake it in middleware."""

    line: Hashable = None
    ready = False

    def go(self) -> None: ...


class Guard:
    """On the loop, as the request's task."""

    def __init__(self, request: Any, middleware: Sequence[Callable[..., Any]], gate: Gate | None) -> None:
        self.finished: Future[None] = Future()  # The result has had its snapshot taken.
        self.is_inside = True
        self._request, self._middleware, self._gate = request, middleware, gate
        self._place = _Place()
        self._passages: tuple[Future[None], Future[None]] | None = None
        self._has_entered = self._was_called = False
        self._outcome: Any = None  # Of a stream that has run to its end.
        self._runtime_error: BaseException | None = None
        if request.line_key is not None:
            request.connection.lines.hold(request.line_key, self._place)

    async def run(self) -> Any:
        """Returns the request's `Outcome`."""
        request = self._request
        try:
            result = await self._through(0)
        except BaseException as error:
            self.is_inside = False
            if error is self._runtime_error or request.replied:
                raise
            raise request.handler_failure(error) from None
        self.is_inside = False
        return self._outcome or await request.complete(result)

    def close(self) -> None:
        """When the task has ended, even if it never began."""
        self._leave_line()
        self._request.unlock()
        if self._gate is not None and self._has_entered:
            self._gate.leave()
        resolve(self.finished)
        self._request = self._runtime_error = None

    async def _through(self, depth: int) -> Any:
        if depth == len(self._middleware):
            return await self._handle()
        return await self._middleware[depth](
            Current(self._request), functools.partial(self._through, depth + 1)
        )

    async def _handle(self) -> Any:
        request = self._request
        if self._was_called or request is None:
            raise RuntimeError("middleware may call next() once, and before it returns")
        self._was_called = True
        try:
            if self._gate is not None:
                await self._pass_gate(self._gate)
            return await self._call(request)
        except Raised as raised:
            error = raised.error
        except (RpcError, Failed) as own:
            self._runtime_error = own
            raise
        try:
            raise error
        finally:
            del error

    async def _pass_gate(self, gate: Gate) -> None:
        """It waits outside its line, so that later calls are shed at once. Its passage keeps the order."""
        gate.check_room()
        self._leave_line()
        earlier, own = self._passages = gate.last_passage, Future[None]()
        gate.last_passage = own
        await gate.enter()
        self._has_entered = True
        if not earlier.done():
            await end_of(earlier)

    async def _call(self, request: Any) -> Any:
        if request.is_async:
            self._leave_line()
            result = await request.call_on_loop()
        else:
            result = await self._call_on_thread(request)
        if not request.awaits_result:
            return result
        if request.is_stream or inspect.isawaitable(result):
            request.unlock()
        if not request.is_stream:
            return await request.awaited(result)
        try:
            self._outcome = await request.complete(result)
        finally:
            request.lock = None  # Each step has released its own.
        return None

    async def _call_on_thread(self, request: Any) -> Any:
        """The object stays locked until the result's snapshot is taken."""
        job = FutureJob(functools.partial(contextvars.copy_context().run, request.call_on_thread))
        future, executor = job.future, request.connection.endpoint.executor
        ignore_failure(future)
        if request.has_subject:
            request.lock = ObjectLock(request.subject, executor, job, request.connection)
            request.lock.acquire(request.tokens)
        else:
            executor.submit(job, request.connection)
        self._leave_line()
        try:
            await end_of(future)
        except asyncio.CancelledError:
            if request.lock is not None and request.lock.withdraw():
                request.lock = None
            elif not executor.withdraw(job):
                while not future.done():  # A thread cannot be interrupted, and keeps its place in the gate.
                    with contextlib.suppress(asyncio.CancelledError):
                        await end_of(future)
            raise
        try:
            return future.value()
        finally:
            del future, job  # The error's traceback holds this frame.

    def _leave_line(self) -> None:
        if self._place.line is not None:
            self._request.connection.lines.leave(self._place)
        if self._passages is not None:
            (earlier, own), self._passages = self._passages, None
            post = self._request.connection.loop.post_later  # Or a long queue of them would recurse.
            resolve(own) if earlier.done() else add_listener(earlier, lambda _: post(resolve, own))
