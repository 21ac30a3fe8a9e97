"""The other side's unanswered requests on one connection, and the limits on them."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from aiorpc.errors import Disconnected, Overloaded, ProtocolError
from aiorpc.runtime import operations
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.execution import Execution
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.message import NOTHING
from aiorpc.runtime.relay import Relaying, is_relayed
from aiorpc.runtime.streaming import Streaming
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

_WITH_HOLD: dict[int, type[Invocation]] = {
    pb.OPERATION_UNSPECIFIED: Execution,
    pb.OPERATION_LOOKUP: operations.Lookup,
    pb.OPERATION_ACQUIRE: operations.Acquisition,
}
_KINDS: dict[int, type[Invocation]] = {
    **_WITH_HOLD,
    pb.OPERATION_STREAM: Streaming,
    pb.OPERATION_FETCH: operations.Fetching,
    pb.OPERATION_CONFIRM: operations.Confirmation,
    pb.OPERATION_AWAIT: operations.Awaiting,
    pb.OPERATION_BACKWARD: operations.Backpropagation,
    pb.OPERATION_STATS: operations.Report,
    pb.OPERATION_DESCRIBE: operations.Report,
}
_NEVER_RELAYED = (pb.OPERATION_LOOKUP, pb.OPERATION_ACQUIRE, pb.OPERATION_STATS, pb.OPERATION_DESCRIBE)
_MAX_RESERVE = 256


class Invocations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._limits = connection.endpoint.limits
        self._unanswered: dict[int, Invocation] = {}
        self._bytes = 0
        self._streams = 0

    def __len__(self) -> int:
        return len(self._unanswered)

    def on_request(self, envelope: pb.Envelope) -> None:
        connection, number, request = self._connection, envelope.id, envelope.request
        hold = request.hold
        connection.route.check_peer_number(number)
        if hold:
            connection.route.check_peer_number(hold)
        if number in self._unanswered:
            raise ProtocolError(f"request {number} is already in flight")
        if connection.outbox.unread_answers > 2 * self._limits.max_calls_in_flight + 1024:
            raise Overloaded("the other side sends requests but reads no replies (max_calls_in_flight)")
        kind = (_WITH_HOLD if hold else _KINDS).get(request.operation, operations.Unknown)
        if request.target and request.operation not in _NEVER_RELAYED and is_relayed(connection, request):
            kind = Relaying
        invocation = kind(connection, number, request, Arrival(connection, envelope))
        self._unanswered[number] = invocation
        self._bytes += invocation.size
        self._streams += request.operation == pb.OPERATION_STREAM
        connection.endpoint.active.add(invocation)
        try:
            if hold:
                invocation.reserve_hold()
            self._check_credit(invocation)
            invocation.start()
        except Exception as error:
            invocation.fail(error)

    def _check_credit(self, invocation: Invocation) -> None:
        limits = self._limits
        excess, others = len(self._unanswered) - limits.max_calls_in_flight, self._bytes - invocation.size
        if excess > 0 and excess > self._reserve_for(invocation):
            raise Overloaded(f"too many calls in flight (max_calls_in_flight={limits.max_calls_in_flight})")
        is_over = self._bytes > limits.max_buffered_bytes and invocation.size and others
        if is_over and not (self._reserve_for(invocation) and others <= 2 * limits.max_buffered_bytes):
            raise Overloaded(f"too many bytes in flight (max_buffered_bytes={limits.max_buffered_bytes})")
        if self._connection.outbox.unread_answers:
            self.check_reader()

    def _reserve_for(self, invocation: Invocation) -> int:
        """How many requests may have come without credit, this one included; see `Scope.depth`."""
        outranks_streams = self._streams and invocation.request.operation != pb.OPERATION_STREAM
        return min(2 * invocation.depth + bool(outranks_streams), _MAX_RESERVE)

    def check_reader(self) -> None:
        limits, outbox = self._limits, self._connection.outbox
        # The slack is for stream items, which have credits of their own.
        if outbox.unread_answers > limits.max_calls_in_flight + 512:
            raise Overloaded(f"too many unread replies (max_calls_in_flight={limits.max_calls_in_flight})")
        if outbox.unread_bytes > limits.max_buffered_bytes:
            raise Overloaded(f"too many unread bytes (max_buffered_bytes={limits.max_buffered_bytes})")

    def on_replied(self, invocation: Invocation) -> None:
        if self._unanswered.pop(invocation.number, None) is not None:
            self._bytes -= invocation.size
            self._streams -= invocation.request.operation == pb.OPERATION_STREAM

    def on_cancel(self, number: int) -> None:
        invocation = self._unanswered.get(number)
        if invocation is not None:
            invocation.abort(asyncio.CancelledError("the caller cancelled the call"))

    def on_credit(self, number: int, items: int) -> None:
        invocation = self._unanswered.get(number)
        if isinstance(invocation, Streaming | Relaying):
            invocation.on_credit(items)

    def abort_all(self, reason: str) -> None:
        # Newest first, so that no request takes off because the one before it in its line has gone.
        for invocation in reversed(list(self._unanswered.values())):
            if invocation.entry is not None and invocation.ready and invocation.entry.is_shared:
                # Another holder may still want the value.
                failure = {"kind": pb.FAILURE_KIND_DISCONNECTED, "message": reason, "maybe_ran": True}
                self._connection.answer(
                    {"id": invocation.number, "reply": {"failure": failure}}, NOTHING, False
                )
            else:
                invocation.abort(Disconnected(reason))
        self._unanswered.clear()
