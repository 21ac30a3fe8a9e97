"""Reads one stream, and puts together the buffers that follow their envelopes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from aiorpc.codec import Buffer
from aiorpc.codec.memory import MEMORY
from aiorpc.errors import Overloaded, ProtocolError, RpcError
from aiorpc.future import Future
from aiorpc.transport.frames import split_chunk_frame
from aiorpc.transport.lanes import Lanes, Meter, Traffic
from aiorpc.transport.link import Link
from aiorpc.transport.polling import Polling
from aiorpc.v1 import exchange_pb2 as pb


class Delivery:
    """The buffers of one envelope. None of them is shown to anyone before it is full."""

    __slots__ = ("buffers", "complete", "missing")

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.missing: dict[int, tuple[int, int]] = {}  # Buffer id -> index and size.
        self.complete: Future[None] | None = None  # Absent if nothing had to be waited for.


_PLACEHOLDER = Buffer.allocate(0)


class Inbox:
    def __init__(
        self, lanes: Lanes, traffic: Traffic, polling: Polling, give_back: Callable[[int], None]
    ) -> None:
        self._polling = polling
        self._lanes = lanes
        self._traffic = traffic
        self._give_back = give_back
        self._deliveries: dict[int, Delivery] = {}
        self._filled: dict[int, int] = {}

    async def run(self, link: Link, on_envelope: Callable[[pb.Envelope], None]) -> None:
        """Returns at the end of the stream. It never waits for anything but the next frame."""
        while (frame := await link.read()) is not None:
            self.on_frame(on_envelope, self._traffic.grpc, frame)
            del frame

    def on_frame(self, on_envelope: Callable[[pb.Envelope], None], meter: Meter, data: bytes) -> None:
        meter.bytes_received += len(data)
        chunk = split_chunk_frame(data)
        if chunk is not None:
            self._on_chunk(*chunk)
            return
        try:
            frame = pb.Frame.FromString(data)
        except DecodeError:
            raise ProtocolError("a frame is not a valid aiorpc.v1.Frame") from None
        self._polling.on_read()
        for envelope in frame.envelopes:
            on_envelope(envelope)
        if frame.buffer:
            self._on_chunk(frame.buffer, memoryview(frame.chunk))

    def expect(self, announced: Sequence[pb.Buffer]) -> Delivery:
        """Memory for a buffer is taken only when its first chunk comes."""
        delivery = Delivery()
        for index, buffer in enumerate(announced):
            if buffer.HasField("block"):
                delivery.buffers.append(self._take_block(buffer.block, buffer.size))
                continue
            delivery.buffers.append(_PLACEHOLDER)
            if buffer.size:
                if not buffer.id or buffer.id in self._deliveries:
                    raise ProtocolError(f"buffer id {buffer.id} is not new")
                delivery.missing[buffer.id] = index, buffer.size
                self._deliveries[buffer.id] = delivery
        if delivery.missing:
            delivery.complete = Future()
        return delivery

    def abandon(self, delivery: Delivery, error: RpcError | None = None) -> None:
        for buffer_id in delivery.missing:
            self._deliveries.pop(buffer_id, None)
            self._filled.pop(buffer_id, None)
        delivery.missing.clear()
        delivery.buffers = []
        if delivery.complete is not None and error is not None:
            delivery.complete._ignore_failure()
            delivery.complete._fail(error)

    def close(self, error: Callable[[], RpcError]) -> None:
        for delivery in set(self._deliveries.values()):
            self.abandon(delivery, error())

    def on_placed(self, buffer_id: int, offset: int) -> None:
        delivery = self._deliveries.get(buffer_id)
        if delivery is None:
            self._give_back(offset)
            return
        index, size = delivery.missing[buffer_id]
        delivery.buffers[index] = self._take_block(offset, size)
        self._on_full(buffer_id, delivery)

    def _take_block(self, offset: int, size: int) -> Buffer:
        buffer = self._lanes.take_block(offset, size)
        self._traffic.shm.bytes_received += size
        return buffer

    def _on_chunk(self, buffer_id: int, data: memoryview) -> None:
        delivery = self._deliveries.get(buffer_id)
        if delivery is None or not data:
            return
        index, size = delivery.missing[buffer_id]
        start = self._filled.get(buffer_id, 0)
        end = start + len(data)
        if end > size:
            raise ProtocolError(f"buffer {buffer_id} got more than the {size} bytes that were announced")
        if start == 0:
            try:
                delivery.buffers[index] = self._lanes.private.allocate(size)
            except MemoryError:
                self.abandon(delivery, Overloaded(f"the receiver has no memory for {size} bytes"))
                return
        address = delivery.buffers[index].address
        MEMORY[address + start : address + end] = data
        self._filled[buffer_id] = end
        if end == size:
            self._on_full(buffer_id, delivery)

    def _on_full(self, buffer_id: int, delivery: Delivery) -> None:
        del self._deliveries[buffer_id], delivery.missing[buffer_id]
        self._filled.pop(buffer_id, None)
        if not delivery.missing and delivery.complete is not None:
            delivery.complete._succeed(None)
