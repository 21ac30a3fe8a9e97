"""The state machine that picks the transport for a session's frames, and resumes the session after a cut.

Theory of operation
-------------------

The session above sees one ordered pipe, in which a cut is only a delay. Below, frames travel on a gRPC
stream, a TCP socket or a Unix socket. `exchange.proto` has the rules on the wire, under `Resumable`. Nothing
here does I/O or reads a clock. Events are the methods named `on_...`. Actions are calls to a transport, to
the receiver or to the `Driver`.

PLAIN     The other side cannot resume. Frames pass through, and the end of the stream ends the session.
OPEN      Both sides count frames. A sender keeps each one until the receiver confirms a count that covers
          it, and takes no new ones while its log is full. Confirmations are not counted or sent again.
CUT       The stream or the TCP socket has ended, and both have been closed. The client dials.
RESUMING  There is a new stream. The worker tells its count in a `Resume`, and the client answers likewise.

    from              event                           to         and
    PLAIN             the hellos allow resuming       OPEN       start to tick
    OPEN, RESUMING    the stream or TCP socket ends   CUT        close both, dial
    all but PLAIN     a new stream                    RESUMING   close the old stream and TCP socket
    RESUMING          the other side's `Resume`       OPEN       send again what its count does not cover
    CUT               a `peer_timeout` of silence                end the session

Every frame arrives once and in order, because a side closes its old transports before it tells its count.

A *move* takes the frames to a socket that a handshake has connected. The worker says `moved` on the stream
and writes to the socket from then on; the client does the same when it hears that. Neither reads the socket
before it has heard `moved`, so no frame overtakes another. A TCP socket takes the stream's place until the
next cut. A Unix socket cannot be cut while both sides live, so it outlasts streams, its frames bypass this
machine, and its end is the session's. Its `moved` has to survive a cut, and so is counted.

Time is a count of ticks, which also pace the heartbeats. Seconds would mislead: this process may have been
too busy to read in them.
"""

from __future__ import annotations

import enum
import math

from google.protobuf.message import DecodeError

from aiorpc.codec.structure import varint
from aiorpc.errors import Disconnected, ProtocolError
from aiorpc.protocol.frame_log import FrameLog
from aiorpc.protocol.frames import (
    CHUNK_TAG,
    NO_TRANSPORT,
    UNNUMBERED_TAG,
    Chunk,
    FrameReceiver,
    FrameTransport,
)
from aiorpc.protocol.outbox import Envelope
from aiorpc.protocol.session import Session
from aiorpc.v1 import exchange_pb2 as pb

TICKS = 8  # In a `peer_timeout`.
CONFIRM_FRAMES, CONFIRM_BYTES = 64, 1 << 20

State = enum.Enum("State", "PLAIN OPEN CUT RESUMING")
PLAIN, OPEN, CUT, RESUMING = State


class Driver:
    """The actions that need a clock or the network. A session that never resumes has this base class."""

    def set_timer(self, seconds: float) -> None:
        """Calls `on_tick` after that time, in place of any earlier timer."""

    def drop_tcp_handshake(self) -> None: ...

    def room_for_chunk(self) -> float:
        """How large the next chunk on the stream may be. At 0, chunks wait for a confirmation."""
        return math.inf

    def note_chunk_sent(self, number: int, size: int) -> None: ...

    def note_confirmed(self, count: int) -> None: ...

    # For a client.

    def dial(self) -> None:
        """Finds a new stream for `on_stream`, unless it is looking for one already."""

    def connect_tcp(self, offer: pb.TcpSocket.Offer) -> None:
        """May connect a socket for `on_socket`."""

    def probe(self) -> None:
        """Asks whether the worker's process runs, and then calls `on_probed`."""


