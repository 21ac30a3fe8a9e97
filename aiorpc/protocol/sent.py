"""The requests that this side has sent, or is holding back for lack of credit."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

from aiorpc.errors import Overloaded, ProtocolError, RpcError
from aiorpc.limits import Limits
from aiorpc.protocol import releases
from aiorpc.protocol.message import NOTHING
from aiorpc.protocol.outbox import NOW, SOON, Outbox
from aiorpc.protocol.refs import RemoteRef
from aiorpc.v1 import exchange_pb2 as pb

_BACKLOG_WINDOWS = 16
_LEAST_BACKLOG_BYTES = 512 << 20  # So that a worker with a small window still takes an ordinary burst.


class Request:
    """What a session needs of a request that it sends."""

    number: int
    fields: dict[str, Any]  # Of its `pb.Request`.
    deadline: float | None = None
    message = NOTHING
    target: RemoteRef | None = None  # The value or graph that it acts on.
    new_ref: RemoteRef | None = None  # The one that it makes.
    arguments: object = None  # Their history, which the receiver may hold on to; see `Reply.arguments_held`.
    rank = 1  # Twice its depth, and one more unless it is a stream; see `Scope.depth`.
    is_barrier = False  # Whether later requests wait for its reply.
    is_withdrawn = False  # Any thread may set it.
    # The session sets these.
    size = 0
    is_queued = is_sent = answered = False

    def note_time_left(self) -> None:
        """Is called as a request with a deadline goes out."""

    def on_reply(self, envelope: pb.Envelope) -> None:
        raise NotImplementedError

    def on_item(self, envelope: pb.Envelope) -> None:
        raise ProtocolError("an item came for a request that is not a stream")

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def on_lost(self, reason: RpcError, maybe_ran: bool) -> None:
        self.fail(type(reason)(str(reason), maybe_ran=maybe_ran))


class SentRequests:
    """Each reply is a credit for one more request."""

    def __init__(self, outbox: Outbox, limits: Limits) -> None:
        self._outbox = outbox
        self._limits = limits
        self._in_flight: dict[int, Request] = {}
        self._backlog: OrderedDict[int, Request] = OrderedDict()
        self._backlog_by_rank: dict[int, OrderedDict[int, Request]] = {}
        self._delayed: set[int] = set()  # Those that are yet to be added. They count as held back.
        self._unmade: set[RemoteRef] = set()  # The refs that the backlog is to make.
        self._ranks_in_flight: Counter[int] = Counter()
        self._barriers = self._bytes_in_flight = self._bytes_held_back = 0
        self._max_calls = self._max_bytes = 0  # Until the session is open.
        self._revision = 0  # The peer's.
        self._end: RpcError | None = None

    def __len__(self) -> int:
        return len(self._in_flight) + len(self._backlog)

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain(self._in_flight.values(), self._backlog.values())

    def find(self, number: int) -> Request | None:
        return self._in_flight.get(number)

    def open(self, peer: pb.Hello) -> None:
        self._max_calls = peer.max_calls_in_flight or self._limits.max_calls_in_flight
        self._max_bytes = peer.max_buffered_bytes or self._limits.max_buffered_bytes
        self._revision = peer.identity.revision
        self.send_backlog()

    def add(self, request: Request) -> None:
        """If its message is not filled yet, call `send_backlog` when it is."""
        is_first = not self._in_flight and self._max_calls > 0
        if self._delayed:
            self._end_delay(request)
        if self._end is not None:
            request.answered = True
            request.on_lost(self._end, False)
        elif request.is_withdrawn:
            pass
        elif not self._backlog and request.message.filled is None and (is_first or self._has_credit(request)):
            self._send(request)
        elif not self._refuse_if_too_many(request):
            of_rank = self._backlog_by_rank.setdefault(request.rank, OrderedDict())
            self._backlog[request.number] = of_rank[request.number] = request
            if request.new_ref is not None:
                self._unmade.add(request.new_ref)
            self._count_as_held_back(request)
            self.send_backlog()
            if request.size and request.number in self._backlog:
                self._refuse_if_too_large(request)

    def delay(self, request: Request) -> None:
        """Counts a request that will be added later, or refuses it."""
        if not request.is_withdrawn and not self._refuse_if_too_many(request):
            self._delayed.add(request.number)
            self._count_as_held_back(request)
            if request.size:
                self._refuse_if_too_large(request)

    def _count_as_held_back(self, request: Request) -> None:
        request.size = request.message.size
        self._bytes_held_back += request.size

    def _end_delay(self, request: Request) -> None:
        if request.number in self._delayed:
            self._delayed.remove(request.number)
            self._bytes_held_back -= request.size

    def _refuse_if_too_many(self, request: Request) -> bool:
        count, window = len(self._backlog) + len(self._delayed), self._limits.max_calls_in_flight
        if is_full := count >= _BACKLOG_WINDOWS * window:
            request.message = NOTHING
            _refuse(request, Overloaded(f"{count} calls wait to be sent (max_calls_in_flight={window})"))
        return is_full

    def _refuse_if_too_large(self, request: Request) -> None:
        """Bounds the bytes that are held back. One request may be of any size."""
        window = min(self._limits.max_buffered_bytes, self._max_bytes or self._limits.max_buffered_bytes)
        others = self._bytes_held_back - request.size
        if others and self._bytes_held_back > max(window, _LEAST_BACKLOG_BYTES):
            self.withdraw(request)
            request.message = NOTHING
            reason = f"calls of {others} bytes wait to be sent (max_buffered_bytes={window})"
            _refuse(request, Overloaded(f"{reason}; await some before you make more"))

    def withdraw(self, request: Request) -> None:
        """Its result is no longer wanted, but its reply has not come."""
        if request.number in self._backlog:
            self._take_from_backlog(request)
            self.send_backlog()
        elif request.number in self._delayed:
            self._end_delay(request)
            request.message = NOTHING
        elif request.number in self._in_flight:
            self._outbox.writer.drop_borrowed(request.number)
            self._outbox.put({"id": request.number, "cancel": {}})

    def on_answer(self, envelope: pb.Envelope, is_reply: bool) -> None:
        request = self._in_flight.get(envelope.id)
        if request is None or not request.is_sent:
            raise ProtocolError(f"request {envelope.id} is not in flight")
        if not is_reply:
            request.on_item(envelope)
            return
        # It stays in the table until this is through: a broken reply ends the session, and so the request.
        request.answered = True
        if request.arguments is not None and not envelope.reply.arguments_held:
            self._outbox.refs.graphs.pop(request.number, None)
        request.on_reply(envelope)
        if self._in_flight.pop(request.number, None) is not None:
            self._bytes_in_flight -= request.size
            self._ranks_in_flight[request.rank] -= 1
            self._barriers -= request.is_barrier
        if self._backlog:
            self.send_backlog()

    def close(self, reason: RpcError, *, none_ran: bool) -> None:
        self._end, requests = reason, list(self)
        for table in (self._in_flight, self._backlog, self._backlog_by_rank, self._unmade):
            table.clear()
        for request in requests:
            request.answered = True
            request.on_lost(reason, request.is_sent and not none_ran)

    def send_backlog(self) -> None:
        while self._backlog:
            request = first = next(iter(self._backlog.values()))
            if not self._has_credit(first):
                # The requests in flight may be waiting for a deeper one, which then has to go without credit.
                rank = max(self._backlog_by_rank)
                if not self._revision or rank <= max(+self._ranks_in_flight, default=0):
                    return
                request = next(iter(self._backlog_by_rank[rank].values()))
            if request.message.filled is not None and not request.message.filled.done():
                return
            self._take_from_backlog(request)
            uses = (request.target, *(row.place for row in request.message.refs))
            if request is not first and not self._unmade.isdisjoint(uses):
                _refuse(request, Overloaded("the call needs a ref that is held back (max_calls_in_flight)"))
            else:
                self._send(request)

    def _has_credit(self, request: Request) -> bool:
        if len(self._in_flight) >= self._max_calls or self._barriers:
            return False
        return not self._bytes_in_flight or self._bytes_in_flight + request.message.size <= self._max_bytes

    def _take_from_backlog(self, request: Request) -> None:
        of_rank = self._backlog_by_rank[request.rank]
        del self._backlog[request.number], of_rank[request.number]
        if not of_rank:
            del self._backlog_by_rank[request.rank]
        self._unmade.discard(request.new_ref)
        self._bytes_held_back -= request.size

    def _send(self, request: Request) -> None:
        message, is_alone = request.message, not self._in_flight
        self._in_flight[request.number] = (
            request  # First, so that it fails with the session whatever happens.
        )
        if request.deadline is not None:
            request.note_time_left()
        try:
            if self._revision != releases.REVISION:
                releases.check_outgoing(pb.Request(**request.fields), self._revision)
            if message.bundles:
                self._outbox.put_bundles(message.bundles)
            self._outbox.put(
                {"id": request.number, "request": request.fields}, message, NOW if is_alone else SOON, request
            )
        except RpcError as error:
            del self._in_flight[request.number]
            _refuse(request, error.with_traceback(None))
            return
        if request.arguments is not None:
            self._outbox.refs.graphs[request.number] = request.arguments
        request.is_queued, request.size, request.message = True, message.size, NOTHING
        self._bytes_in_flight += message.size
        self._ranks_in_flight[request.rank] += 1
        self._barriers += request.is_barrier


def _refuse(request: Request, error: BaseException) -> None:
    request.answered = True
    request.fail(error)
