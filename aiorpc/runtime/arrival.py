"""What a request, a reply or an item carries, on its way in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiorpc import refs
from aiorpc.codec import Buffer, Decoder, Options, is_slow_to_read, lone
from aiorpc.errors import LimitExceeded, ProtocolError, RefLost, RpcError
from aiorpc.future import Future
from aiorpc.refs import Hold, Passed
from aiorpc.runtime.message import Message, owned
from aiorpc.transport.inbox import Delivery
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection


class Arrival:
    """Making one takes up the envelope's holds and blocks, so dropping it unread gives them all back."""

    __slots__ = (
        "_connection",
        "_delivery",
        "_in_buffer",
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
        self._then: Callable[[BaseException | None], None] | None = None
        self.size = len(payload)
        self.defect: RpcError | None = None
        self.refs: Sequence[Any] = ()  # A `Passed` for each row; with a `defect`, some may be None.
        self.waits: list[Future[Any]] = []
        if envelope.refs:
            self.refs = [self._take(ref) for ref in envelope.refs]
        if envelope.buffers:
            self._delivery = connection.inbox.expect(envelope.buffers)
            self._in_buffer = envelope.payload_in_buffer
            self.size += sum(buffer.size for buffer in envelope.buffers)
            if self._delivery.complete is not None:
                self.waits.append(self._delivery.complete)
        limit = connection.endpoint.limits.max_message_bytes
        if self.size > limit:
            self.defect = LimitExceeded(f"the message has {self.size} bytes (max_message_bytes={limit})")

    def _take(self, ref: pb.Ref) -> Passed | None:
        connection = self._connection
        passed = refs.take(ref, connection.route, owned)
        if passed is None:
            self.defect = RefLost("a ref in the message was released, or was never made")
        elif connection.twin is not None and isinstance(passed.place, Hold) and not ref.returning:
            return passed._replace(place=connection.twin.route.refs.get(ref.hold, passed.place))
        return passed

    def when_ready(self, then: Callable[[BaseException | None], None]) -> None:
        """Calls `then`, on the loop: with None once all `waits` have succeeded, or with the first error."""
        if self.defect is not None or not self.waits:
            then(self.defect)
            return
        self._then = then
        home = self._connection.home
        for future in list(self.waits):
            future._listen(lambda done: home.post(self._on_done, done))

    def _on_done(self, future: Future[Any]) -> None:
        then = self._then
        if then is None:
            return
        error = (
            ProtocolError("a part of the message was cancelled") if future.cancelled() else future.exception()
        )
        while self.waits and self.waits[-1].done() and not self.waits[-1]._has_failed():
            self.waits.pop()
        if error is not None or not self.waits:
            self._then = None
            then(error)

    def abandon(self) -> None:
        self._then = None
        if self._delivery is not None:
            self._connection.inbox.abandon(self._delivery)
        for future in self.waits:
            future._ignore_failure()
            future.cancel()
        self._delivery, self._payload, self.refs, self.waits = None, b"", (), []

    def _parts(self) -> tuple[bytes, list[Buffer]]:
        buffers = self._delivery.buffers if self._delivery is not None else []
        if self._in_buffer:
            return bytes(buffers[-1].view()), buffers[:-1]
        return self._payload, buffers

    def lone_tensor(self) -> Any:
        """The value, if it is one small tensor of a shape that has come before; otherwise None."""
        return lone.decode(self._payload) if self._delivery is None and not self.refs else None

    def is_slow_to_read(self, options: Options) -> bool:
        return self._in_buffer or is_slow_to_read(self._payload, self.size, options)

    def decoder(self, options: Options) -> Decoder:
        if self._delivery is None:
            return Decoder(self._payload, (), options)
        return Decoder(*self._parts(), options)

    def to_forward(self) -> Message:
        """The same message, unread, for a relay to send on."""
        payload, buffers = self._parts()
        for buffer in buffers:
            buffer.borrowed = True
        passed = [
            each._replace(place=each.place.value()) if isinstance(each.place, Future) else each
            for each in self.refs
        ]
        return Message(payload, buffers, passed, self.size)

    def wait_for(self, shared: Future[Any]) -> None:
        """Waits for a future that is not this message's to cancel."""
        own: Future[Any] = Future()
        own._ignore_failure()
        shared._listen(lambda done: done._copy_to(own))
        self.waits.append(own)
