"""A member's dealings with the store, from the loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable

import torch.distributed as dist

from aiorpc.cluster.member_list import MemberList
from aiorpc.cluster.store import Place
from aiorpc.cluster.trust import Member, Trust
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import DeadlineExceeded, Disconnected

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


class Rendezvous:
    def __init__(self, place: Place, me: Member, trust: Trust) -> None:
        self._place = place
        self._me = me
        self._trust = trust
        self._member_list: MemberList | None = None
        self._found: list[Member] | None = None
        self._closed = False
        self._lock = threading.Lock()  # A step goes on after the task that awaits it is cancelled.

    async def meet(self, timeout: float | None) -> list[Member]:
        """Signs in, and returns the members: all of a group of fixed size, else those so far."""
        loop = asyncio.get_running_loop()
        began, pause = loop.time(), _FIRST_PAUSE
        while (members := await self.attend()) is None:
            if timeout is not None and loop.time() - began >= timeout:
                raise DeadlineExceeded(f"{self._me.name} waited {timeout:g} s, but {self._what_is_missing()}")
            await asyncio.sleep(
                pause
            )  # The store's own wait cannot be cancelled, and it may have no host yet.
            pause = min(1.2 * pause, _LONGEST_PAUSE)
        if self._me.world_size is not None:
            await self.close()
            self._check(members)
        return members

    async def attend(self) -> list[Member] | None:
        """Makes sure that this member is on the member list, even of a store that has been replaced."""
        await self._step(self._attend)
        return self._found

    async def strike(self, member: Member) -> None:
        await self._step(lambda: self._member_list.strike(member.id) if self._member_list else None)

    async def close(self) -> None:
        self._closed = True
        await self._step(self._drop_store)

    async def _step(self, work: Callable[[], object]) -> None:
        def run() -> None:
            with self._lock:
                try:
                    work()
                except dist.DistError as error:
                    if self._member_list is None or self._place.address.path:
                        raise Disconnected(f"cannot use the store at {self._place}: {error}") from None
                    self._member_list = self._found = None  # Its host has gone, and may come back.

        await in_thread(run)

    def _attend(self) -> None:
        if self._member_list is None and not self._closed and (opened := self._place.open()):
            self._member_list = MemberList(*opened, self._me, self._trust)
        if (member_list := self._member_list) is not None:
            member_list.enter()
            self._found = member_list.formed if self._me.world_size else list(member_list.present.values())

    def _drop_store(self) -> None:
        member_list, self._member_list = self._member_list, None
        if member_list is not None:
            member_list.close()

    def _what_is_missing(self) -> str:
        if self._member_list is None:
            return f"no store answers at {self._place}; rank 0 hosts it"
        ranks = {member.rank for member in list(self._member_list.present.values())}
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
