"""Everything that waits to be written to one stream."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from aiorpc.codec import Buffer, memory
from aiorpc.loops import LoopQueue
from aiorpc.transport.frames import CHUNK_BYTES, chunk_frame
from aiorpc.transport.lanes import Lanes, Traffic
from aiorpc.transport.link import Sink
from aiorpc.transport.polling import Polling
from aiorpc.transport.unix import UnixLink
from aiorpc.v1 import exchange_pb2 as pb

MAX_INLINE_PAYLOAD = 256 << 10

_BATCH_BYTES = 256 << 10
_BATCH_ENVELOPES = 256
_EARLY_ENVELOPES = 48  # The other side starts on a long burst while this one is still making it.
_RELEASES_IN_A_BATCH = 16_384
_LAZY_SECONDS = 0.002
_COPY_SLICE = 1 << 20
_INTERLEAVED_TRANSFERS = 4


class Parcel:
    """An envelope, and the buffers that go with it."""

    __slots__ = ("buffers", "fields", "is_answer", "keep", "sent", "size", "weight")

    def __init__(
        self, fields: dict[str, Any], buffers: Sequence[Buffer] = (), size: int = 0, weight: int = 0
    ) -> None:
        self.fields = fields
        self.buffers = buffers
        self.size = size  # Of the payload and buffers.
        self.weight = weight  # Roughly, of the envelope in its frame.
        self.is_answer = False  # The other side caused it, so it counts against the other side's limits.
        self.keep: object = None  # Holds that must not be released before the envelope that names them.
        self.sent = False


class _Transfer:
    __slots__ = ("block", "buffer", "done", "id", "is_answer", "number")

    def __init__(self, buffer_id: int, buffer: Buffer, parcel: Parcel) -> None:
        self.id = buffer_id
        self.buffer = buffer
        self.number = parcel.fields["id"]
        self.is_answer = parcel.is_answer
        self.block: Buffer | None = None
        self.done = 0


class Outbox:
    """Writes whatever has queued up since its last write, so batching adds no delay.

    Batches of envelopes and pieces of large buffers take turns, so a small call overtakes a large one.
    """

    def __init__(self, home: LoopQueue, lanes: Lanes, traffic: Traffic, polling: Polling) -> None:
        self._home = home
        self._polling = polling
        self._lanes = lanes
        self._traffic = traffic
        self._meter = traffic.grpc
        self._move: tuple[Parcel, UnixLink] | None = None
        self._socket: UnixLink | None = None
        self._parcels: deque[Parcel] = deque()
        self._transfers: deque[_Transfer] = deque()
        self._released_holds: deque[int] = deque()
        self._released_blocks: deque[int] = deque()
        self._buffer_ids = itertools.count(1)
        self._sleeper: asyncio.Future[None] | None = None
        self._has_greeted = False
        self._is_sending = False
        self._flush_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._last: Parcel | None = None
        self._closed = False
        self.unread_answers = 0
        self.unread_bytes = 0

    def put(self, parcel: Parcel, *, lazily: bool = False, alone: bool = False) -> None:
        """A lazy parcel keeps its place in the order, but waits a moment for another to share a frame.

        `alone` says that no other is likely to follow, so it need not even wait for the loop's next turn.
        """
        if self._closed:
            return
        self._parcels.append(parcel)
        if parcel.is_answer:
            self.unread_answers += 1
            self.unread_bytes += parcel.size
        if lazily:
            self._flush_soon()
            return
        is_due = alone or len(self._parcels) >= _EARLY_ENVELOPES
        if is_due and self._socket is not None and self._socket.is_clear and not self._is_sending:
            self._send_batch(self._socket)
        if self._sleeper is not None and (self._parcels or self._transfers):
            self._wake()

    def move_to_socket(self, notice: Parcel, socket: UnixLink) -> None:
        """The frames that follow the one with `notice` go to `socket`."""
        self._move = notice, socket
        self.put(notice)

    def release_hold(self, number: int) -> None:
        """Safe from any thread and in a finalizer, as is `release_block`."""
        if not self._closed:
            self._released_holds.append(number)
            self._flush_soon()

    def release_block(self, offset: int) -> None:
        if not self._closed:
            self._released_blocks.append(offset)
            self._flush_soon()

    def drop_transfers(self, number: int) -> None:
        """Stops sending the buffers of a request that has been answered."""
        if self._transfers:
            self._transfers = deque(each for each in self._transfers if each.number != number)

    def finish(self, last: Parcel) -> None:
        """Ends `run` once the answers that are queued have been written, and then `last`."""
        self._last = last
        self._closed = True
        self._parcels = deque(each for each in self._parcels if "request" not in each.fields)
        self._transfers = deque(each for each in self._transfers if each.is_answer)
        self._wake()

    def close(self) -> None:
        self._closed = True
        self._parcels.clear()
        self._transfers.clear()
        if self._timer is not None:
            self._timer.cancel()

    async def run(self, link: Sink) -> None:
        while True:
            if self._parcels or self._has_releases:
                if self._socket is None:
                    await link.write(self._next_batch())
                else:
                    self._send_batch(self._socket)
                    await self._socket.drain()
                link = self._socket or link
                if not self._transfers and not self._parcels and self._last is None:
                    # Releases alone are not worth a frame of their own until the timer says so.
                    await self._sleep()
                    continue
            if self._transfers:
                await self._advance_transfer(link)
            elif self._parcels:
                continue
            elif self._last is not None:
                await link.write(pb.Frame(envelopes=[self._last.fields]).SerializeToString())
                return
            else:
                await self._sleep()

    @property
    def _has_releases(self) -> bool:
        """They lead their batch, but nothing may come before the hello."""
        return self._has_greeted and bool(self._released_holds or self._released_blocks)

    def _send_batch(self, socket: UnixLink) -> None:
        self._is_sending = True  # A finalizer may make a call meanwhile, which must not overtake these.
        try:
            socket.send(self._next_batch())
        except BaseException:
            socket.give_up()
            raise
        finally:
            self._is_sending = False

    def _sleep(self) -> asyncio.Future[None]:
        if self._has_releases:
            self._flush_soon()
        self._sleeper = self._home.loop.create_future()
        return self._sleeper

    def _wake(self) -> None:
        sleeper, self._sleeper = self._sleeper, None
        if sleeper is not None and not sleeper.done():
            sleeper.set_result(None)

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._home.post_later(self._start_timer)

    def _start_timer(self) -> None:
        if not self._closed and not self._home.loop.is_closed():
            self._timer = self._home.call_later(_LAZY_SECONDS, self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._parcels or self._has_releases:
            self._wake()

    def _next_batch(self) -> bytes:
        envelopes: list[Any] = []
        if self._parcels:
            self._polling.on_write()
        if self._has_releases:
            holds, blocks = _take(self._released_holds), _take(self._released_blocks)
            envelopes.append({"release": {"holds": holds, "blocks": blocks}})
        parcels, weight = self._parcels, 0
        while parcels and weight < _BATCH_BYTES and len(envelopes) < _BATCH_ENVELOPES:
            parcel = parcels.popleft()
            if parcel.is_answer:
                self.unread_answers -= 1
                self.unread_bytes -= parcel.size
            if parcel.buffers:
                parcel.fields["buffers"] = [self._announce(buffer, parcel) for buffer in parcel.buffers]
                parcel.buffers = ()
            envelopes.append(parcel.fields)
            weight += parcel.weight
            parcel.sent = True
            parcel.keep = parcel.fields = None  # type: ignore[assignment]
        frame = pb.Frame(envelopes=envelopes).SerializeToString()
        self._meter.bytes_sent += len(frame)
        self._has_greeted = True
        if self._move is not None and self._move[0].sent:
            self._socket, self._meter, self._move = self._move[1], self._traffic.unix, None
        return frame

    def _announce(self, buffer: Buffer, parcel: Parcel) -> dict[str, int]:
        arena = self._lanes.arena
        if arena is not None and arena.owns(buffer):
            self._traffic.shm.bytes_sent += buffer.size
            return {"size": buffer.size, "block": arena.lend(buffer)}
        transfer = _Transfer(next(self._buffer_ids), buffer, parcel)
        if buffer.size:
            self._transfers.append(transfer)
            self.unread_bytes += buffer.size * transfer.is_answer
        return {"size": buffer.size, "id": transfer.id}

    async def _advance_transfer(self, link: Sink) -> None:
        transfers, arena = self._transfers, self._lanes.arena
        transfer = transfers.popleft()
        buffer, start = transfer.buffer, transfer.done
        if start == 0 and buffer.borrowed and arena is not None:
            transfer.block = arena.allocate(buffer.size)
        transfer.done = min(start + (CHUNK_BYTES if transfer.block is None else _COPY_SLICE), buffer.size)
        self.unread_bytes -= (transfer.done - start) * transfer.is_answer
        if transfer.done < buffer.size:
            transfers.insert(_INTERLEAVED_TRANSFERS - 1, transfer)
        if transfer.block is None:
            frame = chunk_frame(transfer.id, buffer.view()[start : transfer.done])
            self._meter.bytes_sent += len(frame)
            await link.write(frame)
            return
        memory.copy(transfer.block.address + start, buffer.address + start, transfer.done - start)
        if transfer.done == buffer.size and arena is not None:
            self._traffic.shm.bytes_sent += buffer.size
            placed = {"buffer": transfer.id, "block": arena.lend(transfer.block)}
            self._parcels.append(Parcel({"shared_memory": {"placed": placed}}))
        await asyncio.sleep(0)


def _take(released: deque[int]) -> list[int]:
    return [released.popleft() for _ in range(min(len(released), _RELEASES_IN_A_BATCH))]
