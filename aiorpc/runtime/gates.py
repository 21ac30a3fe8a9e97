"""Bounds how many calls of one exposed name run and wait."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from aiorpc.concurrency.future import Future, resolve
from aiorpc.errors import Overloaded


class Capacity(NamedTuple):
    running: int
    waiting: float
    in_words: str


class Gate:
    """On the loop. Calls enter in the order in which they came."""

    def __init__(self, name: str, capacity: Capacity) -> None:
        self._name, self._capacity = name, capacity
        self.turns: dict[Hashable, Future[None]] = {}  # For the guards.
        self.tokens: set[bytes] = set()  # Of the calls inside. Their own nested calls go round the gate.
        self._running = 0
        self._waiting: OrderedDict[Future[None], None] = OrderedDict()

    def check_room(self) -> None:
        if self._running >= self._capacity.running and len(self._waiting) >= self._capacity.waiting:
            raise Overloaded(f"{self._name!r} has too many calls ({self._capacity.in_words})")

    async def enter(self) -> bytes:
        await self._wait_for_place()
        self.tokens.add(token := os.urandom(16))
        return token

    async def _wait_for_place(self) -> None:
        self.check_room()
        if self._running < self._capacity.running:
            self._running += 1
            return
        self._waiting[turn := Future[None]()] = None
        try:
            await turn
        except BaseException:
            self._waiting.pop(turn, None)
            if not turn.cancelled():  # It had just been given the place.
                self._pass_place_on()
            raise

    def leave(self, token: bytes) -> None:
        self.tokens.discard(token)
        self._pass_place_on()

    def _pass_place_on(self) -> None:
        while self._waiting:
            if resolve(self._waiting.popitem(last=False)[0]):
                return
        self._running -= 1
