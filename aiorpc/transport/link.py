"""Carries one session: its frames through the switchboard, and its buffers on the best channel for each.

Frames of envelopes and pieces of large buffers take turns, so a small call overtakes a large one.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Collection, Coroutine, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from aiorpc.codec import Buffer
from aiorpc.concurrency.future import Future, add_listener, end_of, resolve
from aiorpc.concurrency.loops import Loop
from aiorpc.errors import Disconnected, ProtocolError, RpcError
from aiorpc.protocol.frames import CHUNK_TAG, NO_TRANSPORT, Chunk
from aiorpc.protocol.session import Session
from aiorpc.protocol.switchboard import Switchboard
from aiorpc.transport.chunks import ChunkChannel, split_chunk_frame
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.interfaces import BufferChannel, Handshake, Meter, Transfer
from aiorpc.transport.polling import Polling
from aiorpc.transport.shared_memory import SharedMemoryChannel
from aiorpc.transport.stream_transport import FrameStream, StreamTransport
from aiorpc.transport.unix_handshake import UnixHandshake
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_TICK_SECONDS = 1.0
_GOODBYE_SECONDS = 2.0
_INTERLEAVED_TRANSFERS = 4


class Link:
    def __init__(
        self, session: Session, loop: Loop, lanes: Collection[str], meters: Mapping[str, Meter]
    ) -> None:
        self.session, self._outbox = session, session.outbox
        self.loop = loop
        self._meters = meters
        self.switchboard = Switchboard(session, self)
        self.deliveries = Deliveries()
        self.transfers: deque[Transfer] = deque()
        self.chunks = ChunkChannel(self.switchboard, self.deliveries, meters)
        self.shared_memory = SharedMemoryChannel(
            session, self.deliveries, meters["shm"], is_wanted="shm" in lanes
        )
        self.channels: list[BufferChannel] = [self.shared_memory, self.chunks]  # The best first.
        self.handshakes: list[Handshake] = [
            self.shared_memory,
            UnixHandshake(session, self.switchboard, is_wanted="unix" in lanes),
        ]
        self._stream: StreamTransport | None = None  # The newest.
        self._tasks: set[asyncio.Task[None]] = set()
        self._polling = Polling(loop, session.limits.poll_seconds)
        self._lazy_timers: set[float] = set()  # The delays for which a timer is set.
        self._buffer_ids = itertools.count(1)
        self._is_sending = self._write_is_due = self._releases_are_due = False
        self._is_pieces_turn = self._said_goodbye = self._awaits_hang_up = False
        self._done: Future[None] = Future()  # Nothing more needs to be said or heard.
        session.attach(self)
        add_listener(session.ended, self._on_session_end)
        add_listener(session.peer_has_left, lambda _: resolve(self._done))

    async def run(self, *, awaits_hang_up: bool) -> None:
        """Returns when the session has ended. Call `use_stream` first.

        Ending a gRPC stream under the other side's writes makes it lose what it has not read, the goodbye
        included. So with `awaits_hang_up`, the other side gets the time to hang up first.
        """
        session, board, self._awaits_hang_up = self.session, self.switchboard, awaits_hang_up
        self._tidy_timer = self.loop.call_later(_TICK_SECONDS, self._tidy, True)
        try:
            self.flush()
            await end_of(session.ended)
            if session.says_goodbye and not (board.output is board and board.is_cut):
                await asyncio.wait([self._done], timeout=_GOODBYE_SECONDS)  # type: ignore[type-var]
        finally:
            session.end(session.reason)
            self._outbox.close()
            self.transfers.clear()
            parts: list[Any] = [board, *self.handshakes, *self.channels]
            for part in parts:
                part.close()
            self._tidy_timer.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
            self._stream = None  # It leads to the server, and a tensor that a service keeps may lead here.

    def use_stream(self, stream: FrameStream, *, resumes: bool = False) -> Future[None]:
        """Drops any other stream for this one. The future finishes when this one can be closed."""
        self._stream = StreamTransport(stream, self.switchboard, self.start_task)
        self.switchboard.on_stream(self._stream, resumes=resumes)
        return self._stream.released

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task for which `run` waits before it returns."""
        self._tasks.add(task := self.loop.start_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _on_session_end(self, _: object) -> None:
        self.transfers = deque(each for each in self.transfers if each.is_answer)
        self.deliveries.close(str(self.session.reason))

    def _tidy(self, is_tick: bool) -> None:
        has_more = [channel for channel in self.channels if channel.tidy(is_tick)]
        self._tidy_timer = self.loop.call_later(
            0.001 if has_more else _TICK_SECONDS, self._tidy, not has_more
        )

    # Handshakes.

    def hello(self) -> dict[str, Any]:
        return {name: value for each in self.handshakes for name, value in each.hello().items()}

    def on_hello(self, hello: pb.Hello) -> None:
        for handshake in self.handshakes:
            handshake.on_hello(hello)
        self._open_if_settled()

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        for handshake in self.handshakes:
            handshake.on_envelope(body, envelope)
        if body != "release":
            self._open_if_settled()

    def _open_if_settled(self) -> None:
        """Opens the session. A client first waits for its lanes, so that its first call uses them."""
        if not self.session.is_client or not any(each.is_under_way for each in self.handshakes):
            self.session.open()

    # Reading.

    def on_frame(self, data: bytes, lane: str) -> None:
        self._meters[lane].bytes_received += len(data)
        try:
            if data and data[0] == CHUNK_TAG and (chunk := split_chunk_frame(data, len(data))):
                self.chunks.on_chunk(chunk[0], chunk[2])
                return
            frame = pb.Frame.FromString(data)
            if self._polling.awaits_read:
                self._polling.on_read()
            self.session.receive(frame)
            if frame.buffer:
                self.chunks.on_chunk(frame.buffer, memoryview(frame.chunk))
        except Exception as error:
            self._on_fault(error)

    def begin_chunk(self, start: bytes, frame_size: int) -> Chunk | None:
        parts = split_chunk_frame(start, frame_size)
        return None if parts is None else self.chunks.begin(*parts)

    def on_chunk(self, chunk: Chunk, lane: str) -> None:
        self._meters[lane].bytes_received += chunk.size
        self.deliveries.count(chunk)

    def on_end(self, error: BaseException | None) -> None:
        self.switchboard.read_the_rest()
        if error is None or isinstance(error, Disconnected):
            self.session.end(error or self.session.reason)
            if self._stream is None or self._stream.has_ended or not self._awaits_hang_up:
                resolve(self._done)
        else:
            self._on_fault(error)

    def _on_fault(self, error: BaseException) -> None:
        session, self._awaits_hang_up = self.session, False
        if isinstance(error, DecodeError):
            error = ProtocolError("a frame is not a valid aiorpc.v1.Frame")
        if session.closed:
            self.flush_soon()
        elif not isinstance(error, RpcError):
            logger.error(
                "closing the connection to %s after an internal error", session.label, exc_info=error
            )
            session.close(ProtocolError(f"internal error: {error!r}"), is_fault=True)
        elif session.is_client and session.peer is None:  # It was refused.
            session.end(error)
        else:
            logger.warning("closing the connection to %s: %s", session.label, error)
            session.close(error, is_fault=True)

    # Writing.

    def flush(self) -> None:
        """Sends a frame of envelopes now, if the transport takes one."""
        output = self.switchboard.output
        if output.is_writable and not self._is_sending:
            if self._polling.has_read and self._outbox.queue:
                self._polling.begin_round()
            self._is_sending = True  # A finalizer may make a call meanwhile, which must not overtake these.
            try:
                if frame := self._outbox.next_frame():
                    self._meters[output.lane].bytes_sent += len(frame)
                    output.send(frame)
            except BaseException:  # A frame has been lost, so no other may follow.
                self.switchboard.output = NO_TRANSPORT
                self.loop.post_later(self.on_end, None)
                raise
            finally:
                self._is_sending = False
        if self._outbox.queue or (self.transfers and output.chunk_bytes):
            self.flush_soon()

    def flush_soon(self) -> None:
        if not self._write_is_due and self.switchboard.output.is_writable:
            self._write_is_due = True
            self.loop.post_later(self.on_writable)

    def flush_lazily(self, seconds: float) -> None:
        if seconds not in self._lazy_timers:
            self._lazy_timers.add(seconds)
            try:  # A finalizer must not touch the loop's timers, so the loop sets this one.
                self.loop.post_later(self.loop.raw.call_later, seconds, self._on_timer, seconds)
            except RuntimeError:  # The loop is closed.
                return

    def _on_timer(self, seconds: float) -> None:
        self._lazy_timers.discard(seconds)
        self._releases_are_due = self._outbox.has_releases
        if self._releases_are_due or self._outbox.queue:
            self.flush_soon()

    def on_writable(self) -> None:
        """Sends one frame or one piece of a buffer, and leaves the rest to the loop's next turn."""
        outbox, output, self._write_is_due = self._outbox, self.switchboard.output, False
        if not output.is_writable:
            return
        has_envelopes = outbox.queue or self._releases_are_due
        if self.transfers and output.chunk_bytes and (self._is_pieces_turn or not has_envelopes):
            self._is_pieces_turn = False
            self._send_piece()
        elif has_envelopes:
            self._is_pieces_turn = True
            self.flush()
            self._releases_are_due = self._releases_are_due and outbox.has_releases
        elif self.transfers:
            return  # The transport says when it takes chunks again.
        elif outbox.last is not None:
            self._said_goodbye = True
            output.send(pb.Frame(envelopes=[outbox.last]).SerializeToString())
            outbox.close()
            self.flush_soon()
        elif self._said_goodbye and not self._awaits_hang_up:
            resolve(self._done)
        if outbox.queue or self.transfers or self._releases_are_due or outbox.last is not None:
            self.flush_soon()

    # Buffers.

    def allocate(self, size: int) -> Buffer:
        """Memory for data that is about to be sent. Any thread may call it."""
        for channel in self.channels:
            if (buffer := channel.allocate(size)) is not None:
                return buffer
        raise AssertionError("chunks take any buffer")

    def announce(self, buffer: Buffer, number: int, is_answer: bool) -> dict[str, int]:
        for channel in self.channels:
            if (row := channel.hand_over(buffer)) is not None:
                return {"size": buffer.size, **row}
        buffer_id = next(self._buffer_ids)
        if buffer.size:
            self.transfers.append(Transfer(buffer_id, buffer, number, is_answer))
            self._outbox.unread_bytes += buffer.size * is_answer
        return {"size": buffer.size, "id": buffer_id}

    def drop_transfers(self, number: int) -> None:
        self.transfers = deque(each for each in self.transfers if each.number != number)

    def drop_borrowed(self, number: int) -> None:
        def is_dropped(transfer: Transfer) -> bool:
            return transfer.number == number and transfer.is_borrowed

        self.switchboard.log.blank(is_dropped)
        self.transfers = deque(itertools.filterfalse(is_dropped, self.transfers))

    def _send_piece(self) -> None:
        transfer = self.transfers.popleft()
        self._is_sending = True  # No finalizer's call may split a chunk.
        try:
            size = next(filter(None, (channel.send_piece(transfer) for channel in self.channels)))
        finally:
            self._is_sending = False
        transfer.sent += size
        if transfer.sent < transfer.buffer.size:
            self.transfers.insert(_INTERLEAVED_TRANSFERS - 1, transfer)
        if transfer.is_answer:
            self._outbox.unread_bytes -= size
            self._outbox.note_progress()
