"""Bounds how many calls of one exposed name run and wait."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

from aiorpc.concurrency.future import Future, finished, resolve
from aiorpc.errors import Overloaded


class Capacity(NamedTuple):
    running: int
    waiting: float
    in_words: str


class Gate:
    """On the loop. Calls enter in the order in which they came."""

    def __init__(self, name: str, capacity: Capacity) -> None:
        self._name, self._capacity = name, capacity
        self.last_passage: Future[None] = finished(None)  # See `Guard._pass_gate`.
        self._running = 0
        self._waiting: OrderedDict[Future[None], None] = OrderedDict()

    def check_room(self) -> None:
        if self._running >= self._capacity.running and len(self._waiting) >= self._capacity.waiting:
            raise Overloaded(f"{self._name!r} has too many calls ({self._capacity.in_words})")

    async def enter(self) -> None:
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
                self.leave()
            raise

    def leave(self) -> None:
        while self._waiting:
            if resolve(self._waiting.popitem(last=False)[0]):
                return
        self._running -= 1
