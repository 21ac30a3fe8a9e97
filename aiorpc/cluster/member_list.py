"""Who is in a group, kept as a log in torch's store. Every method blocks.

The log's entries are arrivals and departures under consecutive keys. An entry is written with
compare-and-set, so its writer has read all before it, and every reader replays the same history. When
`world_size` members are present they form a group, and the next arrival starts a new one; that is how a
store serves a second join or a restarted job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time

import torch.distributed as dist

from aiorpc.cluster.trust import Member, Trust
from aiorpc.errors import ProtocolError

_READ_SECONDS = 10.0
_PREFIX = "aiorpc/0"  # The same after a restart, since torchrun's nodes each count those by themselves.


class MemberList:
    def __init__(self, store: dist.Store, is_host: bool, me: Member, trust: Trust) -> None:
        self.present: dict[str, Member] = {}
        self.formed: list[Member] | None = None  # The group of fixed size that `me` is in.
        self._latest_formed: list[Member] = []
        self._store: dist.Store | None = store
        self._is_host = is_host
        self._me = me
        self._trust = trust
        self._length = 0

    def enter(self) -> None:
        self.read()
        alive: set[str] = set()
        while self._me.id not in self.present and self.formed is None:
            suspects = [each for each in self.present.values() if each.id not in alive and self._minds(each)]
            for other in suspects:
                if other.is_gone(self._me):
                    self.strike(other.id)
                else:
                    alive.add(other.id)
            if not suspects:
                self._check_entry()
                self._append({"arrives": dataclasses.asdict(self._me)})

    def strike(self, member_id: str) -> None:
        while member_id in self.present:
            self._append({"leaves": member_id})

    def read(self) -> None:
        store = self._store
        while store is not None and store.check([self._next_key]):
            self._apply(store.get(self._next_key))

    def close(self) -> None:
        """Takes `me` off the member list, unless its group has formed, and lets go of the store."""
        with contextlib.suppress(dist.DistError, OSError, ProtocolError):
            self.strike(self._me.id)
            if self.formed is not None and self._store is not None:
                # The store ends with its host, which therefore stays until all have read the member list.
                key, deadline = f"{_PREFIX}/read/{self.formed[0].id}", time.monotonic() + _READ_SECONDS
                readers = self._store.add(key, 1)
                while self._is_host and readers < len(self.formed) and time.monotonic() < deadline:
                    time.sleep(0.005)
                    readers = self._store.add(key, 0)
        self._store = None

    def _minds(self, other: Member) -> bool:
        """Whether it matters if `other` is what a crashed process left behind."""
        me = self._me
        if me.world_size is not None and len(self.present) + 1 >= me.world_size:
            return True
        return bool(me.clash_with(other) or self._trust.objection(me, other) or self._differs(other))

    def _differs(self, other: Member) -> bool:
        return other.world_size != self._me.world_size

    def _check_entry(self) -> None:
        me = self._me
        others = list(self.present.values())
        if me.world_size is None and not others and self._is_late_for(self._latest_formed):
            others = self._latest_formed[:1]
        for other in others:
            if self._differs(other):
                raise RuntimeError(
                    f"{me.name} has world_size={me.world_size}, but {other.name} has {other.world_size}"
                )
            # A group of fixed size is checked once it has formed, so that all its members learn why it fails.
            if me.world_size is None:
                if clash := me.clash_with(other):
                    raise RuntimeError(clash)
                if objection := self._trust.objection(me, other):
                    raise objection

    def _is_late_for(self, fixed: list[Member]) -> bool:
        """A latecomer to a group of fixed size would be alone in an open one, and never learn why."""
        return bool(fixed) and ((self._me.rank or 0) >= len(fixed) or not fixed[0].is_gone(self._me))

    @property
    def _next_key(self) -> str:
        return f"{_PREFIX}/{self._length}"

    def _append(self, entry: dict[str, object]) -> None:
        """Writes `entry` or, if another writer took the key, reads that one's."""
        assert self._store is not None
        self._apply(self._store.compare_set(self._next_key, "", json.dumps(entry)))

    def _apply(self, text: bytes) -> None:
        try:
            entry = json.loads(text)
            member = Member(**entry["arrives"]) if "arrives" in entry else None
            if member is None:
                self.present.pop(entry["leaves"], None)
        except (ValueError, TypeError, KeyError):
            raise ProtocolError(f"the store's key {self._next_key} is not part of a member list") from None
        self._length += 1
        if member is not None:
            self.present[member.id] = member
            if len(self.present) == member.world_size:
                self._latest_formed = list(self.present.values())
                if self._me.id in self.present:
                    self.formed = self._latest_formed
                self.present = {}
