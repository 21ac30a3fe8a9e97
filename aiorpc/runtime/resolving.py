"""Turns a message's ref table into refs and values, going to third parties where it has to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, end_of
from aiorpc.concurrency.steps import Steps, run_steps
from aiorpc.errors import RefLost, RpcError
from aiorpc.protocol.handoff import Ask, RefRow, go_direct
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handles import Handle, make_ref
from aiorpc.runtime.hooks import CallHook, HandlerHook
from aiorpc.runtime.inputs import Inflow
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.ordering import Barrier, is_busy, take_turn
from aiorpc.runtime.scope import Parent, current_request
from aiorpc.v1 import exchange_pb2 as pb


class Requests(Protocol):
    """The two kinds of request that this needs."""

    def value(self, connection: Connection, what: RemoteRef | bytes, grad: int) -> Future[Any]: ...

    def ask(self, ask: Ask) -> Future[None]: ...


class ResolvedRefs:
    """A message's refs, once its `waits` are over."""

    __slots__ = ("_connection", "_grad", "_hooks", "_parent", "_requests", "_results", "_rows")

    def __init__(
        self,
        connection: Connection,
        message: IncomingMessage,
        requests: Requests,
        grad: int,
        parent: Parent | None,
        hooks: Sequence[CallHook | HandlerHook],
    ) -> None:
        self._connection, self._requests = connection, requests
        self._grad, self._parent, self._hooks = grad, parent, hooks
        self._rows: Sequence[RefRow] = message.refs
        self._results: list[Any] = []
        for row in self._rows:
            place = row.place
            result: Any = place
            if isinstance(place, OwnedValue) and not row.follows_calls:
                if row.by_value and not place.is_settled:
                    message.wait_for(place.settled)
            elif (
                row.by_value
                or row.follows_calls
                or not isinstance(place, RemoteRef)
                or self._is_ours(place)
                or self._dial(place)
            ):
                result = run_steps(connection.loop, self._resolve(row))
                message.waits.append(result)
            self._results.append(result)

    def items(self) -> list[Any]:
        """For each row, a ref, or the value if it was passed by value. Raises `Failed`."""
        items = []
        for row, result in zip(self._rows, self._results, strict=True):
            if isinstance(result, Future):
                result = result.value()
            elif row.by_value:
                result = result.value if result.failure is None else _value_of(result)
            if not row.by_value:
                result = make_ref(self._connection.endpoint.ref_type, Handle(result))
            items.append(Inflow(result) if row.streamed else result)
        return items

    def _tokens(self) -> Sequence[bytes]:
        return () if self._parent is None else self._parent.lock_tokens()

    def _is_ours(self, ref: RemoteRef) -> bool:
        """Whether the ref has reached its owner ahead of the request that makes it."""
        owner, own = ref.owner, self._connection.endpoint.identity
        if owner is None or ref.table is not self._connection.refs:
            return False
        return owner.id == own.id if owner.id else bool(own.address) and owner.address == own.address

    def _dial(self, ref: RemoteRef) -> Callable[[], Connection] | None:
        """What dials the owner of a relayed ref, if that is one of this endpoint's peers."""
        if ref.owner is None or ref.table is not self._connection.refs:
            return None
        return self._connection.endpoint.connection_to(ref.owner)

    def _resolve(self, row: RefRow) -> Steps[Any]:
        current_request.set(self._parent)
        for hook in self._hooks:
            hook.enter()
        place: Any = row.place
        if isinstance(place, OwnedValue):
            yield end_of(Barrier(self._connection, place, 0, self._tokens()).passed)
        else:
            if isinstance(place, Future):
                yield end_of(place)
                place = place.value()
            if row.follows_calls or self._is_ours(place):
                yield from self._ask(Ask(pb.OPERATION_CONFIRM, place))  # Using the ref will report an error.
                place = (place.owner and owned.find(place.id)) or place
        if isinstance(place, OwnedValue):
            return (yield from self._own_value(place, bool(row.follows_calls))) if row.by_value else place
        if (dial := self._dial(place)) is not None:
            direct = dial()
            if row.by_value:
                yield (fetch := self._requests.value(direct, place.id, self._grad))
                if not _is_out_of_reach(fetch.exception()):  # Or the sender may still reach it.
                    return fetch.value()
            place = yield from self._go_direct(place, direct)
        if not row.by_value:
            return place
        yield (fetch := self._requests.value(place.table.connection, place, self._grad))
        return fetch.value()

    def _ask(self, ask: Ask) -> Steps[BaseException | None]:
        """Returns the `RpcError` that the request has failed with, if any."""
        yield (answer := self._requests.ask(ask))
        return error if isinstance(error := answer.exception(), RpcError) else answer.value()

    def _go_direct(self, relayed: RemoteRef, direct: Connection) -> Steps[RemoteRef]:
        steps = go_direct(relayed, direct.refs)
        try:
            ask = next(steps)
            while (error := (yield from self._ask(ask))) is None or isinstance(error, RefLost):
                ask = steps.send(error is None)
        except StopIteration as end:
            return end.value
        return relayed

    def _own_value(self, own: OwnedValue, follows_calls: bool) -> Steps[Any]:
        yield end_of(own.settled)
        if follows_calls and own.failure is None and is_busy(own.value):
            yield take_turn(own.value, self._connection.endpoint.executor, self._connection, self._tokens())
        return _value_of(own)


def _is_out_of_reach(error: BaseException | None) -> bool:
    if isinstance(error, Failed):
        return error.failure.kind == pb.FAILURE_KIND_REF_LOST
    return isinstance(error, RpcError)


def _value_of(own: OwnedValue) -> Any:
    if own.failure is not None:
        raise Failed(own.failure)
    return own.value
