"""Runs a handler inside middleware and a gate. A worker that has neither never comes here."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, add_listener, end_of, ignore_failure, resolve
from aiorpc.concurrency.jobs import FutureJob
from aiorpc.concurrency.loops import Loop
from aiorpc.concurrency.task_modes import WithModes
from aiorpc.errors import RpcError
from aiorpc.runtime.gates import Gate
from aiorpc.runtime.ordering import ObjectLock
from aiorpc.runtime.scope import Current


class Raised(Exception):
    """Carries a handler's own exception to the middleware."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Turn:
    """Makes requests pass a point in the order in which they came, whatever else they wait for."""

    def __init__(self, latest: dict[Hashable, Future[None]], key: Hashable, loop: Loop) -> None:
        self._earlier, self._loop = latest.get(key), loop
        own = self._own = latest[key] = Future[None]()
        add_listener(own, lambda done: latest.pop(key) if latest.get(key) is done else None)

    async def wait(self) -> None:
        if self._earlier is not None and not self._earlier.done():
            await end_of(self._earlier)

    def end(self) -> None:
        if self._earlier is None or self._earlier.done():
            resolve(self._own)
        else:  # Through the loop, or a long queue of them would recurse.
            add_listener(self._earlier, lambda _: self._loop.post_later(resolve, self._own))


class Guard:
    """On the loop, as the request's task."""

    def __init__(self, request: Any, middleware: Sequence[Callable[..., Any]], gate: Gate | None) -> None:
        self.has_middleware = bool(middleware)
        self.is_inside = True
        self.token = b""  # Of its place in the gate.
        self.unfinished: list[Future[Any]] = []  # Middleware may return before the handler has.
        self._request, self._middleware, self._gate = request, middleware, gate
        self._was_called = False
        self._outcome: Any = None  # Of a stream that has run to its end.
        self._runtime_error: BaseException | None = None
        connection = request.connection
        self._turn = (
            _Turn(connection.turns, request.order_key(), connection.loop) if request.has_subject else None
        )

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
        """When the task and all that is `unfinished` have ended, even if the task never began."""
        self._end_turn()
        self._request.unlock()
        if self._gate is not None and self.token:
            self._gate.leave(self.token)
        self._request = self._runtime_error = None
        self.unfinished.clear()

    async def _through(self, depth: int) -> Any:
        if not self.is_inside:
            raise RuntimeError("middleware may not call next() after it has returned")
        if depth == len(self._middleware):
            return await self._handle()
        proceed = functools.partial(self._through, depth + 1)
        return await self._middleware[depth](Current(self._request), proceed)

    async def _handle(self) -> Any:
        if self._was_called:
            raise RuntimeError("middleware may call next() only once")
        self._was_called = True
        self.unfinished.append(ended := Future[None]())
        try:
            if self._turn is not None:
                await self._turn.wait()
            if self._gate is not None:
                await self._pass_gate(self._gate)
            return await self._call(self._request)
        except Raised as raised:
            error = raised.error
        except (RpcError, Failed) as own:
            self._runtime_error = own
            raise
        finally:
            self._end_turn()
            resolve(ended)
        try:
            raise error
        finally:
            del error

    async def _pass_gate(self, gate: Gate) -> None:
        """It trades its turn for one at the gate, so that later calls are shed at once."""
        gate.check_room()
        self._end_turn()
        turn = self._turn = _Turn(gate.turns, None, self._request.connection.loop)
        self.token = await gate.enter()
        await turn.wait()

    async def _call(self, request: Any) -> Any:
        if request.is_async:
            self._end_turn()
            result, left_in = await request.call_on_loop(), None
        else:
            result, left_in = await self._call_on_thread(request)
        if not request.awaits_result or not (request.is_stream or inspect.isawaitable(result)):
            return result
        request.unlock()
        rest = self._stream(request, result) if request.is_stream else request.awaited(result)
        return await (rest if left_in is None else WithModes(rest, left_in))

    async def _stream(self, request: Any, source: Any) -> None:
        self._outcome = await request.complete(source)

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
        self._end_turn()
        try:
            await end_of(future)
            return future.value()
        except asyncio.CancelledError as cancellation:
            if request.lock is not None and request.lock.withdraw():
                request.lock = None
            elif not executor.withdraw(job):  # A thread cannot be interrupted, and keeps its place.
                self.unfinished.append(end_of(future))
                request.tell_to_stop(request.aborted or type(cancellation)())
            raise
        finally:
            del future, job  # An error's traceback holds this frame.

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            turn.end()
