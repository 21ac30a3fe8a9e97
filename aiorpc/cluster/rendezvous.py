"""A member's dealings with the store, from the loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable

import torch.distributed as dist

from aiorpc.cluster.members import Member, Trust
from aiorpc.cluster.roster import Roster
from aiorpc.cluster.store import Place
from aiorpc.errors import DeadlineExceeded, Disconnected
from aiorpc.jobs import in_thread

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


class Rendezvous:
    def __init__(self, place: Place, me: Member, trust: Trust) -> None:
        self._place = place
        self._me = me
        self._trust = trust
        self._roster: Roster | None = None
        self._found: list[Member] | None = None
        self._closed = False
        self._lock = threading.Lock()  # A step goes on after the task that awaits it is cancelled.

    async def meet(self, timeout: float | None) -> list[Member]:
        """Enters the roster, and returns the members: all of a group of fixed size, else those so far."""
        loop = asyncio.get_running_loop()
        began, pause = loop.time(), _FIRST_PAUSE
        while (members := await self.attend()) is None:
            if timeout is not None and loop.time() - began >= timeout:
                raise DeadlineExceeded(f"{self._me.name} waited {timeout:g} s, but {self._what_is_missing()}")
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE)
        if self._me.world_size is not None:
            await self.close()
            self._check(members)
        return members

    async def attend(self) -> list[Member] | None:
        """Makes sure that this member is on the roster, even of a store that has been replaced."""
        await self._step(self._attend)
        return self._found

    async def strike(self, member: Member) -> None:
        await self._step(lambda: self._roster.strike(member.id) if self._roster else None)

    async def close(self) -> None:
        self._closed = True
        await self._step(self._drop_store)

    async def _step(self, work: Callable[[], object]) -> None:
        def run() -> None:
            with self._lock:
                try:
                    work()
                except dist.DistError as error:
                    if self._roster is None or self._place.address.path:
                        raise Disconnected(f"cannot use the store at {self._place}: {error}") from None
                    self._roster = self._found = None  # Its host has gone, and may come back.

        await in_thread(run)

    def _attend(self) -> None:
        if self._roster is None and not self._closed and (opened := self._place.open()):
            self._roster = Roster(*opened, self._me, self._trust)
        if (roster := self._roster) is not None:
            roster.enter()
            self._found = roster.formed if self._me.world_size else list(roster.present.values())

    def _drop_store(self) -> None:
        roster, self._roster = self._roster, None
        if roster is not None:
            roster.close()

    def _what_is_missing(self) -> str:
        if self._roster is None:
            return f"no store answers at {self._place}; rank 0 hosts it"
        ranks = {member.rank for member in list(self._roster.present.values())}
        missing = [str(rank) for rank in range(self._me.world_size or 0) if rank not in ranks]
        return f"these ranks have not come to {self._place}: {', '.join(missing[:20])}"

    def _check(self, members: list[Member]) -> None:
        seen: dict[object, Member] = {}
        for member in members:
            for key in (member.name, member.rank):
                if (earlier := seen.setdefault(key, member)) is not member:
                    raise RuntimeError(member.clash_with(earlier))
        for member in members:
            if member != self._me and (objection := self._trust.objection(self._me, member)):
                raise objection
