"""The envelopes that wait to be sent, and the frames that they become."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from aiorpc.codec import Buffer
from aiorpc.concurrency.future import Future, resolve
from aiorpc.errors import LimitExceeded
from aiorpc.protocol.handoff import RefRow, give
from aiorpc.protocol.message import NOTHING, Message
from aiorpc.protocol.refs import RefTable, RemoteRef
from aiorpc.v1 import exchange_pb2 as pb

MAX_INLINE_PAYLOAD = 256 << 10

# How soon an envelope should leave. A lazy one keeps its place in the order, but waits a moment for another
# to share a frame. NOW is for one that no other is likely to follow: it does not wait for the loop.
LAZILY, SOON, NOW = range(3)

_LAZY_SECONDS = 0.002
_HOLD_SECONDS = 0.02  # Any frame takes released holds along, so a busy connection need not wake up for them.
_FRAME_BYTES = 256 << 10
_FRAME_ENVELOPES = 256
_EARLY_ENVELOPES = 48  # The other side starts on a long burst while this one is still making it.
_RELEASES_IN_A_FRAME = 16_384

# The ref and buffer tables ride in the envelope, which has to fit in a frame.
_MAX_TABLE_BYTES = 3 << 20
_BUFFER_ROW_BYTES = 24
_REF_ROW_BYTES = 40
_MAX_KEPT = 400_000

Envelope = dict[str, Any]  # The fields of a `pb.Envelope`.


class Writer(Protocol):
    """What takes an outbox's frames away."""

    def flush(self) -> None: ...

    def flush_soon(self) -> None: ...

    def flush_lazily(self, seconds: float) -> None:
        """Flushes within that time. From any thread, and in a finalizer."""

    def announce(self, buffer: Buffer, number: int, is_answer: bool) -> dict[str, int]:
        """Takes over a buffer of the envelope `number`, and returns the row that says where it will be."""

    def drop_borrowed(self, number: int) -> None:
        """Reads no more of what a request has borrowed: the call has ended, so its caller may change it."""


