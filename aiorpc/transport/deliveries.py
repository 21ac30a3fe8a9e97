"""Puts together the buffers that follow their envelopes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from aiorpc.codec import Buffer
from aiorpc.concurrency.future import Future, ignore_failure, reject, resolve
from aiorpc.errors import Disconnected, Overloaded, ProtocolError, RpcError
from aiorpc.protocol.frames import Chunk
from aiorpc.transport.interfaces import BufferChannel
from aiorpc.v1 import exchange_pb2 as pb


class Delivery:
    """The buffers of one envelope. None of them is shown to anyone before it is full."""

    __slots__ = ("buffers", "complete", "missing")

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.missing: dict[int, tuple[int, int]] = {}  # Buffer id -> index and size.
        self.complete: Future[None] | None = None  # Absent if nothing had to be waited for.


_PLACEHOLDER = Buffer.allocate(0)


class Deliveries:
    def __init__(self) -> None:
        self._by_id: dict[int, Delivery] = {}
        self._filled: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def expect(self, rows: Sequence[pb.Buffer], channels: Sequence[BufferChannel]) -> Delivery:
        delivery = Delivery()
        for index, row in enumerate(rows):
            for channel in channels:
                if (buffer := channel.take(row)) is not None:
                    break
            delivery.buffers.append(buffer or _PLACEHOLDER)
            if buffer is None and row.size:
                if not row.id or row.id in self._by_id:
                    raise ProtocolError(f"buffer id {row.id} is not new")
                delivery.missing[row.id] = index, row.size
                self._by_id[row.id] = delivery
        if delivery.missing:
            delivery.complete = Future()
        return delivery

    def size_of(self, buffer_id: int) -> int | None:
        """The announced size of a buffer, or None if nobody waits for it."""
        delivery = self._by_id.get(buffer_id)
        return None if delivery is None else delivery.missing[buffer_id][1]

    def make_room(self, buffer_id: int, size: int, allocate: Callable[[int], Buffer]) -> Chunk | None:
        """The place for a buffer's next chunk, if it is awaited. The first chunk allocates the buffer."""
        delivery = self._by_id.get(buffer_id)
        if delivery is None or not size:
            return None
        index, total = delivery.missing[buffer_id]
        start = self._filled.get(buffer_id, 0)
        if start + size > total:
            raise ProtocolError(f"buffer {buffer_id} got more than the {total} bytes that were announced")
        if start == 0:
            try:
                delivery.buffers[index] = allocate(total)
            except MemoryError:
                self.abandon(delivery, Overloaded(f"the receiver has no memory for {total} bytes"))
                return None
        buffer = delivery.buffers[index]
        return Chunk(buffer_id, start, size, buffer.view()[start : start + size], buffer)

    def count(self, chunk: Chunk) -> None:
        """Counts a chunk that has been filled, and completes its buffer after the last."""
        delivery = self._by_id.get(chunk.buffer_id)
        # With two transports, a side could write one place twice, and so leave another as it was.
        if delivery is None or chunk.start != self._filled.get(chunk.buffer_id, 0):
            return
        buffer = delivery.buffers[delivery.missing[chunk.buffer_id][0]]
        if buffer is chunk.owner:
            self._filled[chunk.buffer_id] = chunk.start + chunk.size
            if chunk.start + chunk.size == buffer.size:
                self.complete(chunk.buffer_id, buffer)

    def complete(self, buffer_id: int, buffer: Buffer) -> None:
        delivery = self._by_id.pop(buffer_id)
        delivery.buffers[delivery.missing.pop(buffer_id)[0]] = buffer
        self._filled.pop(buffer_id, None)
        if not delivery.missing and delivery.complete is not None:
            resolve(delivery.complete)

    def abandon(self, delivery: Delivery, error: RpcError | None = None) -> None:
        for buffer_id in delivery.missing:
            self._by_id.pop(buffer_id, None)
            self._filled.pop(buffer_id, None)
        delivery.missing.clear()
        delivery.buffers = []
        if delivery.complete is not None and error is not None:
            ignore_failure(delivery.complete)
            reject(delivery.complete, error)

    def close(self, reason: str) -> None:
        for delivery in set(self._by_id.values()):
            self.abandon(delivery, Disconnected(reason))
