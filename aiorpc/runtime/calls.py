"""The requests that this side has sent on one connection, or is holding back for lack of credit."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiorpc.errors import Disconnected, Overloaded, ProtocolError, RefLost, RpcError
from aiorpc.runtime.call import Call
from aiorpc.transport.outbox import Parcel
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

_BACKLOG_WINDOWS = 16


class Calls:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._in_flight: dict[int, Call] = {}
        self._backlog: OrderedDict[int, Call] = OrderedDict()
        self._bytes_in_flight = 0
        self._max_calls = 0  # Until the connection is open.
        self._max_bytes = 0

    def __len__(self) -> int:
        return len(self._in_flight) + len(self._backlog)

    def __iter__(self) -> Iterator[Call]:
        return itertools.chain(self._in_flight.values(), self._backlog.values())

    def open(self, peer: pb.Hello) -> None:
        own = self._connection.endpoint.limits
        self._max_calls = peer.max_calls_in_flight or own.max_calls_in_flight
        self._max_bytes = peer.max_buffered_bytes or own.max_buffered_bytes
        self._send_backlog()

    def admit(self, call: Call) -> None:
        connection = self._connection
        if connection.closed:
            self._fail(call, maybe_ran=False)
            return
        if call.future.done():
            return
        if call.deadline is not None:
            call.start_timer()
        if not self._backlog and self._has_credit(call):
            self._send(call)
            return
        window = connection.endpoint.limits.max_calls_in_flight
        if len(self._backlog) >= _BACKLOG_WINDOWS * window:
            call.fail(
                Overloaded(f"{len(self._backlog)} calls wait to be sent (max_calls_in_flight={window})")
            )
        else:
            self._backlog[call.number] = call

    def withdraw(self, call: Call) -> None:
        """The call's future is done, but its reply has not come."""
        if self._backlog.pop(call.number, None) is not None:
            self._send_backlog()
        elif call.number in self._in_flight:
            self._connection.outbox.put(Parcel({"id": call.number, "cancel": {}}))

    def find(self, number: int) -> Call:
        call = self._in_flight.get(number)
        if call is None or call.parcel is None or not call.parcel.sent:
            raise ProtocolError(f"request {number} is not in flight")
        return call

    def on_reply(self, envelope: pb.Envelope) -> None:
        call = self.find(envelope.id)
        # The call stays in the table until this is through: a broken reply ends the connection and the call.
        self._connection.outbox.drop_transfers(call.number)
        call.on_reply(envelope)
        if self._in_flight.pop(call.number, None) is not None:
            self._bytes_in_flight -= call.size
        if self._backlog:
            self._send_backlog()

    def fail_all(self, *, none_ran: bool) -> None:
        calls = list(self)
        self._in_flight.clear()
        self._backlog.clear()
        for call in calls:
            self._fail(call, maybe_ran=not none_ran and call.parcel is not None and call.parcel.sent)

    def _fail(self, call: Call, *, maybe_ran: bool) -> None:
        reason = self._connection.reason
        kind: type[RpcError] = type(reason)
        text = str(reason)
        if call.target is not None and call.target.id:
            kind, text = RefLost, f"the ref's owner is out of reach: {text}"
        if call.hold is not None and kind in (Disconnected, RefLost):
            call.future._ignore_failure()  # Any use of the ref reports the loss.
        call.answered = True
        call.fail(kind(text, maybe_ran=maybe_ran))

    def _has_credit(self, call: Call) -> bool:
        if len(self._in_flight) >= self._max_calls:
            return False
        return not self._bytes_in_flight or self._bytes_in_flight + call.message.size <= self._max_bytes

    def _send_backlog(self) -> None:
        backlog = self._backlog
        while backlog and self._has_credit(next(iter(backlog.values()))):
            self._send(backlog.popitem(last=False)[1])

    def _send(self, call: Call) -> None:
        try:
            parcel = call.to_parcel()
        except RpcError as error:
            call.answered = True
            call.fail(error.with_traceback(None))
            return
        self._in_flight[call.number] = call
        self._bytes_in_flight += call.size
        self._connection.outbox.put(parcel, alone=len(self._in_flight) == 1)
