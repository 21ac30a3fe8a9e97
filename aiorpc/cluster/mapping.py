"""`Pool.map`: items go out as the consumer asks for results, and the results come back in order.

Quick items of plain data share a call, since a call would cost more than they do.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Collection, Iterable
from typing import Any, Generic, Protocol, TypeVar

from aiorpc.cluster import map_chunks
from aiorpc.cluster.map_chunks import NotPlain
from aiorpc.cluster.seeding import Seeding
from aiorpc.concurrency.future import Future, add_listener, finished, has_failed, ignore_failure, resolve
from aiorpc.concurrency.loops import Loop
from aiorpc.scripting.stateless import FunctionGraph

T = TypeVar("T")

_MOST_IN_A_CALL = 128
_GROWTH = 8  # A call that turns out too long gives its other items back.
_AHEAD_FOR_EACH_REPLICA = 256  # Items that have been read, and whose results have not been taken.
_MOST_OF_A_SEQUENCE = 4096  # Reading one runs no code, so quick items may be read further ahead.
_BYTES_AHEAD = 256 << 20
_END: Any = object()


class Started(Protocol):
    future: Future[Any]
    reply_size: int
    connection: Any


@dataclasses.dataclass
class Workforce:
    """What a map needs of its pool."""

    loop: Loop
    start: Callable[[Any, tuple[Any, ...], bool], Started]  # The flag is `FailoverCall`'s `may_renew`.
    connections: Callable[[], list[Any]]  # Of the live replicas.
    can_share_calls: Callable[[], bool]
    seeding: Seeding | None  # None for an exposed name.


@dataclasses.dataclass(slots=True, eq=False)
class _Chunk:
    """Items that follow each other, and go in one call."""

    items: list[Any]  # Empty once they are no longer needed.
    count: int
    is_plain: bool
    is_seeded: bool = False
    call: Started | None = None
    results: list[Any] | None = None
    error: BaseException | None = None  # It comes after the results.
    size: int = 0


class _Arrivals:
    """The finished chunks of a map. Calls hold only this, so that dropping the map stops it."""

    def __init__(self) -> None:
        self.chunks: deque[_Chunk] = deque()
        self.waiter: Future[None] = finished(None)

    def add(self, chunk: _Chunk) -> None:
        self.chunks.append(chunk)
        self.wake()

    def wake(self, _: object = None) -> None:
        resolve(self.waiter)


class Results(Generic[T]):
    """What `Pool.map` returns. Iterate with `async for` or `for`, on one thread at a time.

    Closing it, or dropping it, cancels the calls under way. It is also a context manager of both kinds.
    """

    def __init__(
        self, workforce: Workforce, fn: Any, items: Iterable[Any] | AsyncIterable[Any], concurrency: int
    ) -> None:
        self._workforce, self._fn, self._concurrency = workforce, fn, concurrency
        self._root = [fn]  # In a list, an importable function counts as a constant.
        self._chunks: deque[_Chunk] = deque()  # In order.
        self._unsent: deque[_Chunk] = deque()
        self._ready: deque[T] = deque()
        self._arrivals = _Arrivals()
        self._reading: asyncio.Future[Any] | None = None  # The next item of an async source.
        self._running = self._ahead = self._bytes_ahead = 0
        self._chunk_size = 1
        self._source_writes = False  # To the variables that `fn` uses, so that each item needs its own.
        # A collection runs no code as it is read.
        self._graphs: list[FunctionGraph] | None = (
            None if isinstance(items, Collection) or type(fn) is str else []
        )
        self._sequence: Any = items if type(items) in (list, tuple, range) else None
        self._most_in_a_call = _MOST_IN_A_CALL if self._sequence is None else _MOST_OF_A_SEQUENCE
        self._is_async = not isinstance(items, Iterable) and isinstance(items, AsyncIterable)
        self._source: Any = aiter(items) if self._is_async else iter(items)  # type: ignore[arg-type]

    def __del__(self) -> None:
        if self._chunks or self._reading is not None:
            self._workforce.loop.post_later(_cancel, list(self._chunks), self._reading)

    def __iter__(self) -> Results[T]:
        if self._is_async:
            raise TypeError("the items are asynchronous, so the results need `async for`")
        return self

    def __next__(self) -> T:
        while not self._ready and self._must_wait(StopIteration):
            self._arrivals.waiter.wait()
        return self._ready.popleft()

    def __aiter__(self) -> Results[T]:
        return self

    async def __anext__(self) -> T:
        while not self._ready and self._must_wait(StopAsyncIteration):
            await self._arrivals.waiter
        return self._ready.popleft()

    def close(self) -> Future[None]:
        """Reads no more items. Results that were not taken are dropped."""
        chunks, self._chunks, self._source = self._chunks, deque(), None
        self._unsent.clear()
        self._ready.clear()
        _cancel(chunks, self._reading)
        self._reading = None
        self._arrivals.chunks.clear()
        self._arrivals.wake()
        return finished(None, self._workforce.loop)

    aclose = close

    def __enter__(self) -> Results[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Results[T]:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _must_wait(self, end: type[Exception]) -> bool:
        """Does what can be done now. If that gave no result, the waiter says when to go on."""
        self._arrivals.waiter = Future(self._workforce.loop)  # First, so that no arrival is missed.
        while self._chunks and self._arrivals.chunks:
            self._on_arrival(self._arrivals.chunks.popleft())
        self._send_more()
        if not self._chunks and self._source is None:
            raise end
        if not self._chunks or (chunk := self._chunks[0]).results is None:
            return True
        if not chunk.results and chunk.error is not None:
            error, chunk.error = chunk.error, None
            self.close()
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame.
        self._ready += chunk.results
        chunk.results = []
        if chunk.error is None:
            self._chunks.popleft()
            self._ahead -= chunk.count
            self._bytes_ahead -= chunk.size
        return False

    def _send_more(self) -> None:
        replicas, began = len(self._workforce.connections()) or 1, time.monotonic()
        slots = self._concurrency * replicas
        most_ahead = max(_AHEAD_FOR_EACH_REPLICA * replicas, 2 * slots)
        if self._chunk_size > _MOST_IN_A_CALL:
            most_ahead = max(most_ahead, (slots + 1) * self._chunk_size)
        while self._running < slots:
            if self._unsent:
                self._send(self._unsent.popleft())
                continue
            has_result = self._chunks and self._chunks[0].results is not None
            if has_result and (len(self._chunks) > slots or time.monotonic() - began > map_chunks.SECONDS):
                return  # The consumer is the slower, or the source is. Reading further ahead gains nothing.
            if self._source is None or self._ahead >= most_ahead or self._bytes_ahead >= _BYTES_AHEAD:
                return
            if not self._read_chunk(min(self._chunk_size, most_ahead - self._ahead)):
                return
            if self._arrivals.chunks and time.monotonic() - began > map_chunks.SECONDS:
                self._arrivals.wake()
                return

    def _read_chunk(self, room: int) -> bool:
        """Reads items for one call. Each is copied or sent before the next, as a source may reuse objects."""
        plain: list[Any] = []
        deadline, can_share = time.monotonic() + map_chunks.SECONDS, self._workforce.can_share_calls()
        if can_share and room > 1 and (atoms := self._read_atoms(room)):
            self._add(atoms, is_plain=True)
            return True
        try:
            while len(plain) < room and not (plain and (self._source_writes or time.monotonic() > deadline)):
                if (item := self._read_item()) is _END:
                    break
                try:
                    if not can_share:
                        raise NotPlain
                    plain.append(map_chunks.copy_of(item))
                except NotPlain:
                    self._add(plain, is_plain=True)
                    self._add([item], is_plain=False)
                    return True
        except Exception as error:
            self._add(plain, is_plain=True)
            self._source = None
            self._chunks.append(_Chunk([], 0, False, results=[], error=error))
            return False
        self._add(plain, is_plain=True)
        return bool(plain)

    def _read_atoms(self, room: int) -> list[Any]:
        """The next items of a sequence at once, if none of them needs a copy."""
        if self._sequence is None:
            return []
        # A copy of an iterator over a sequence is at the same place.
        items = list(itertools.islice(ahead := copy.copy(self._source), room))
        if not map_chunks.are_atoms(items):
            return []
        self._source = ahead
        return items

    def _read_item(self) -> Any:
        if not self._is_async:
            item = next(self._source, _END)
        elif self._reading is None:
            self._reading = asyncio.ensure_future(_next_of(self._source))
            self._reading.add_done_callback(self._arrivals.wake)
            return _END
        elif self._reading.done():
            reading, self._reading = self._reading, None
            item = reading.result()
        else:
            return _END
        if item is _END:
            self._source = None
        elif self._graphs is not None:
            self._watch_source(self._graphs)
        return item

    def _watch_source(self, graphs: list[FunctionGraph]) -> None:
        """Compares the function's variables at the first two items, which have a call each."""
        self._graphs = None
        with contextlib.suppress(Exception):  # The call says what cannot be sent.
            graphs.append(FunctionGraph(self._root, []))
            if len(graphs) == 1:
                self._graphs = graphs
            else:
                self._source_writes = graphs[1].differs_from(graphs[0])

    def _add(self, items: list[Any], *, is_plain: bool) -> None:
        if items:
            self._chunks.append(chunk := _Chunk(items, len(items), is_plain))
            self._ahead += len(items)
            self._send(chunk)

    def _send(self, chunk: _Chunk) -> None:
        workforce, seeding = self._workforce, self._workforce.seeding
        item = map_chunks.pack(chunk.items) if chunk.is_plain else chunk.items.pop()
        seeded = seeding and seeding.call_for(item, chunk.is_plain, workforce.connections())
        function, args = seeded or (
            (map_chunks.run, (self._fn, item)) if chunk.is_plain else (self._fn, (item,))
        )
        chunk.call, chunk.is_seeded = workforce.start(function, args, not self._source_writes), bool(seeded)
        self._running += 1
        arrivals = self._arrivals
        ignore_failure(chunk.call.future)
        add_listener(chunk.call.future, lambda _: arrivals.add(chunk))

    def _on_arrival(self, chunk: _Chunk) -> None:
        call, items, chunk.call, chunk.items = chunk.call, chunk.items, None, []
        assert call is not None
        self._running -= 1
        chunk.size = call.reply_size
        self._bytes_ahead += chunk.size
        chunk.results, outcome, seeding = [], None, self._workforce.seeding
        if has_failed(call.future):
            chunk.error = asyncio.CancelledError() if call.future.cancelled() else call.future.exception()
        elif chunk.is_seeded and seeding is not None:
            outcome, drawn_from = call.future.value()
            chunk.error = seeding.on_reply(drawn_from, call.connection)
        else:
            outcome = call.future.value()
        if chunk.error is None and not chunk.is_plain:
            chunk.results = [outcome]
        elif chunk.error is None:
            chunk.results, chunk.error, has_time_left = map_chunks.unpack(outcome)
            if chunk.error is None:
                self._adapt(chunk, items[len(chunk.results) :], has_time_left)
        if chunk.error is not None:
            self._source = None

    def _adapt(self, chunk: _Chunk, left: list[Any], has_time_left: bool) -> None:
        """The items that the worker had no time for are shared out again."""
        chunk.count -= len(left)
        size = self._chunk_size = (
            min(_GROWTH * chunk.count, self._most_in_a_call) if has_time_left else chunk.count
        )
        pieces = [left[start : start + size] for start in range(0, len(left), size)]
        for place, piece in enumerate(pieces, self._chunks.index(chunk) + 1 if left else 0):
            self._chunks.insert(place, again := _Chunk(piece, len(piece), True))
            self._unsent.append(again)


async def _next_of(source: Any) -> Any:
    return await anext(source, _END)


def _cancel(unfinished: Iterable[_Chunk], reading: asyncio.Future[Any] | None) -> None:
    for chunk in unfinished:
        call, chunk.call = chunk.call, None
        if call is not None:
            call.future.cancel()
    if reading is not None and not reading.get_loop().is_closed():
        reading.get_loop().call_soon_threadsafe(_drop, reading)


def _drop(reading: asyncio.Future[Any]) -> None:
    if not reading.cancel() and not reading.cancelled():
        reading.exception()  # So that asyncio does not report it as unseen.
