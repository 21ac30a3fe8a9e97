"""Turns a message's ref table into handles and values, going to third parties where it has to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiorpc import refs
from aiorpc.codec.failures import Failed
from aiorpc.errors import RefLost, RpcError, without_frames
from aiorpc.future import Future, run_on
from aiorpc.profiler.spans import Recorder
from aiorpc.refs import Entry, Hold, Passed
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.message import owned
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection
    from aiorpc.runtime.invocation import Invocation


class Resolved:
    """A message's refs, once `arrival.waits` are over."""

    __slots__ = ("_connection", "_grad", "_parent", "_recorder", "_results", "passed")

    def __init__(
        self,
        connection: Connection,
        arrival: Arrival,
        grad: int,
        parent: Invocation | None,
        recorder: Recorder | None = None,
    ) -> None:
        self._connection = connection
        self._grad = grad
        self._parent = parent
        self._recorder = recorder
        self.passed: Sequence[Passed] = arrival.refs
        self._results: list[Any] = []
        for passed in self.passed:
            place = passed.place
            result: Any = place
            if isinstance(place, Entry):
                if passed.by_value and not place.settled.done():
                    arrival.wait_for(place.settled)
            elif passed.by_value or not isinstance(place, Hold) or self._has_shortcut(place):
                result = run_on(connection.home, functools.partial(self._resolve, passed))
                result._listen(_drop_frames)
                arrival.waits.append(result)
            self._results.append(result)

    def items(self) -> list[Any]:
        """For each row, a handle, or the value if it was passed by value. Raises `Failed`."""
        handle_at = self._connection.endpoint.handle_type._at
        items = []
        for passed, result in zip(self.passed, self._results, strict=True):
            if isinstance(result, Future):
                items.append(result.value() if passed.by_value else handle_at(result.value()))
            else:
                items.append(_value_of(result) if passed.by_value else handle_at(result))
        return items

    def _has_shortcut(self, hold: Hold) -> bool:
        return self._is_ours(hold) or self._peer_for(hold) is not None

    def _is_ours(self, hold: Hold) -> bool:
        """Whether the ref has reached its owner ahead of the request that makes it."""
        owner, own = hold.owner, self._connection.endpoint.identity
        if owner is None or hold.route is not self._connection.route:
            return False
        return owner.id == own.id if owner.id else bool(own.address) and owner.address == own.address

    def _peer_for(self, hold: Hold) -> Any:
        """The dialer of a relayed hold's owner, if that is one of this endpoint's peers."""
        if hold.owner is None or hold.route is not self._connection.route:
            return None
        return self._connection.endpoint.find_peer(hold.owner)

    async def _resolve(self, passed: Passed) -> Any:
        place = passed.place
        if isinstance(place, Future):
            await place._ended()
            place = place.value()
        assert isinstance(place, Hold)
        if self._is_ours(place) and (entry := await _own_entry(place)) is not None:
            if not passed.by_value:
                return entry
            await entry.settled._ended()
            return _value_of(entry)
        peer = self._peer_for(place)
        if peer is not None:
            direct: Connection = peer.connection()
            if passed.by_value:
                try:
                    return await direct.fetch(place.id, self._grad, self._parent, self._recorder)
                except Failed as failed:
                    if failed.failure.kind != pb.FAILURE_KIND_REF_LOST:
                        raise
                except RpcError:
                    pass  # The owner is out of our reach, but the sender may still reach it.
            place = await self._go_direct(place, direct)
        if passed.by_value:
            return await place.route.connection.fetch(place, self._grad, self._parent, self._recorder)
        return place

    async def _go_direct(self, relayed: Hold, direct: Connection) -> Hold:
        steps = refs.go_direct(relayed, direct.route)
        try:
            ask = next(steps)
            while True:
                try:
                    await ask.hold.route.connection.ask(ask)
                except RefLost:
                    ask = steps.send(False)
                except RpcError:
                    return relayed
                else:
                    ask = steps.send(True)
        except StopIteration as end:
            return end.value


async def _own_entry(relayed: Hold) -> Entry | None:
    with contextlib.suppress(RpcError):
        await relayed.route.connection.ask(refs.Ask(pb.OPERATION_CONFIRM, relayed))
    return owned.find(relayed.id)


def _value_of(entry: Entry) -> Any:
    if entry.failure is not None:
        raise Failed(entry.failure)
    return entry.value


def _drop_frames(resolving: Future[Any]) -> None:
    """The frames of its failure hold the message's refs, and the future itself."""
    if resolving._has_failed() and not resolving.cancelled():
        without_frames(resolving._outcome)
        resolving._traceback = None
