"""Telling whether a member of a group still has work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc.concurrency.future import Future, end_of
from aiorpc.concurrency.gathering import all_done
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.stream import StreamCall


class Activity:
    """Looks only when asked, so that calls pay nothing for it.

    Work is counted at its caller. An open stream is not work: its generator would wait for ever for a
    consumer that has stopped reading.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.other_work: Callable[[], Iterable[Future[Any]]] = tuple
        self._endpoint = endpoint
        self._numbers: dict[Connection, int] = {}

    async def settle(self) -> bool:
        """Waits until this member is idle. Returns whether it has done anything since the last time."""
        waited = False
        await asyncio.sleep(0)  # Callbacks of calls that have just ended may start more.
        while work := [each for each in (*self._calls(), *self.other_work()) if not each.done()]:
            await all_done([end_of(each) for each in work])
            await asyncio.sleep(0)
            waited = True
        # Every request takes a number from its connection, two apart, as does this look.
        before = self._numbers
        self._numbers = {each: each.refs.next_number() for each in self._connections()}
        return waited or any(number > before.get(each, 0) + 2 for each, number in self._numbers.items())

    def _connections(self) -> set[Connection]:
        dialled = {dialer.latest for dialer in self._endpoint.dialers.values() if dialer.latest is not None}
        return self._endpoint.connections | dialled

    def _calls(self) -> list[Future[Any]]:
        calls = (call for connection in self._connections() for call in connection.sent)
        return [call.future for call in calls if isinstance(call, Call) and not isinstance(call, StreamCall)]
