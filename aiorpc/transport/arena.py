"""The sender's half of the shared-memory lane: one file, handed out in blocks."""

from __future__ import annotations

import bisect
import functools
import threading

from aiorpc.codec import Buffer
from aiorpc.transport.memfd import Mapping
from aiorpc.transport.pools import PAGE, FreeList, size_class

# Discarding pages takes time, and the loop does it, so it is done in slices.
_DISCARD_SLICE = 8 << 20


class Arena:
    """Allocates blocks. Each is cold (no pages), warm (spare, with pages), being filled, or lent."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping
        self._lock = threading.Lock()
        self._cold = [(0, mapping.size // PAGE * PAGE)]  # Sorted offsets and sizes.
        self._cooling: list[tuple[int, int]] = []
        self._warm: FreeList[int] = FreeList()
        self._lent: dict[int, int] = {}

    def allocate(self, size: int) -> Buffer | None:
        """A block of the file, or None if there is no room. Any thread may call it."""
        rounded = size_class(size)
        offset = self._warm.take(rounded)
        if offset is None and rounded <= self._mapping.size:
            offset = self._carve(rounded)
            if offset is None and (self._warm.spare_bytes or self._cooling):
                self.tick(everything=True)
                while self.cool():
                    pass
                offset = self._carve(rounded)
        if offset is None:
            return None
        recycle = functools.partial(self._warm.put, rounded, offset)
        return Buffer(self._mapping.address + offset, size, self._mapping, recycle, block=offset)

    def lend(self, buffer: Buffer) -> int:
        """Gives a block to the receiver until `take_back`, and returns its offset."""
        assert buffer.block is not None
        buffer.recycle = None
        self._lent[buffer.block] = size_class(buffer.size)
        return buffer.block

    def owns(self, buffer: Buffer) -> bool:
        return buffer.block is not None and buffer.owner is self._mapping

    def take_back(self, offset: int) -> None:
        size = self._lent.pop(offset, None)
        if size is not None:
            self._warm.put(size, offset)

    def tick(self, *, everything: bool = False) -> None:
        idle = self._warm.take_idle(everything=everything)
        with self._lock:
            self._cooling += [(offset, size) for size, offset in idle]

    def cool(self) -> bool:
        """Gives one slice of idle memory back. Returns whether more is waiting."""
        with self._lock:
            if not self._cooling:
                return False
            offset, size = self._cooling.pop()
            if size > _DISCARD_SLICE:
                self._cooling.append((offset + _DISCARD_SLICE, size - _DISCARD_SLICE))
                size = _DISCARD_SLICE
            self._mapping.discard(offset, size)
            self._add_cold(offset, size)
            return bool(self._cooling)

    def _carve(self, size: int) -> int | None:
        with self._lock:
            for index, (offset, available) in enumerate(self._cold):
                if available >= size:
                    self._cold[index : index + 1] = [(offset + size, available - size)] * (available > size)
                    return offset
        return None

    def _add_cold(self, offset: int, size: int) -> None:
        cold = self._cold
        first = last = bisect.bisect(cold, (offset, size))
        if last < len(cold) and cold[last][0] == offset + size:
            size += cold[last][1]
            last += 1
        if first and sum(cold[first - 1]) == offset:
            first -= 1
            offset, size = cold[first][0], size + cold[first][1]
        cold[first:last] = [(offset, size)]
