"""A frame transport that outlives its streams: it numbers frames, and after a cut sends the lost ones again.

Frames go on the present gRPC stream, or on a TCP socket beside it. With a side that cannot resume, it only
passes them through. `exchange.proto` has the rules, under `Resumable`. `resuming` has what is particular to a
client and to a worker.
"""

from __future__ import annotations

import asyncio
import math
from typing import Any

from google.protobuf.message import DecodeError

from aiorpc.codec.structure import varint
from aiorpc.concurrency.future import Future, end_of, resolve
from aiorpc.concurrency.loops import Loop
from aiorpc.errors import Disconnected, ProtocolError
from aiorpc.protocol.outbox import Envelope
from aiorpc.protocol.resending import FrameLog
from aiorpc.protocol.session import Session
from aiorpc.transport.chunks import CHUNK_BYTES, CHUNK_FRAME_TAG
from aiorpc.transport.interfaces import Chunk, ChunkOwner, FrameReceiver, FrameTransport
from aiorpc.transport.sockets import SocketTransport
from aiorpc.transport.streams import FrameStream, StreamTransport
from aiorpc.transport.tcp_lane import TcpSide
from aiorpc.transport.window import Window
from aiorpc.v1 import exchange_pb2 as pb

TICKS = 8  # In a `peer_timeout`.

UNNUMBERED_TAG = pb.Frame.RECEIVED_FIELD_NUMBER << 3


