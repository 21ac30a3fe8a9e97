"""What one member of a group has to do with one other, apart from the user's calls.

There is no leader whose death would strand the rest. At a meeting (a barrier, or a round of closing) each
member sends a value to every other, and gets that one's value as the reply once it has come too. Meetings
are numbered for each pair, so a member that joins late needs no history.
"""

from __future__ import annotations

import asyncio
import collections
import dataclasses
from typing import Any

from aiorpc.client import Client
from aiorpc.cluster.trust import Member
from aiorpc.errors import Disconnected, RpcError

CONTROL = "aiorpc:group"


class _Meeting:
    def __init__(self) -> None:
        self.ours: Any = None
        self.theirs: Any = None
        self.they_came = False
        self.decided = asyncio.Event()  # We have come too, or never will.
        self.we_came = False


class Peer:
    def __init__(self, me: Member, member: Member, control: Client) -> None:
        self.member = member
        self.control = control
        self._me = me
        self._counts: collections.Counter[str] = collections.Counter()
        self._meetings: dict[tuple[str, int], _Meeting] = collections.defaultdict(_Meeting)
        self._only_topic: str | None = None

    async def tell(self, what: str, *details: Any) -> Any:
        return await self.control.call(CONTROL, self._me.id, what, *details)

    async def greet(self) -> None:
        await self.tell("hello", dataclasses.asdict(self._me), self.member.id)

    async def meet(self, topic: str, value: Any) -> Any:
        """Returns the other's value. Raises `Disconnected` if it is dead or has left."""
        self._counts[topic] += 1
        key = (topic, self._counts[topic])
        meeting = self._meetings[key]
        meeting.ours, meeting.we_came = value, True
        meeting.decided.set()
        try:
            return await self.tell("meet", *key, value)
        except RpcError as error:
            if meeting.they_came:  # It has had our value as the reply to its own call, and moved on.
                return meeting.theirs
            raise Disconnected(f"{self.member.name} has died or left the group ({error})") from None
        finally:
            if meeting.they_came:  # Its call may have been cancelled, and so left this behind.
                self._meetings.pop(key, None)

    async def on_meet(self, topic: str, number: int, value: Any) -> Any:
        meeting = self._meetings[topic, number]
        meeting.theirs, meeting.they_came = value, True
        if self._only_topic in (None, topic):
            await meeting.decided.wait()
        if not meeting.we_came:
            raise Disconnected(f"{self._me.name} is closing")
        self._meetings.pop((topic, number), None)
        return meeting.ours

    @property
    def barriers_behind(self) -> int:
        """How many barriers this member has come to, or given up on, and the other has not."""
        return sum(not meeting.they_came for meeting in self._meetings.values())

    def attend_only(self, topic: str) -> None:
        """Turns the other away from every other kind of meeting, where it would wait for ever."""
        self._only_topic = topic
        for (each, _), meeting in self._meetings.items():
            if each != topic:
                meeting.decided.set()
