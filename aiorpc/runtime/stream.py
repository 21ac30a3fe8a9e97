"""The consumer's end of a stream."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any, Generic, TypeVar

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    end_of,
    finished,
    has_failed,
    ignore_failure,
    reject,
    resolve,
)
from aiorpc.concurrency.gathering import all_done
from aiorpc.errors import ProtocolError, RpcError
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime import hooks
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.messages import IncomingMessage, has_history
from aiorpc.runtime.outgoing import Call
from aiorpc.v1 import exchange_pb2 as pb

T = TypeVar("T")


class StreamCall(Call):
    kind = "stream"
    reads_items = True  # As opposed to passing them on unread.

    def __init__(
        self, connection: Connection, fields: dict[str, Any], target: RemoteRef | None = None
    ) -> None:
        super().__init__(connection, fields, target)
        fields["operation"] = pb.OPERATION_STREAM
        self.rank = 0
        self.window = self._credit = fields.setdefault("credit", connection.endpoint.limits.stream_window)
        self.items: deque[Future[Any]] = deque()  # In order; a small one may be complete before a large one.
        self.with_history: set[Future[Any]] = set()  # The producer stops after each.
        fields.setdefault("paced", self.reads_items)
        self._unfinished: set[IncomingMessage] = set()
        self._readers: list[Future[None]] = []
        add_listener(self.future, lambda _: connection.loop.post(self._on_last))

    def grant(self, items: int) -> None:
        self._credit += items
        if self.is_queued and not self.answered:
            self.connection.outbox.put({"id": self.number, "credit": {"items": items}})

    def resume(self) -> None:
        """On the reader's thread, so that the generator goes on behind what that has started."""
        ahead = all_done([end_of(each) for hook in self.hooks for each in hook.ahead_of_item()])
        add_listener(ahead, lambda _: self.connection.loop.post(self.grant, 0))

    def discard(self) -> None:
        ignore_failure(self.future)
        self.future.cancel()
        self.items.clear()
        self.with_history.clear()
        self._drop_unfinished()

    def _on_last(self) -> None:
        if self.answered:
            self._wake_readers()
        else:  # Timed out or cancelled, so the rest of a large item is not worth waiting for.
            self._drop_unfinished()

    def _drop_unfinished(self) -> None:
        while self._unfinished:
            self._unfinished.pop().abandon()
        for item in list(self.items):
            if not item.done():
                if has_failed(self.future):
                    copy_outcome(self.future, item)
                else:
                    item.cancel()
        self._wake_readers()

    def on_item(self, envelope: pb.Envelope) -> None:
        message = IncomingMessage(self.connection, envelope)
        for hook in self.hooks:
            hook.on_item(message.size)
        self._credit -= 1
        if self._credit < 0:
            raise ProtocolError("a stream sent more items than it had credit for")
        if self.future.done():
            message.abandon()
            return
        item: Future[Any] = Future()
        ignore_failure(item)
        if self.reads_items and has_history(message.refs):
            self.with_history.add(item)
        self.items.append(item)
        self._unfinished.add(message)
        read = self.reader_of(message)
        message.when_ready(functools.partial(self._on_item_ready, message, read, item))

    def reader_of(self, message: IncomingMessage) -> Any:
        refs = self.resolve_refs(message, self.grad) if message.refs else None
        for attach in hooks.on_recorded if refs else ():
            attach(self)
        return functools.partial(self.read, message, refs, None)

    def _on_item_ready(
        self, message: IncomingMessage, read: Any, item: Future[Any], error: BaseException | None
    ) -> None:
        self._unfinished.discard(message)
        if error is None and self.reads_items and message.is_slow_to_read(self.connection.receiving):
            post = functools.partial(self.connection.loop.post, self._settle, message, item)
            add_listener(self.on_a_thread(read), lambda done: post(done.value, None))
        else:
            self._settle(message, item, read, error)

    def _settle(
        self, message: IncomingMessage, item: Future[Any], read: Any, error: BaseException | None
    ) -> None:
        try:
            if error is not None:
                raise error
            resolve(item, read())
        except BaseException as raised:
            message.abandon()
            if isinstance(raised, RpcError):
                raised.maybe_ran = True
            reject(item, self.error_for(raised.failure) if isinstance(raised, Failed) else raised)
        self._wake_readers()

    @property
    def is_readable(self) -> bool:
        """Whether the next item, or else the end, is there."""
        ended = self.future.done()  # Read first: no item is added after the end.
        try:
            return self.items[0].done()
        except IndexError:
            return ended

    def readable(self) -> Future[None]:
        reader: Future[None] = Future(self.connection.loop)
        self.connection.loop.post(self._add_reader, reader)
        return reader

    def _add_reader(self, reader: Future[None]) -> None:
        self._readers = [*(each for each in self._readers if not each.done()), reader]
        self._wake_readers()

    def _wake_readers(self) -> None:
        if self.is_readable:
            readers, self._readers = self._readers, []
            for reader in readers:
                resolve(reader, None)


class Stream(Generic[T]):
    """What a remote generator yields. Iterate with `async for` or `for`.

    Closing the stream, or dropping it, closes the generator. It is also a context manager of both kinds.
    One thread at a time may iterate; any may close it.
    """

    def __init__(self, call: StreamCall) -> None:
        self._call = call
        self._consumed = 0
        self._is_paused = False
        self._closed = False

    def __del__(self) -> None:
        if not self._closed:
            self._call.connection.loop.post_later(self._call.discard)

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> T:
        while self._must_wait():
            await self._call.readable()
        return self._take(StopAsyncIteration)

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        while self._must_wait():
            self._call.readable().wait()
        return self._take(StopIteration)

    def close(self) -> Future[None]:
        """Stops the generator, whose `finally` blocks then run. Items that were not read are dropped."""
        loop = self._call.connection.loop
        if not self._closed:
            self._closed = True
            loop.post(self._call.discard)
        return finished(None, loop)

    aclose = close

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[T]:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _must_wait(self) -> bool:
        if self._is_paused:
            self._is_paused = False
            self._call.resume()
        return not self._closed and not self._call.is_readable

    def _take(self, end: type[Exception]) -> T:
        call = self._call
        try:
            item = call.items.popleft()
        except IndexError:
            item = None
        if self._closed:  # Checked after, since another thread may close the stream at any moment.
            raise end
        if item is None:
            self._closed = True
            call.future.value()
            raise end
        if has_failed(item):
            self.close()
        if item in call.with_history:
            call.with_history.discard(item)
            self._is_paused = True
            ignore_failure(call.future)  # A reader that stops here has missed nothing.
        self._consumed += 1
        if 2 * self._consumed >= call.window:
            call.connection.loop.post(call.grant, self._consumed)
            self._consumed = 0
        return item.value()
