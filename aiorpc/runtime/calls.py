"""The requests that this side has sent on one connection, or is holding back for lack of credit."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiorpc.errors import Disconnected, Overloaded, ProtocolError, RefLost, RpcError
from aiorpc.refs import Hold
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
        self._backlog_by_rank: dict[int, OrderedDict[int, Call]] = {}
        self._unmade: set[int] = set()  # The holds that the backlog is to make.
        self._ranks_in_flight: Counter[int] = Counter()
        self._barriers = 0
        self._bytes_in_flight = 0
        self._has_reserve = False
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
        self._has_reserve = peer.identity.revision >= 1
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
        filled = call.message.filled
        if not self._backlog and filled is None and self._has_credit(call):
            self._send(call)
            return
        window = connection.endpoint.limits.max_calls_in_flight
        if len(self._backlog) >= _BACKLOG_WINDOWS * window:
            call.fail(
                Overloaded(f"{len(self._backlog)} calls wait to be sent (max_calls_in_flight={window})")
            )
            return
        self._backlog[call.number] = self._backlog_by_rank.setdefault(call.rank, OrderedDict())[
            call.number
        ] = call
        if call.hold is not None:
            self._unmade.add(call.hold.number)
        if filled is not None:
            filled._listen(lambda _: connection.home.post_later(self._send_backlog))
        self._send_backlog()

    def withdraw(self, call: Call) -> None:
        """The call's future is done, but its reply has not come."""
        if call.number in self._backlog:
            self._take_from_backlog(call)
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
            self._ranks_in_flight[call.rank] -= 1
            self._barriers -= call.is_barrier
        if self._backlog:
            self._send_backlog()

    def fail_all(self, *, none_ran: bool) -> None:
        calls = list(self)
        self._in_flight.clear()
        self._backlog.clear()
        self._backlog_by_rank.clear()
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
        if len(self._in_flight) >= self._max_calls or self._barriers:
            return False
        return not self._bytes_in_flight or self._bytes_in_flight + call.message.size <= self._max_bytes

    def _send_backlog(self) -> None:
        while self._backlog:
            call = first = next(iter(self._backlog.values()))
            if not self._has_credit(first):
                # The calls in flight may be waiting for a deeper one, which then has to go without credit.
                rank = max(self._backlog_by_rank)
                if not self._has_reserve or rank <= max(+self._ranks_in_flight, default=0):
                    return
                call = next(iter(self._backlog_by_rank[rank].values()))
            if call.message.filled is not None and not call.message.filled.done():
                return
            self._take_from_backlog(call)
            if call is not first and self._uses_unmade_hold(call):
                call.answered = True
                call.fail(Overloaded(f"{call.label} needs a ref that is held back (max_calls_in_flight)"))
            else:
                self._send(call)

    def _take_from_backlog(self, call: Call) -> None:
        of_rank = self._backlog_by_rank[call.rank]
        del self._backlog[call.number], of_rank[call.number]
        if not of_rank:
            del self._backlog_by_rank[call.rank]
        if call.hold is not None:
            self._unmade.discard(call.hold.number)

    def _uses_unmade_hold(self, call: Call) -> bool:
        route, places = self._connection.route, [call.target, *(each.place for each in call.message.refs)]
        return any(
            isinstance(each, Hold) and each.route is route and each.number in self._unmade for each in places
        )

    def _send(self, call: Call) -> None:
        try:
            parcel = call.to_parcel()
        except RpcError as error:
            call.answered = True
            call.fail(error.with_traceback(None))
            return
        self._in_flight[call.number] = call
        self._bytes_in_flight += call.size
        self._ranks_in_flight[call.rank] += 1
        self._barriers += call.is_barrier
        self._connection.outbox.put(parcel, alone=len(self._in_flight) == 1)