class Switchboard:
    """Receives from the stream and the TCP socket. New frames go to `output`, if that `is_writable`."""

    def __init__(self, session: Session, receiver: FrameReceiver) -> None:
        self.state = PLAIN
        self.driver = Driver()
        self.log = FrameLog()
        self.output: Switchboard | FrameTransport = self  # Or the Unix socket.
        self.stream = self.transport = NO_TRANSPORT  # `transport` is the stream or the TCP socket.
        self.lane = self.transport.lane
        self.silent_ticks = 0
        self.may_have_proxy = self.has_used_tcp = False
        self._session, self._receiver = session, receiver
        self._sockets: dict[str, FrameTransport] = {}  # By lane.
        self._unread: set[FrameTransport] = set()  # The sockets to which the other side has yet to move.
        self._received = self._unconfirmed_frames = self._unconfirmed_bytes = 0
        self._owes_confirmation = self._is_probing = False
        self._tick_seconds = 0.0

    @property
    def is_cut(self) -> bool:
        return self.state in (CUT, RESUMING)

    def allow_resuming(self, their_timeout: float = math.inf) -> None:
        """Enters OPEN. The shorter of the two timeouts counts, since one side cannot resume alone."""
        self.state = OPEN
        self._tick_seconds = min(self._session.limits.peer_timeout, max(their_timeout, 0.1), 86_400) / TICKS
        self.driver.set_timer(self._tick_seconds)

    def forbid_resuming(self) -> None:
        self.state, self.log = PLAIN, FrameLog()
        self.driver.drop_tcp_handshake()

    @property
    def timeout(self) -> float:
        return self._tick_seconds * TICKS

    def close(self) -> None:
        self._drop_stream()
        self._sockets.pop("unix", NO_TRANSPORT).close()
        self.output, self.log = NO_TRANSPORT, FrameLog()

    # Sending.

    @property
    def is_writable(self) -> bool:
        return (
            self.transport.is_writable
            and self.state is not RESUMING
            and (not self.log.is_full or self._session.closed)
        )

    @property
    def chunk_bytes(self) -> int:
        """The most that a chunk may have. It is 0, until `on_writable`, while chunks have to wait."""
        if self.transport is self.stream and self.state is OPEN and not self._session.closed:
            return int(min(self.stream.chunk_bytes, self.driver.room_for_chunk()))
        return self.transport.chunk_bytes

    def send(self, frame: bytes) -> None:
        if self.state is not PLAIN:
            self.log.keep(len(frame), frame)
        self.transport.send(frame)

    def send_chunk(self, head: bytes, data: memoryview, owner: object) -> None:
        if self.state is not PLAIN:
            self.log.keep(len(data), head, data, owner)
        self._write_chunk(self.log.sent, head, data, owner)

    def _write_chunk(self, number: int, head: bytes, data: memoryview, owner: object) -> None:
        if self.transport is self.stream and self.state is not PLAIN:
            self.driver.note_chunk_sent(number, len(data))
        self.transport.send_chunk(head, data, owner)

    def _send_unnumbered(self, *envelopes: Envelope) -> None:
        """Confirms all that has come. The envelopes concern only the present stream."""
        self._owes_confirmation, self._unconfirmed_frames, self._unconfirmed_bytes = False, 0, 0
        rest = pb.Frame(envelopes=envelopes).SerializeToString() if envelopes else b""
        self.transport.send(bytes([UNNUMBERED_TAG]) + varint(self._received) + rest)

    def _confirm(self) -> None:
        self._owes_confirmation = True
        if self.state is OPEN and self.transport.is_writable:
            self._send_unnumbered()

    def on_writable(self) -> None:
        if self._owes_confirmation:
            self._confirm()
        self._receiver.on_writable()

    # Receiving.

    def on_frame(self, frame: bytes, lane: str) -> None:
        self.silent_ticks, tag = 0, frame[0] if frame else None
        if tag == UNNUMBERED_TAG and self.state is not PLAIN:
            try:
                self._on_unnumbered(pb.Frame.FromString(frame))
            except (DecodeError, ProtocolError) as error:
                self._receiver.on_end(error)
        elif self.state is RESUMING:
            self._receiver.on_end(ProtocolError("a stream that resumes does not begin with a Resume"))
        else:
            self._received += 1
            self._unconfirmed_frames += 1
            self._unconfirmed_bytes += len(frame)
            self._receiver.on_frame(frame, lane)
            if self._session.peer_is_draining:  # It waits for confirmations before it stops.
                if not self._session.closed:
                    self._confirm()
            elif (
                tag == CHUNK_TAG
                or self._unconfirmed_frames >= CONFIRM_FRAMES
                or self._unconfirmed_bytes >= CONFIRM_BYTES
            ):
                self._confirm()

    def begin_chunk(self, start: bytes, frame_size: int) -> Chunk | None:
        return self._receiver.begin_chunk(start, frame_size)

    def on_chunk(self, chunk: Chunk, lane: str) -> None:
        self.silent_ticks = 0
        self._received += 1
        self._confirm()
        self._receiver.on_chunk(chunk, lane)

    def _on_unnumbered(self, frame: pb.Frame) -> None:
        was_waiting = self.log.is_full or not self.chunk_bytes
        self.log.confirm(frame.received)
        self.driver.note_confirmed(frame.received)
        for envelope in frame.envelopes:
            if envelope.HasField("resume"):
                self._on_resume(envelope.resume, frame.received)
            elif envelope.tcp_socket.moved:
                self.on_moved("tcp")
        if was_waiting:
            self.on_writable()

    def read_the_rest(self) -> None:
        for socket in list(self._sockets.values()):
            socket.read_the_rest()

    # Moving to a socket.

    def receiver_for(self, lane: str) -> FrameReceiver:
        return self._receiver if lane == "unix" else self

    def on_socket(self, socket: FrameTransport) -> None:
        """A handshake has connected a socket, which delivers to `receiver_for` its lane."""
        self._sockets[socket.lane] = socket
        self._unread.add(socket)
        if not self._session.is_client:
            self._move_to(socket)

    def on_moved(self, lane: str) -> None:
        """The other side's next frames are on the socket of that lane."""
        if (socket := self._sockets.get(lane)) not in self._unread:
            raise ProtocolError(f"the other side has moved to a {lane} socket that is not there")
        self._unread.remove(socket)
        if self._session.is_client:
            self._move_to(socket)
        socket.start_reading()

    def _move_to(self, socket: FrameTransport) -> None:
        notice = {f"{socket.lane}_socket": {"moved": True}}
        if socket.lane == "unix":
            self.send(pb.Frame(envelopes=[notice]).SerializeToString())
            self.output = socket
        else:
            self._send_unnumbered(notice)
            self.transport, self.lane, self.has_used_tcp = socket, socket.lane, True
        self.on_writable()

    # Cuts and new streams.

    def on_end(self, error: BaseException | None) -> None:
        """The stream or the TCP socket has ended."""
        self._sockets.get("tcp", NO_TRANSPORT).read_the_rest()  # It may hold a goodbye.
        if self.state is PLAIN or self._session.closed or not isinstance(error, Disconnected | None):
            self._receiver.on_end(error)
            return
        if self.state is OPEN and self.silent_ticks <= 1:  # No heartbeat is missing, so the wait starts now.
            self.silent_ticks = 0
            self.driver.set_timer(self._tick_seconds)
        elif self.state is OPEN and self.silent_ticks > TICKS + 1:  # It answered pings, so it is only busy.
            self.silent_ticks = TICKS // 2
        self._drop_stream()
        self.state = CUT
        self.driver.dial()

    def on_stream(self, stream: FrameTransport, *, resumes: bool = False) -> None:
        """A stream takes the place of any other. If it resumes, a worker goes on with `send_resume`."""
        self._drop_stream()
        self.stream = self.transport = stream
        if resumes:
            self.state, self.silent_ticks = RESUMING, 0
        stream.start_reading()

    def send_resume(self, **fields: object) -> None:
        self._send_unnumbered({"resume": fields})

    def on_stream_too_old(self) -> None:
        """A worker asks its client for a new stream, and uses the old one until that comes."""
        if self.state is OPEN:
            self.send_resume(requested=True)

    def _on_resume(self, resume: pb.Resume, received: int) -> None:
        is_client = self._session.is_client
        if is_client and resume.requested:
            self.driver.dial()
        elif self.state is RESUMING:
            if is_client:
                self.send_resume()
            for number, (_, head, data, owner) in self.log.after(received):
                if data is None:
                    self.transport.send(head)
                else:
                    self._write_chunk(number, head, data, owner)
            self.state = OPEN  # Only now, so that no frame from a finalizer overtakes those.
            self.on_writable()
            self.driver.connect_tcp(resume.tcp_offer)

    def _drop_stream(self) -> None:
        self.driver.drop_tcp_handshake()
        for transport in self.stream, self._sockets.pop("tcp", NO_TRANSPORT):
            self._unread.discard(transport)
            transport.close()
        self.stream = self.transport = NO_TRANSPORT
        self.lane = NO_TRANSPORT.lane

    # Time.

    def on_tick(self) -> None:
        if self.state is PLAIN or self._session.closed:
            return
        self.driver.set_timer(self._tick_seconds)
        self.silent_ticks += 1
        if (socket := self._sockets.get("tcp", NO_TRANSPORT)).has_progressed:
            socket.has_progressed, self.silent_ticks = False, 0
        if self.state is CUT and self.silent_ticks >= TICKS:
            self.give_up(f"the connection to {self._session.label} was lost, and did not come back")
        elif self._session.peer is not None:
            self._confirm()  # The heartbeat.
        # A proxy answers gRPC's pings for a frozen worker, and a busy worker misses its heartbeats too.
        if self.may_have_proxy and self.state is OPEN and self.silent_ticks >= TICKS // 2:
            if not self._is_probing:
                self._is_probing = True
                self.driver.probe()
            elif self.silent_ticks > TICKS:
                self.give_up(f"{self._session.label} has stopped answering (peer_timeout)")

    def on_probed(self, has_answered: bool) -> None:
        self._is_probing = False
        if has_answered and self.state is OPEN:
            self.silent_ticks = 0

    def give_up(self, reason: str) -> None:
        self._receiver.on_end(Disconnected(reason))
