"""Reuse of large buffers. Filling fresh pages costs several times as much as filling used ones."""

from __future__ import annotations

import functools
import mmap
import threading
from collections import deque
from typing import Generic, TypeVar

from aiorpc.codec import Buffer

T = TypeVar("T")

PAGE = mmap.PAGESIZE  # Discarding part of a page would wipe the neighbouring block.
_MAX_PRIVATE_BYTES = 512 << 20
_IDLE_TICKS = 2


def size_class(size: int) -> int:
    """Rounds up by at most an eighth, and to whole pages."""
    step = max(1 << max(size.bit_length() - 4, 0), PAGE)
    return max(-(-size // step), 1) * step


class FreeList(Generic[T]):
    """Spare blocks by size class. `put` takes no lock, so finalizers can call it."""

    def __init__(self) -> None:
        self._returned: deque[tuple[int, T]] = deque()
        self._spare: dict[int, deque[tuple[int, T]]] = {}
        self._lock = threading.Lock()
        self._tick = 0
        self.spare_bytes = 0

    def put(self, size: int, block: T) -> None:
        self._returned.append((size, block))

    def put_within(self, size: int, block: T, limit: int) -> None:
        """Keeps the block unless the list is full. It never waits for the lock, which its thread may hold."""
        if self._lock.acquire(blocking=False):
            try:
                self._sort_returned()
            finally:
                self._lock.release()
        if self.spare_bytes + size <= limit:
            self.put(size, block)

    def take(self, size: int) -> T | None:
        with self._lock:
            self._sort_returned()
            spare = self._spare.get(size)
            if not spare:
                return None
            self.spare_bytes -= size
            return spare.pop()[1]

    def take_idle(self, *, everything: bool = False) -> list[tuple[int, T]]:
        """Counts one tick, and removes what has lain unused for a few."""
        idle = []
        with self._lock:
            self._sort_returned()
            self._tick += 1
            for size, spare in self._spare.items():
                while spare and (everything or spare[0][0] + _IDLE_TICKS < self._tick):
                    idle.append((size, spare.popleft()[1]))
                    self.spare_bytes -= size
        return idle

    def _sort_returned(self) -> None:
        while self._returned:
            size, block = self._returned.popleft()
            self._spare.setdefault(size, deque()).append((self._tick, block))
            self.spare_bytes += size


class PrivatePool:
    """This process's own memory, for one connection."""

    def __init__(self) -> None:
        self._free: FreeList[Buffer] = FreeList()
        self._closed = False

    def allocate(self, size: int) -> Buffer:
        rounded = size_class(size)
        if not PAGE <= size <= _MAX_PRIVATE_BYTES:
            return Buffer.allocate(size)
        block = self._free.take(rounded) or Buffer.allocate(rounded)
        return Buffer(block.address, size, block, functools.partial(self._recycle, block))

    def _recycle(self, block: Buffer) -> None:
        if not self._closed:
            self._free.put_within(block.size, block, _MAX_PRIVATE_BYTES)

    def tick(self) -> None:
        self._free.take_idle()

    def close(self) -> None:
        self._closed = True
        self._free.take_idle(everything=True)
