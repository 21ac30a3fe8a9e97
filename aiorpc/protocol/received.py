"""The other side's unanswered requests, and the limits on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from aiorpc.errors import Overloaded, ProtocolError, RpcError
from aiorpc.limits import Limits
from aiorpc.protocol.message import NOTHING, Message
from aiorpc.protocol.outbox import LAZILY, NOW, SOON, Outbox
from aiorpc.v1 import exchange_pb2 as pb

_MAX_RESERVE = 256


class Served(Protocol):
    """What a session needs of a request that it has received."""

    number: int
    size: int
    depth: int

    @property
    def is_stream(self) -> bool: ...

    def start(self, refusal: RpcError | None) -> None: ...

    def abort(self, error: BaseException) -> None: ...

    def on_credit(self, items: int) -> None: ...

    def on_session_end(self, reason: str) -> None:
        """It has to reply at once."""


Accept = Callable[[pb.Envelope, pb.Request], Served]


class ReceivedRequests:
    def __init__(self, outbox: Outbox, limits: Limits, accept: Accept) -> None:
        self.unanswered: dict[int, Served] = {}
        self._outbox = outbox
        self._limits = limits
        self._accept = accept
        self._bytes = self._streams = 0

    def on_request(self, envelope: pb.Envelope) -> None:
        number, fields, outbox, limits = envelope.id, envelope.request, self._outbox, self._limits
        outbox.refs.check_peer_number(number)
        if fields.hold:
            outbox.refs.check_peer_number(fields.hold)
        if number in self.unanswered:
            raise ProtocolError(f"request {number} is already in flight")
        if outbox.unread_answers > 2 * limits.max_calls_in_flight + 1024:
            raise Overloaded("the other side sends requests but reads no replies (max_calls_in_flight)")
        request = self.unanswered[number] = self._accept(envelope, fields)
        self._bytes += request.size
        self._streams += request.is_stream
        is_within_limits = (
            len(self.unanswered) <= limits.max_calls_in_flight
            and self._bytes <= limits.max_buffered_bytes
            and not outbox.unread_answers
        )
        request.start(None if is_within_limits else self._refusal(request))

    def _refusal(self, request: Served) -> Overloaded | None:
        limits = self._limits
        # How many requests may have come without credit, this one included; see `Scope.depth`.
        reserve = min(2 * request.depth + bool(self._streams and not request.is_stream), _MAX_RESERVE)
        if len(self.unanswered) > limits.max_calls_in_flight + reserve:
            return Overloaded(f"too many calls in flight (max_calls_in_flight={limits.max_calls_in_flight})")
        others = self._bytes - request.size
        is_over = self._bytes > limits.max_buffered_bytes and request.size and others
        if is_over and not (reserve and others <= 2 * limits.max_buffered_bytes):
            return Overloaded(f"too many bytes in flight (max_buffered_bytes={limits.max_buffered_bytes})")
        return self.slow_reader() if self._outbox.unread_answers else None

    def slow_reader(self) -> Overloaded | None:
        """The error for a side that has left too much unread."""
        limits, outbox = self._limits, self._outbox
        # The slack is for stream items, which have credits of their own.
        if outbox.unread_answers > limits.max_calls_in_flight + 512:
            return Overloaded(f"too many unread replies (max_calls_in_flight={limits.max_calls_in_flight})")
        if outbox.unread_bytes > limits.max_buffered_bytes:
            return Overloaded(f"too many unread bytes (max_buffered_bytes={limits.max_buffered_bytes})")
        return None

    def reply(
        self, request: Served, reply: dict[str, Any], message: Message = NOTHING, lazily: bool = False
    ) -> None:
        """Only a request's first reply is sent. If the message cannot be, this raises and changes nothing."""
        if request.number in self.unanswered:
            when = LAZILY if lazily else NOW if len(self.unanswered) == 1 else SOON
            self._outbox.put({"id": request.number, "reply": reply}, message, when)
            del self.unanswered[request.number]
            self._bytes -= request.size
            self._streams -= request.is_stream

    def send_item(self, request: Served, message: Message) -> None:
        if request.number in self.unanswered:
            self._outbox.put(
                {"id": request.number, "item": {}}, message, NOW if len(self.unanswered) == 1 else SOON
            )

    def close(self, reason: str) -> None:
        # Newest first, so that no request starts because the one that it waited behind has gone.
        for request in reversed(list(self.unanswered.values())):
            request.on_session_end(reason)
