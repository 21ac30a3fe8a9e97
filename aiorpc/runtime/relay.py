"""Passes a request on to a ref's owner, for a holder that cannot reach it. The payload is never read."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from aiorpc.codec.failures import Failed
from aiorpc.errors import ProtocolError, RefLost, RpcError
from aiorpc.future import Future
from aiorpc.refs import Hold
from aiorpc.refs.table import ID_BYTES
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.message import Message
from aiorpc.runtime.stream import StreamCall
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

_LINE = "relay"


class _Forwarded(StreamCall):
    """Its result and its items are messages as they came."""

    __slots__ = ("flags",)

    def receive(self, arrival: Arrival, reply: pb.Reply) -> None:
        self.flags = {"grad_refused": reply.grad_refused, "parameters_linked": reply.parameters_linked}
        self.when_ready(arrival, self.reader_of(arrival))

    def reader_of(self, arrival: Arrival) -> Any:
        _wait_for_placeholders(arrival)
        return arrival.to_forward

    def is_slow_to_read(self, arrival: Arrival) -> bool:
        return False

    def error_for(self, failure: pb.Failure) -> BaseException:
        return Failed(failure)


class Relaying(Invocation):
    __slots__ = ("_call", "_early_credit", "_placeholder", "_target", "_task")

    def __init__(self, connection: Connection, number: int, request: pb.Request, arrival: Arrival) -> None:
        super().__init__(connection, number, request, arrival)
        route = connection.route
        self._target: Any = route.refs.get(request.target) or route.graphs[request.target]
        self._placeholder: Future[Hold] | None = None
        self._call: _Forwarded | None = None
        self._task: asyncio.Task[None] | None = None
        self._early_credit = 0

    def reserve_hold(self) -> None:
        if len(self.request.ref_id) != ID_BYTES:
            raise ProtocolError(f"a new ref needs an id of {ID_BYTES} bytes")
        placeholder: Future[Hold] = Future()
        placeholder._ignore_failure()
        self.connection.route.keep_ref(self.request.hold, placeholder)
        self._placeholder = placeholder

    def prepare(self, arrival: Arrival) -> Hashable:
        if isinstance(self._target, Future):
            arrival.wait_for(self._target)
        _wait_for_placeholders(arrival)
        return _LINE, self.scope.origin

    def proceed(self) -> None:
        assert self.arrival is not None
        target: Hold = self._target.value() if isinstance(self._target, Future) else self._target
        request = self._request()
        call = self._call = _Forwarded(target.route.connection, request, target)
        request["operation"] = self.request.operation
        call.message, self.arrival = self.arrival.to_forward(), None
        call.deadline = self.deadline
        call.rank = int(self.request.operation != pb.OPERATION_STREAM)
        call.nest_under(self)
        if self.draws is not None:
            call.follow_draws(self.draws, "")
        if self._placeholder is not None:
            call.hold = target.route.new_hold(self.request.ref_id, target.owner)
            request["hold"], request["ref_id"] = call.hold.number, call.hold.id
        self.ran = True
        call.start()
        if self._placeholder is not None and call.hold is not None:
            self._placeholder._succeed(call.hold)
            if self.request.hold in self.connection.route.refs:
                self.connection.route.refs[self.request.hold] = call.hold
        self._task = self.connection.home.start_task(self._pass_back(call))

    def _request(self) -> dict[str, Any]:
        request, scope = self.request, self.scope
        fields: dict[str, Any] = {
            "name": request.name[:1024],
            "keywords": request.keywords,
            "grad": request.grad,
            "credit": request.credit + self._early_credit,
            "scope": {
                "turns": self.turns,
                "autocast": dict(scope.autocast),
                "autocast_uncached": scope.autocast_uncached,
                "context": scope.context,
                "origin": abs(hash((id(self.connection), scope.origin))) or 1,
                # The owner trusts this process; that must not extend to a caller whom this process distrusts.
                "restricted": scope.restricted or not self.connection.allow_code,
            },
        }
        if request.HasField("backward"):
            fields["backward"] = request.backward
        return fields

    async def _pass_back(self, call: _Forwarded) -> None:
        try:
            while True:
                while not call.is_readable:
                    await call.readable()
                if not call.items:
                    break
                self.connection.invocations.check_reader()
                self.connection.answer({"id": self.number, "item": {}}, call.items.popleft().value(), False)
            if isinstance(lost := call.future.exception(), RpcError):
                self.ran = lost.maybe_ran
            message: Message = call.future.value()
            self.succeed(message, call.graph, **call.flags)
        except (Exception, asyncio.CancelledError) as error:
            self.fail(error)

    def on_credit(self, items: int) -> None:
        if self._call is None:
            self._early_credit += items
        else:
            self._call.connection.home.post(self._call.grant, items)

    def interrupt(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def retire(self) -> None:
        if self._placeholder is not None:
            self._placeholder._fail(RefLost("the ref's creation never reached its owner"))
        if self._call is not None:
            self._call.connection.home.post(self._call.discard)
        self._call = self._target = self._placeholder = self._task = None
        super().retire()


def _wait_for_placeholders(arrival: Arrival) -> None:
    for passed in arrival.refs:
        if passed is not None and isinstance(passed.place, Future):
            arrival.wait_for(passed.place)


def is_relayed(connection: Connection, request: pb.Request) -> bool:
    route = connection.route
    table = route.graphs if request.operation == pb.OPERATION_BACKWARD else route.refs
    return isinstance(table.get(request.target), Hold | Future)