class Resumable:
    """As it is, it never resumes."""

    def __init__(self, session: Session, loop: Loop, receiver: FrameReceiver) -> None:
        self.session, self.loop, self.receiver = session, loop, receiver
        self.log = FrameLog()
        self.is_resumable = False
        self.is_cut = False  # From the loss of a stream until both sides have resumed.
        self.silent_ticks = 0  # Not seconds, in which this loop may have been too busy to read.
        self.grpc: StreamTransport | None = None
        self.writer: FrameTransport | None = None
        self.tcp: TcpSide | None = None
        self._keeps_frames = True
        self._tick_seconds = session.limits.peer_timeout / TICKS
        self._confirmed: Future[None] | None = None
        self._sockets: list[SocketTransport] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._released: Future[None] = Future()
        self._window = Window()
        self._holding: asyncio.TimerHandle | None = None
        self._ticking: asyncio.TimerHandle | None = None

    # For a subclass.

    def hello(self) -> dict[str, Any]:
        return {}

    def on_hello(self, hello: pb.Hello) -> None:
        self.is_resumable = self._keeps_frames = False
        self.log.clear()

    def on_resume(self, resume: pb.Resume, received: int) -> None: ...

    def on_cut(self) -> None: ...

    def on_tick(self) -> None:
        self.silent_ticks += 1
        for each in self._sockets:
            if each.has_progressed:
                each.has_progressed, self.silent_ticks = False, 0
        if self.grpc is None and self.silent_ticks >= TICKS:
            self.give_up(
                Disconnected(f"the connection to {self.session.label} was lost, and did not come back")
            )
        elif self.session.peer is not None:
            self.log.owes_confirmation = True  # The heartbeat.
            self._confirm()

    def allow_resuming(self, their_timeout: float = math.inf) -> None:
        """The shorter of the two timeouts counts, since one side cannot resume alone."""
        self.is_resumable = True
        self._tick_seconds = min(self.session.limits.peer_timeout, max(their_timeout, 0.1), 86_400) / TICKS
        self._schedule_tick()

    def _schedule_tick(self) -> None:
        if self._ticking is not None:
            self._ticking.cancel()
        self._ticking = self.loop.call_later(self._tick_seconds, self._tick)

    def _tick(self) -> None:
        if self.is_resumable and not self.session.closed:
            self._schedule_tick()
            self.on_tick()

    def resume(self, received: int) -> None:
        """The other side is on the new stream, and has had so many frames."""
        for number, (head, data, owner) in self.log.to_resend(received):
            if data is None:
                self._write(head)
            else:
                self._write_chunk(number, head, data, owner)
        self.is_cut = False  # Only now, so that no new frame overtakes those.
        self.receiver.on_writable()

    async def wait_confirmed(self) -> None:
        """Returns when the other side has all that was sent, or has taken none of it for `peer_timeout`."""
        while self.log and self.is_resumable:
            left, self._confirmed = len(self.log), Future()
            await asyncio.wait([self._confirmed], timeout=self._tick_seconds * TICKS)  # type: ignore[type-var]
            if len(self.log) == left and not self._confirmed.done():
                return

    def give_up(self, error: BaseException | None) -> None:
        self.receiver.on_end(error)

    # Streams and sockets.

    def use(self, stream: FrameStream) -> Future[None]:
        """Drops the last stream for this one. The future says when this one can be closed."""
        self._drop()
        self.writer = self.grpc = StreamTransport(stream, self)
        self.grpc.start_reading()
        self._released, self._window = Future(), Window()
        return end_of(self._released)

    def cut(self) -> None:
        if not self.is_cut and self.silent_ticks <= 1:  # No heartbeat is missing, so the wait starts now.
            self.silent_ticks = 0
            self._schedule_tick()
        elif not self.is_cut and self.silent_ticks > TICKS + 1:  # It has answered pings, so it is only busy.
            self.silent_ticks = TICKS // 2
        self._drop()
        if not self.is_cut:
            self.is_cut = True
            self.on_cut()

    def _drop(self) -> None:
        stream, released = self.grpc, self._released
        for part in filter(None, (stream, self.tcp, *self._sockets)):
            part.close()
        self.grpc = self.writer = self.tcp = None
        self._sockets = []
        if stream is not None:
            self._closing.add(closing := self.loop.start_task(stream.wait_closed()))
            closing.add_done_callback(self._closing.discard)
            closing.add_done_callback(lambda _: resolve(released))

    def add_transport(self, transport: SocketTransport) -> None:
        self._sockets.append(transport)

    def move_to(self, transport: FrameTransport, notice: Envelope) -> None:
        self.say(notice)
        self.writer = transport
        self.release_chunks()

    def hold_chunks(self, seconds: float) -> None:
        """They wait for the next move, but no longer than that."""
        self._holding = self.loop.call_later(seconds, self.release_chunks)

    def release_chunks(self) -> None:
        if self._holding is not None:
            self._holding.cancel()
        self._holding = None
        self.loop.post_later(self.on_writable)

    def close(self) -> None:
        self._drop()
        self.log.clear()
        if self._confirmed is not None:
            resolve(self._confirmed)
        for timer in filter(None, (self._ticking, self._holding)):
            timer.cancel()

    async def wait_closed(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    # Writing.

    @property
    def lane(self) -> str:
        return "grpc" if self.writer is None else self.writer.lane

    @property
    def is_writable(self) -> bool:
        writer = self.writer
        return (
            writer is not None
            and writer.is_writable
            and not self.is_cut
            and (not self.log.is_full or self.session.closed)
        )

    @property
    def chunk_bytes(self) -> int:
        if self.writer is not self.grpc:
            return SocketTransport.chunk_bytes
        if self.session.closed or not self.is_resumable:
            return CHUNK_BYTES
        return (
            0
            if self._holding is not None or self._window.is_full
            else min(CHUNK_BYTES, self._window.size // 4)
        )

    def send(self, frame: bytes) -> None:
        if self._keeps_frames:
            self.log.keep((frame, None, None), len(frame))
        if not self.is_cut:
            self._write(frame)

    def send_chunk(self, head: bytes, data: memoryview, owner: ChunkOwner) -> None:
        if self._keeps_frames:
            self.log.keep((head, data, owner), len(data))
        self._write_chunk(self.log.sent, head, data, owner)

    def say(self, *envelopes: Envelope) -> None:
        """In a frame that is not numbered, and so concerns only the present stream."""
        confirmation = bytes([UNNUMBERED_TAG]) + varint(self.log.confirm())
        self._write(
            confirmation + pb.Frame(envelopes=envelopes).SerializeToString() if envelopes else confirmation
        )

    def _confirm(self) -> None:
        if (
            self.log.owes_confirmation
            and self.writer is not None
            and self.writer.is_writable
            and not self.is_cut
        ):
            self.say()

    def _write(self, frame: bytes) -> None:
        if (writer := self.writer) is not None:
            writer.send(frame)

    def _write_chunk(self, number: int, head: bytes, data: memoryview, owner: ChunkOwner) -> None:
        if (writer := self.writer) is not None:
            if writer is self.grpc and self.is_resumable:
                self._window.on_sent(number, len(data))
            writer.send_chunk(head, data, owner)

    def on_writable(self) -> None:
        if self.is_resumable:
            self._confirm()
        self.receiver.on_writable()

    # Reading.

    def on_frame(self, frame: bytes, lane: str) -> None:
        self.silent_ticks = 0
        if self.is_resumable and frame and frame[0] == UNNUMBERED_TAG:
            try:
                self._on_unnumbered(pb.Frame.FromString(frame))
            except DecodeError:
                self.give_up(ProtocolError("a frame is not a valid aiorpc.v1.Frame"))
            except ProtocolError as error:
                self.give_up(error)
        elif self.is_cut:
            self.give_up(ProtocolError("a stream that resumes does not begin with a Resume"))
        else:
            self.log.on_received(len(frame), is_chunk=bool(frame) and frame[0] == CHUNK_FRAME_TAG)
            self.receiver.on_frame(frame, lane)
            if self.session.peer_is_draining:  # It waits for this before it stops.
                self.log.owes_confirmation = not self.session.closed
            if self.log.owes_confirmation and self.is_resumable:
                self._confirm()

    def _on_unnumbered(self, frame: pb.Frame) -> None:
        was_waiting = self.log.is_full or self._window.is_full
        self.log.on_confirmed(frame.received)
        self._window.on_confirmed(frame.received)
        if self._confirmed is not None and not self.log:
            resolve(self._confirmed)
        for envelope in frame.envelopes:
            if envelope.HasField("resume"):
                self.on_resume(envelope.resume, frame.received)
            elif envelope.tcp_socket.moved:
                if self.tcp is None:
                    raise ProtocolError("the other side has moved to a TCP socket that is not there")
                self.tcp.on_moved()
        if was_waiting:
            self.on_writable()

    def begin_chunk(self, start: bytes, frame_size: int) -> Chunk | None:
        return self.receiver.begin_chunk(start, frame_size)

    def on_chunk(self, chunk: Chunk, lane: str) -> None:
        self.silent_ticks = 0
        self.log.on_received(chunk.size, is_chunk=True)
        self._confirm()
        self.receiver.on_chunk(chunk, lane)

    def on_end(self, error: BaseException | None) -> None:
        self.read_the_rest()
        if self.is_resumable and not self.session.closed and isinstance(error, Disconnected | None):
            self.cut()
        else:
            self.give_up(error)

    def read_the_rest(self) -> None:
        for each in self._sockets:
            each.read_the_rest()