class Outbox:
    """A frame takes whatever has queued up since the last, so batching adds no delay."""

    writer: Writer
    refs: RefTable

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        # Each envelope, its buffers, its weight in a frame, its message, and its request if it starts one.
        self.queue: deque[tuple[Envelope, Sequence[Buffer], int, Message, Any]] = deque()
        self.last: Envelope | None = None
        # Replies and items, which the other side has caused and which count against its limits.
        self.unread_answers = self.unread_bytes = 0
        self._released_holds: deque[int] = deque()
        self._released_blocks: deque[int] = deque()
        self._released_kept: deque[int] = deque()
        self._watchers: list[Future[None]] = []
        self._has_greeted = self._closed = False

    def put(
        self, envelope: Envelope, message: Message = NOTHING, when: int = SOON, request: Any = None
    ) -> None:
        """From here on, the other side holds the message's refs. `request.is_sent` is set when it leaves."""
        if self._closed:
            return
        if message.filled is not None:
            message.filled.value()
        if message.size > self.max_message_bytes:
            raise LimitExceeded(
                f"the message has {message.size} bytes (max_message_bytes={self.max_message_bytes})"
            )
        buffers, weight = message.buffers, len(message.payload)
        if weight > MAX_INLINE_PAYLOAD:
            buffers, weight = [*buffers, Buffer.of_bytes(message.payload)], 0
            envelope["payload_in_buffer"] = True
        elif weight:
            envelope["payload"] = message.payload
        if buffers or message.refs:
            weight += self._add_refs(envelope, message.refs, len(buffers))
        self.queue.append((envelope, buffers, weight, message, request))
        if "reply" in envelope or "item" in envelope:
            self.unread_answers += 1
            self.unread_bytes += message.size
        if when == LAZILY:
            self.writer.flush_lazily(_LAZY_SECONDS)
        elif when == NOW or len(self.queue) >= _EARLY_ENVELOPES:
            self.writer.flush()
        else:
            self.writer.flush_soon()

    def put_bundles(self, bundles: Sequence[Any]) -> None:
        """Those that have yet to leave, each after those that it builds on."""
        for bundle in bundles:
            if (message := bundle.message) is not None:
                self.put_bundles(bundle.after)
                defined = [weak() for weak in bundle.defines]
                message.kept = [*defined, *bundle.uses]
                fields = {
                    "sender": bundle.sender,
                    "numbers": [0 if version is None else version.number for version in defined],
                    "uses": [version.number for version in bundle.uses],
                }
                if len(message.kept) > _MAX_KEPT:
                    raise LimitExceeded(
                        f"the code reaches {len(message.kept)} objects; pass some as arguments"
                    )
                bundle.number = self.refs.next_number()
                self.put({"id": bundle.number, "lesson": fields}, message, LAZILY)
                bundle.leave()

    def _add_refs(self, envelope: Envelope, rows: Sequence[RefRow], buffers: int) -> int:
        """Returns about how many bytes the envelope's tables take."""
        table, size = self.refs, _BUFFER_ROW_BYTES * buffers + _REF_ROW_BYTES * len(rows)
        for place, *_ in rows:
            if isinstance(place, RemoteRef) and place.table is not table:
                size += (place.owner or place.table.peer).ByteSize()
        if size > _MAX_TABLE_BYTES:
            raise LimitExceeded(
                f"one message cannot list {len(rows)} refs and {buffers} large tensors; split it"
            )
        if rows:
            if len(table.values) + len(rows) > table.max_refs:
                raise table.too_many_refs()
            envelope["refs"] = described = []
            for row in rows:
                # Requests leave in order, but an answer does not wait for the requests that are held back.
                described.append(
                    give(row, table, overtaking="request" not in envelope and _is_unconfirmed(row))
                )
        return size

    def release_hold(self, number: int) -> None:
        """Safe from any thread and in a finalizer, as are `release_block` and `release_kept`."""
        if not self._closed:
            self._released_holds.append(number)
            self.writer.flush_lazily(_HOLD_SECONDS)

    def release_block(self, offset: int) -> None:
        if not self._closed:
            self._released_blocks.append(offset)
            self.writer.flush_lazily(_LAZY_SECONDS)

    def release_kept(self, number: int) -> None:
        if not self._closed:
            self._released_kept.append(number)
            self.writer.flush_lazily(_LAZY_SECONDS)

    @property
    def has_releases(self) -> bool:
        return self._has_greeted and bool(
            self._released_holds or self._released_blocks or self._released_kept
        )

    def next_frame(self) -> bytes:
        """Empty if there is nothing to send."""
        envelopes: list[Envelope] = []
        holds, blocks = self._released_holds, self._released_blocks
        # Releases lead their frame, but nothing may come before the hello. A queued message keeps its refs,
        # so none is released ahead of an envelope that names it.
        if (holds or blocks) and self._has_greeted:
            envelopes.append({"release": {"holds": _take(holds), "blocks": _take(blocks) if blocks else ()}})
        if self._released_kept and self._has_greeted:
            envelopes.append({"release": {"kept": _take(self._released_kept)}})
        queue, total = self.queue, 0
        while queue and total < _FRAME_BYTES and len(envelopes) < _FRAME_ENVELOPES:
            envelope, buffers, weight, message, request = queue.popleft()
            is_answer = "reply" in envelope or "item" in envelope
            if is_answer:
                self.unread_answers -= 1
                self.unread_bytes -= message.size
            elif request is not None:
                request.is_sent = True
            if buffers:
                envelope["buffers"] = [
                    self.writer.announce(each, envelope["id"], is_answer) for each in buffers
                ]
            envelopes.append(envelope)
            total += weight
            self._has_greeted = True
        if self._watchers:
            self.note_progress()
        return pb.Frame(envelopes=envelopes).SerializeToString()

    def progress(self) -> Future[None]:
        """Finishes the next time that something leaves."""
        self._watchers.append(watcher := Future[None]())
        return watcher

    def note_progress(self) -> None:
        watchers, self._watchers = self._watchers, []
        for watcher in watchers:
            resolve(watcher)

    def finish(self, last: Envelope) -> None:
        """Drops the requests that are queued. The writer sends the rest, and then `last`."""
        self.queue = deque(each for each in self.queue if not each[0].keys() & {"request", "lesson"})
        self.last = last
        self.writer.flush_soon()

    def close(self) -> None:
        self._closed, self.last = True, None
        self._released_holds.clear()
        self._released_blocks.clear()
        self._released_kept.clear()
        self.queue.clear()
        self.unread_answers = self.unread_bytes = 0
        self.note_progress()


def _take(released: deque[int]) -> list[int]:
    return list(map(deque.popleft, [released] * min(len(released), _RELEASES_IN_A_FRAME)))


def _is_unconfirmed(row: RefRow) -> bool:
    place = row.place
    return isinstance(place, RemoteRef) and place.created is not None and not place.created.done()
