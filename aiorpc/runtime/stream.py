"""The consumer's end of a stream."""

from __future__ import annotations

import functools
from collections import deque
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aiorpc.autograd import deposits
from aiorpc.codec.failures import Failed
from aiorpc.errors import ProtocolError, RpcError
from aiorpc.future import Future, finished
from aiorpc.jobs import off_the_loop
from aiorpc.refs import Hold
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.call import Call
from aiorpc.runtime.resolving import Resolved
from aiorpc.transport.outbox import Parcel
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

T = TypeVar("T")


class StreamCall(Call):
    __slots__ = ("_arrivals", "_credit", "_readers", "items", "window")

    kind = "stream"

    def __init__(self, connection: Connection, request: dict[str, Any], target: Hold | None = None) -> None:
        super().__init__(connection, request, target)
        request["operation"] = pb.OPERATION_STREAM
        self.rank = 0
        self.window = self._credit = request.setdefault("credit", connection.endpoint.limits.stream_window)
        self.items: deque[Future[Any]] = deque()  # In order; a small one may be complete before a large one.
        self._arrivals: set[Arrival] = set()
        self._readers: list[Future[None]] = []
        self.future._listen(lambda _: connection.home.post(self._on_last))

    def grant(self, items: int) -> None:
        self._credit += items
        if self.parcel is not None and not self.answered:
            self.connection.outbox.put(Parcel({"id": self.number, "credit": {"items": items}}))

    def discard(self) -> None:
        self.future._ignore_failure()
        self.future.cancel()
        self.items.clear()
        self._drop_unfinished()

    def _on_last(self) -> None:
        if self.answered:
            self._wake_readers()
        else:  # Timed out or cancelled, so the rest of a large item is not worth waiting for.
            self._drop_unfinished()

    def _drop_unfinished(self) -> None:
        while self._arrivals:
            self._arrivals.pop().abandon()
        for item in list(self.items):
            if not item.done():
                if self.future._has_failed():
                    self.future._copy_to(item)
                else:
                    item.cancel()
        self._wake_readers()

    def on_item(self, envelope: pb.Envelope) -> None:
        arrival = Arrival(self.connection, envelope)
        if self.span is not None:
            self.span.bytes_received += arrival.size
        self._credit -= 1
        if self._credit < 0:
            raise ProtocolError("a stream sent more items than it had credit for")
        if self.future.done():
            arrival.abandon()
            return
        item: Future[Any] = Future()
        item._ignore_failure()
        self.items.append(item)
        self._arrivals.add(arrival)
        read = self.reader_of(arrival)
        arrival.when_ready(functools.partial(self._on_item_ready, arrival, read, item))

    def reader_of(self, arrival: Arrival) -> Any:
        has_inputs = self.tape is not None and self.tape.crossing.inputs > 0
        return functools.partial(self._item_of, arrival, self.resolve_refs(arrival, 0), has_inputs)

    def _item_of(self, arrival: Arrival, resolved: Resolved | None, has_inputs: bool) -> Any:
        value = self.result_of(arrival, resolved, None)
        if not has_inputs:
            return value
        return deposits.refuse(
            value, "no gradient flows through a stream; use call(), or detach the arguments"
        )

    def _on_item_ready(
        self, arrival: Arrival, read: Any, item: Future[Any], error: BaseException | None
    ) -> None:
        self._arrivals.discard(arrival)
        if error is None and self.is_slow_to_read(arrival):
            post = functools.partial(self.connection.home.post, self._settle, arrival, item)
            off_the_loop(read)._listen(lambda done: post(done.value, None))
        else:
            self._settle(arrival, item, read, error)

    def _settle(self, arrival: Arrival, item: Future[Any], read: Any, error: BaseException | None) -> None:
        try:
            if error is not None:
                raise error
            item._succeed(read())
        except BaseException as raised:
            arrival.abandon()
            if isinstance(raised, RpcError):
                raised.maybe_ran = True
            item._fail(self.error_for(raised.failure) if isinstance(raised, Failed) else raised)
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
        reader: Future[None] = Future(self.connection.home)
        self.connection.home.post(self._add_reader, reader)
        return reader

    def _add_reader(self, reader: Future[None]) -> None:
        self._readers = [*(each for each in self._readers if not each.done()), reader]
        self._wake_readers()

    def _wake_readers(self) -> None:
        if self.is_readable:
            readers, self._readers = self._readers, []
            for reader in readers:
                reader._succeed(None)


class Stream(Generic[T]):
    """What a remote generator yields. Iterate with `async for` or `for`.

    Closing the stream, or dropping it, closes the generator. It is also a context manager of both kinds.
    One thread at a time may iterate; any may close it.
    """

    def __init__(self, call: StreamCall) -> None:
        self._call = call
        self._consumed = 0
        self._closed = False

    def __del__(self) -> None:
        if not self._closed:
            self._call.connection.home.post_later(self._call.discard)

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> T:
        while not self._closed and not self._call.is_readable:
            await self._call.readable()
        return self._take(StopAsyncIteration)

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        while not self._closed and not self._call.is_readable:
            self._call.readable().wait()
        return self._take(StopIteration)

    def close(self) -> Future[None]:
        """Stops the generator, whose `finally` blocks then run. Items that were not read are dropped."""
        home = self._call.connection.home
        if not self._closed:
            self._closed = True
            home.post(self._call.discard)
        return finished(None, home)

    aclose = close

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[T]:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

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
        if item._has_failed():
            self.close()
        self._consumed += 1
        if 2 * self._consumed >= call.window:
            call.connection.home.post(call.grant, self._consumed)
            self._consumed = 0
        return item.value()
