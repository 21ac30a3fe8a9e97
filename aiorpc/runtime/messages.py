"""Between the codec and the session: a value's message on its way out, and one on its way in."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from aiorpc.codec import Buffer, Decoder, Encoded, Options
from aiorpc.codec.devices import Download
from aiorpc.codec.structure import Parsed, parse_if_quick
from aiorpc.concurrency.future import Future, add_listener, copy_outcome, has_failed, ignore_failure
from aiorpc.concurrency.jobs import off_the_loop
from aiorpc.errors import LimitExceeded, ProtocolError, RefLost, RpcError, SerializationError
from aiorpc.protocol.handoff import RefRow, take
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.connection import Connection
from aiorpc.transport.deliveries import Delivery
from aiorpc.v1 import exchange_pb2 as pb


def has_history(rows: Sequence[RefRow | None]) -> bool:
    """Whether the last of an item's refs leads to the history of its tensors."""
    return bool(rows) and (last := rows[-1]) is not None and last.by_value and last.token


def to_message(encoded: Encoded) -> Message:
    message = Message(encoded.payload, encoded.buffers, (), encoded.size)
    if encoded.refs:
        message.refs = [ref.__handle__.row() for ref in encoded.refs]
    if encoded.downloads:
        message.filled = off_the_loop(functools.partial(_run_all, deque(encoded.downloads)))
        ignore_failure(message.filled)
    return message


def _run_all(downloads: deque[Download]) -> None:
    try:
        while downloads:
            downloads.popleft().run()  # Each frees its snapshot on the device.
    except Exception as error:
        raise SerializationError(f"cannot copy a tensor from its device: {error}") from None


class IncomingMessage:
    """Making one takes up the envelope's refs and blocks, so dropping it unread gives them all back."""

    __slots__ = (
        "_connection",
        "_delivery",
        "_in_buffer",
        "_parsed",
        "_payload",
        "_then",
        "defect",
        "refs",
        "size",
        "waits",
    )

    def __init__(self, connection: Connection, envelope: pb.Envelope) -> None:
        self._connection = connection
        self._payload = payload = envelope.payload
        self._delivery: Delivery | None = None
        self._in_buffer = False
        self._parsed: Parsed | None = None
        self._then: Callable[[BaseException | None], None] | None = None
        self.size = len(payload)
        self.defect: RpcError | None = None
        self.refs: list[Any] = []  # A `RefRow` for each; with a `defect`, some may be None.
        self.waits: list[Future[Any]] = []  # What has to finish before it can be read.
        if envelope.refs:
            for ref in envelope.refs:
                row = take(ref, connection.refs, owned)
                if row is None:
                    self.defect = RefLost("a ref in the message was released, or was never made")
                elif connection.twin is not None and isinstance(row.place, RemoteRef) and not ref.returning:
                    row = row._replace(place=connection.twin.refs.values.get(ref.hold, row.place))
                self.refs.append(row)
        if envelope.buffers:
            self._delivery = connection.link.deliveries.expect(envelope.buffers, connection.link.channels)
            self._in_buffer = envelope.payload_in_buffer
            self.size += sum(buffer.size for buffer in envelope.buffers)
            if self._delivery.complete is not None:
                self.waits.append(self._delivery.complete)
        if self.size > (limit := connection.limits.max_message_bytes):
            self.defect = LimitExceeded(f"the message has {self.size} bytes (max_message_bytes={limit})")

    def when_ready(self, then: Callable[[BaseException | None], None]) -> None:
        """Calls `then`, on the loop: with None once all `waits` have succeeded, or with the first error."""
        if self.defect is not None or not self.waits:
            then(self.defect)
            return
        self._then = then
        loop = self._connection.loop
        for future in list(self.waits):
            add_listener(future, lambda done: loop.post(self._on_done, done))

    def _on_done(self, future: Future[Any]) -> None:
        then = self._then
        if then is None:
            return
        error = (
            ProtocolError("a part of the message was cancelled") if future.cancelled() else future.exception()
        )
        while self.waits and self.waits[-1].done() and not has_failed(self.waits[-1]):
            self.waits.pop()
        if error is not None or not self.waits:
            self._then = None
            then(error)

    def abandon(self) -> None:
        self._then = None
        if self._delivery is not None:
            self._connection.link.deliveries.abandon(self._delivery)
        for future in self.waits:
            ignore_failure(future)
            future.cancel()
        self._parsed = None
        self._delivery, self._payload, self.refs, self.waits = None, b"", [], []

    def _parts(self) -> tuple[bytes, list[Buffer]]:
        buffers = self._delivery.buffers if self._delivery is not None else []
        if self._in_buffer:
            return bytes(buffers[-1].view()), buffers[:-1]
        return self._payload, buffers

    def is_slow_to_read(self, options: Options) -> bool:
        self._parsed = None if self._in_buffer else parse_if_quick(self._payload, self.size, options)
        return self._parsed is None

    def decoder(self, options: Options) -> Decoder:
        if self._delivery is None:
            return Decoder(self._payload, (), options, self._parsed)
        return Decoder(*self._parts(), options, self._parsed)

    def to_forward(self) -> Message:
        """The same message, unread, for a relay to send on."""
        payload, buffers = self._parts()
        for buffer in buffers:
            buffer.borrowed = True
        rows = [
            each._replace(place=each.place.value()) if isinstance(each.place, Future) else each
            for each in self.refs
        ]
        return Message(payload, buffers, rows, self.size)

    def wait_for(self, shared: Future[Any]) -> None:
        """Waits for a future that is not this message's to cancel."""
        own: Future[Any] = Future()
        ignore_failure(own)
        add_listener(shared, lambda done: copy_outcome(done, own))
        self.waits.append(own)
