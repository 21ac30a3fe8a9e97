"""Turns a message's ref table into refs and values, going to third parties where it has to."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, add_listener, drop_frames, end_of, run_on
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
                barrier = (
                    Barrier(connection, place, 0, self._tokens()) if isinstance(place, OwnedValue) else None
                )
                result = contextvars.Context().run(
                    run_on, connection.loop, functools.partial(self._resolve, row, barrier)
                )
                add_listener(result, drop_frames)  # They hold the message's refs, and the future itself.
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

    async def _resolve(self, row: RefRow, barrier: Barrier | None) -> Any:
        current_request.set(self._parent)
        for hook in self._hooks:
            hook.enter()
        place: Any = row.place
        if isinstance(place, Future):
            await end_of(place)
            place = place.value()
        if barrier is not None:
            await end_of(barrier.passed)
        elif row.follows_calls or self._is_ours(place):
            with contextlib.suppress(RpcError):  # Using the ref will say what is wrong.
                await self._requests.ask(Ask(pb.OPERATION_CONFIRM, place))
            place = (place.owner and owned.find(place.id)) or place
        if isinstance(place, OwnedValue):
            return await self._own_value(place, bool(row.follows_calls)) if row.by_value else place
        if (dial := self._dial(place)) is not None:
            direct = dial()
            if row.by_value:
                try:
                    return await self._requests.value(direct, place.id, self._grad)
                except Failed as failed:
                    if failed.failure.kind != pb.FAILURE_KIND_REF_LOST:
                        raise
                except RpcError:
                    pass  # The owner is out of our reach, but the sender may still reach it.
            place = await self._go_direct(place, direct)
        return (
            await self._requests.value(place.table.connection, place, self._grad) if row.by_value else place
        )

    async def _go_direct(self, relayed: RemoteRef, direct: Connection) -> RemoteRef:
        steps = go_direct(relayed, direct.refs)
        try:
            ask = next(steps)
            while True:
                try:
                    await self._requests.ask(ask)
                except RefLost:
                    ask = steps.send(False)
                except RpcError:
                    return relayed
                else:
                    ask = steps.send(True)
        except StopIteration as end:
            return end.value

    async def _own_value(self, own: OwnedValue, follows_calls: bool) -> Any:
        await end_of(own.settled)
        if follows_calls and own.failure is None and is_busy(own.value):
            await take_turn(own.value, self._connection.endpoint.executor, self._connection, self._tokens())
        return _value_of(own)


def _value_of(own: OwnedValue) -> Any:
    if own.failure is not None:
        raise Failed(own.failure)
    return own.value
