"""Telling whether a member of a group still has work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.v1 import exchange_pb2 as pb

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


class Activity:
    """Looks only when asked, so that calls pay nothing for it.

    Work is counted at its caller. An open stream is not work: its generator would wait for ever for a
    consumer that has stopped reading.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.has_other_work: Callable[[], bool] = lambda: False
        self._endpoint = endpoint
        self._numbers: dict[Connection, int] = {}

    async def settle(self) -> bool:
        """Waits until this member is idle. Returns whether it has done anything since the last time."""
        pause, waited = _FIRST_PAUSE, False
        await asyncio.sleep(0)  # Callbacks of calls that have just ended may start more.
        while self._is_calling() or self.has_other_work():
            await asyncio.sleep(pause)
            pause, waited = min(2 * pause, _LONGEST_PAUSE), True
        # Every request takes a number from its route, two apart, as does this look.
        before = self._numbers
        self._numbers = {each: each.route.next_number() for each in self._connections()}
        return waited or any(number > before.get(each, 0) + 2 for each, number in self._numbers.items())

    def _connections(self) -> set[Connection]:
        dialled = {dialer.latest for dialer in self._endpoint.dialers.values() if dialer.latest is not None}
        return self._endpoint.connections | dialled

    def _is_calling(self) -> bool:
        return any(
            not call.future.done() and call.request.get("operation") != pb.OPERATION_STREAM
            for connection in self._connections()
            for call in connection.calls
        )
