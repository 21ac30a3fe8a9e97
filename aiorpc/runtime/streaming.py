"""The producer's end of a stream."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from aiorpc import codec
from aiorpc.jobs import FutureJob
from aiorpc.modes import Modes
from aiorpc.runtime.actors import Turn
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.execution import NO_SUBJECT, Execution, Outcome
from aiorpc.runtime.message import Message
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

_END: Any = object()
_SLOW_LINK_SECONDS = 0.005


class Streaming(Execution):
    """A generator that waits for credit holds no thread, and no turn on its object."""

    __slots__ = ("_credit", "_credited", "_step_context", "_step_inference", "_step_modes")

    def __init__(self, connection: Connection, number: int, request: pb.Request, arrival: Arrival) -> None:
        super().__init__(connection, number, request, arrival)
        self.grad = pb.GRAD_MODE_UNLINKED if request.grad else 0
        self._credit = request.credit
        self._credited = asyncio.Event()
        self._step_inference = False

    def on_credit(self, items: int) -> None:
        self._credit += items
        self._credited.set()

    def continues_on_loop(self, result: Any) -> bool:
        return True

    async def complete(self, result: Any) -> Outcome:
        source = await self.awaited(result)
        self._step_context, self._step_modes = contextvars.copy_context(), Modes.current()
        if hasattr(source, "__aiter__"):
            await self._pump_async(self._guarded(aiter, source))
        else:
            await self._pump(self._guarded(_iterate, source))
        return Outcome()

    async def _pump_async(self, iterator: Any) -> None:
        try:
            while await self._has_credit():
                item = await self._next_of(iterator)
                if item is _END:
                    return
                message = self._encode(item, later=True)
                del item
                if message.filled is not None:
                    await message.filled
                self._send(message)
                del message
                await asyncio.sleep(0)  # A generator that never waits must not hold the loop.
        finally:
            if hasattr(iterator, "aclose"):
                await self.awaited(iterator.aclose())

    async def _next_of(self, iterator: Any) -> Any:
        try:
            return await anext(iterator, _END)
        except BaseException as error:
            raise self.handler_failure(error) from None

    async def _pump(self, iterator: Any) -> None:
        try:
            while await self._has_credit():
                message = await self._step(functools.partial(self._next_message, iterator))
                if message is None:
                    return
                self._send(message)
                del message
        finally:
            if hasattr(iterator, "close"):
                await self._step(functools.partial(self._guarded, type(iterator).close, iterator))

    def _next_message(self, iterator: Any) -> Message | None:
        item = self._guarded(next, iterator, _END)
        return None if item is _END else self._encode(item)

    async def _has_credit(self) -> bool:
        while self._credit <= 0:
            self._credited.clear()
            await self._credited.wait()
        while self._link_is_behind():
            await asyncio.sleep(_SLOW_LINK_SECONDS)
        return not self.replied

    def _link_is_behind(self) -> bool:
        """Credit counts items, not bytes or streams. Stopping halfway leaves room for other replies."""
        outbox, limits = self.connection.outbox, self.connection.endpoint.limits
        return not self.replied and (
            2 * outbox.unread_bytes > limits.max_buffered_bytes
            or 2 * outbox.unread_answers > limits.max_calls_in_flight
        )

    async def _step(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on a thread. It waits even if cancelled: a running generator cannot be closed."""
        job = FutureJob(functools.partial(self._step_context.run, self._in_own_modes, work))
        future, executor = job.future, self.connection.endpoint.executor
        if self.subject is NO_SUBJECT:
            executor.submit(job, self.connection)
        else:
            self.turn = turn = Turn(self.subject, executor, job, self.connection)
            future._listen(lambda _: turn.leave())
            turn.enter(self.turns)
        future._ignore_failure()
        try:
            await future._ended()
        except asyncio.CancelledError:
            with contextlib.suppress(asyncio.CancelledError):
                await future._ended()
            raise
        return future.value()

    def _in_own_modes(self, work: Callable[[], Any]) -> Any:
        """A `with` block around a `yield` must follow the generator, and leave each thread as it was."""
        with torch.inference_mode(self._step_inference):
            outer = self._step_modes.install()
            try:
                with contextlib.nullcontext() if self.stopwatch is None else self.stopwatch.step():
                    return work()
            finally:
                self._step_inference = torch.is_inference_mode_enabled()
                self._step_modes = outer.install()

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            raise self.handler_failure(error) from None

    def _encode(self, item: Any, later: bool = False) -> Message:
        return Message.of(codec.encode(item, self.sending, "item", later))

    def _send(self, message: Message) -> None:
        if not self.replied:
            self._credit -= 1
            self.connection.answer({"id": self.number, "item": {}}, message, False)


def _iterate(source: Any) -> Any:
    if not hasattr(source, "__next__") and not isinstance(source, list | tuple | range):
        raise TypeError(f"stream() needs a generator, but the handler returned a {type(source).__name__}")
    return iter(source)
