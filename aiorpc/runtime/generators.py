"""The producer's end of a stream."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from aiorpc import codec
from aiorpc.concurrency import task_modes
from aiorpc.protocol.message import Message
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handlers import HandlerRequest, Outcome
from aiorpc.runtime.messages import has_history, to_message
from aiorpc.v1 import exchange_pb2 as pb

_END: Any = object()
_QUICK_SECONDS, _SMALL_BYTES = 100e-6, 4096
_PROVEN_STREAK = (
    32  # An item waits if the next step keeps the GIL, so a few words before long work go singly.
)


class StreamRequest(HandlerRequest):
    """A generator that waits for credit holds no thread, and no lock on its object."""

    is_stream = True

    def __init__(self, connection: Connection, envelope: pb.Envelope, fields: pb.Request) -> None:
        super().__init__(connection, envelope, fields)
        self._credit = fields.credit
        self._credited = asyncio.Event()
        self._streak = 0  # Of items that came at once.
        self._made: deque[Message] = deque()
        self._unread = 0  # Items with a history. The reader may step the weights before it asks for more.

    def on_credit(self, items: int) -> None:
        self._credit += items
        self._unread -= not items
        self._credited.set()

    async def complete(self, result: Any) -> Outcome:
        source = await self.awaited(result)
        self._step_context, self._step_modes = contextvars.copy_context(), task_modes.inherited()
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
                await self.until_sendable(message)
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
                try:
                    if not await self._step(functools.partial(self._produce, iterator, self._credit)):
                        return
                finally:
                    self._send_made()
        finally:
            if hasattr(iterator, "close"):
                await self._step(functools.partial(self._guarded, type(iterator).close, iterator))

    def _produce(self, iterator: Any, credit: int) -> bool:
        """Small items that come at once share a turn on the thread. Returns False after the last."""
        for _ in range(credit):
            began = time.monotonic()
            if (item := self._guarded(next, iterator, _END)) is _END:
                return False
            self._streak = self._streak + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
            self._made.append(message := self._encode(item))
            del item
            if self.replied or self._streak < _PROVEN_STREAK or message.refs or message.size > _SMALL_BYTES:
                break
            if len(self._made) == 1:  # The next one may be long in coming.
                self.connection.loop.post(self._send_made)
        return True

    def _send_made(self) -> None:
        while self._made:
            self._send(self._made.popleft())

    async def _has_credit(self) -> bool:
        while self._credit <= 0 or self._unread > 0:
            self._credited.clear()
            await self._credited.wait()
        while self._link_is_behind():
            await self.connection.outbox.progress()
        return not self.replied

    def _link_is_behind(self) -> bool:
        """Credit counts items, not bytes or streams. Stopping halfway leaves room for other replies."""
        outbox, limits = self.connection.outbox, self.connection.endpoint.limits
        return not self.replied and (
            2 * outbox.unread_bytes > limits.max_buffered_bytes
            or 2 * outbox.unread_answers > limits.max_calls_in_flight
        )

    async def _step(self, work: Callable[[], Any]) -> Any:
        return await self.take_turn(functools.partial(self._step_context.run, self._in_own_modes, work))

    def _in_own_modes(self, work: Callable[[], Any]) -> Any:
        """A `with` block around a `yield` must follow the generator, and leave each thread as it was."""
        outer = self._step_modes.install()
        try:
            return self.take_step(work)
        finally:
            self._step_modes = outer.install()

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            raise self.handler_failure(error) from None

    def _encode(self, item: Any, later: bool = False) -> Message:
        for hook in self.hooks:
            item = hook.on_yield(self, item)
        encoded = codec.encode(item, self.sending, "item", later)
        message = to_message(encoded)
        for hook in self.hooks:
            hook.on_encoded_item(self, encoded, message)
        return message

    def _send(self, message: Message) -> None:
        if not self.replied:
            self._credit -= 1
            self._unread += self.fields.paced and has_history(message.refs)
            self.connection.received.send_item(self, message)


def _iterate(source: Any) -> Any:
    if not hasattr(source, "__next__") and not isinstance(source, list | tuple | range):
        raise TypeError(f"stream() needs a generator, but the handler returned a {type(source).__name__}")
    return iter(source)
