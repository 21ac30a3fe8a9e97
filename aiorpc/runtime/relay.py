"""Passes a request on to a ref's owner, for a holder that cannot reach it. The payload is never read."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import Any

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, ignore_failure, reject, resolve
from aiorpc.errors import ProtocolError, RefLost, RpcError
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import ID_BYTES
from aiorpc.protocol.refs import RemoteRef
from aiorpc.protocol.releases import REVISION
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.stream import StreamCall
from aiorpc.v1 import exchange_pb2 as pb

_LINE = "relay"


class _Forwarded(StreamCall):
    """Its result and its items are messages as they came."""

    reads_items = False

    def receive(self, message: IncomingMessage, reply: pb.Reply) -> None:
        self.flags = {
            "grad_refused": reply.grad_refused,
            "parameters_linked": reply.parameters_linked,
            "arguments_held": reply.arguments_held,
            "reach": self.reach,
            "unsettled": reply.unsettled if reply.HasField("unsettled") else None,
        }
        self.when_ready(message, self.reader_of(message))

    def reader_of(self, message: IncomingMessage) -> Any:
        _wait_for_placeholders(message)
        return message.to_forward

    def error_for(self, failure: pb.Failure) -> BaseException:
        return Failed(failure)


class Relaying(IncomingRequest):
    def __init__(self, connection: Connection, envelope: pb.Envelope, fields: pb.Request) -> None:
        super().__init__(connection, envelope, fields)
        self.is_stream = fields.operation == pb.OPERATION_STREAM
        self._target: Any = connection.refs.values.get(fields.target) or connection.refs.graphs[fields.target]
        self._placeholder: Future[RemoteRef] | None = None
        self._call: _Forwarded | None = None
        self._task: asyncio.Task[None] | None = None
        self._early_credit = 0

    def reserve_ref(self) -> None:
        if len(self.fields.ref_id) != ID_BYTES:
            raise ProtocolError(f"a new ref needs an id of {ID_BYTES} bytes")
        placeholder: Future[RemoteRef] = Future()
        ignore_failure(placeholder)
        self.connection.refs.keep_ref(self.fields.hold, placeholder)
        self._placeholder = placeholder

    def prepare(self, message: IncomingMessage) -> Hashable:
        if isinstance(self._target, Future):
            message.wait_for(self._target)
        _wait_for_placeholders(message)
        earlier_calls = self.connection.refs.unconfirmed.get(self.fields.target)
        if earlier_calls is not None and self.fields.operation == pb.OPERATION_CONFIRM:
            message.wait_for(earlier_calls)
            return None  # It must not hold up the line: those calls may be waiting for a relayed fetch.
        return _LINE, self.scope.origin

    def proceed(self) -> None:
        assert self.message is not None
        target: RemoteRef = self._target.value() if isinstance(self._target, Future) else self._target
        request = self._request()
        call = self._call = _Forwarded(target.table.connection, request, target)
        request["operation"] = self.fields.operation
        call.message, self.message = self.message.to_forward(), None
        if self.fields.receiver:
            receiver = self.connection.refs.values.get(self.fields.receiver)
            if not isinstance(receiver, RemoteRef) or receiver.table is not target.table:
                raise RefLost("the receiver was released, or is not with the target")
            call.receiver, request["receiver"] = receiver, receiver.number
        call.deadline = self.deadline
        call.rank = int(self.fields.operation != pb.OPERATION_STREAM)
        call.nest_under(self)
        if self.fields.grad == pb.GRAD_MODE_RECORD and self.connection.refs.peer.revision == REVISION:
            call.arguments = RemoteRef(self.connection.refs, self.number)
        if self.scope.HasField("draws"):
            self._pass_draws_on(call)
        if self._placeholder is not None:
            call.new_ref = target.table.new_ref(self.fields.ref_id, target.owner)
            request["hold"], request["ref_id"] = call.new_ref.number, call.new_ref.id
        self.ran = True
        call.send()
        if self._placeholder is not None and call.new_ref is not None:
            resolve(self._placeholder, call.new_ref)
            if self.fields.hold in self.connection.refs.values:
                self.connection.refs.values[self.fields.hold] = call.new_ref
        self._task = self.connection.loop.start_task(self._pass_back(call))

    def _pass_draws_on(self, call: Call) -> None:
        """The caller's ref to the record of a handler's random numbers leads on to the owner's."""
        ours, theirs = self.connection.refs, call.connection.refs
        record: Any
        if number := self.scope.record_draws:
            ours.check_peer_number(number)
            ours.keep_graph(number, record := RemoteRef(theirs, theirs.next_number()))
            call.scope["record_draws"] = record.number
        else:
            record = ours.graphs.get(self.scope.replay_draws)
            call.scope["replay_draws"] = record.number if getattr(record, "table", None) is theirs else 0
        call.keeps = record

    def _request(self) -> dict[str, Any]:
        request, scope = self.fields, self.scope
        fields: dict[str, Any] = {
            "name": request.name[:1024],
            "keywords": request.keywords,
            "grad": request.grad,
            "tied": request.tied,
            "derived": request.derived,
            "paced": request.paced,
            "head": request.head,
            "credit": request.credit + self._early_credit,
            "scope": {
                "turns": self.tokens,
                "autocast": dict(scope.autocast),
                "autocast_uncached": scope.autocast_uncached,
                "context": scope.context,
                "anomalies": scope.anomalies,
                "metadata": dict(scope.metadata),
                "relayed": True,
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
                if (refusal := self.connection.received.slow_reader()) is not None:
                    raise refusal
                self.connection.received.send_item(self, call.items.popleft().value())
            if isinstance(lost := call.future.exception(), RpcError):
                self.ran = lost.maybe_ran
            message: Message = call.future.value()
            self.succeed(message, call.graph, call.flags)
        except (Exception, asyncio.CancelledError) as error:
            self.fail(error)

    def on_credit(self, items: int) -> None:
        if self._call is None:
            self._early_credit += items
        else:
            self._call.connection.loop.post(self._call.grant, items)

    def interrupt(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def retire(self) -> None:
        if self._placeholder is not None:
            reject(self._placeholder, RefLost("the ref's creation never reached its owner"))
        if self._call is not None:
            self._call.connection.loop.post(self._call.discard)
        self._call = self._target = self._placeholder = self._task = None
        super().retire()


def _wait_for_placeholders(message: IncomingMessage) -> None:
    for row in message.refs:
        if row is not None and isinstance(row.place, Future):
            message.wait_for(row.place)


def is_relayed(connection: Connection, request: pb.Request) -> bool:
    table = connection.refs.graphs if request.operation == pb.OPERATION_BACKWARD else connection.refs.values
    return isinstance(table.get(request.target), (RemoteRef, Future))
