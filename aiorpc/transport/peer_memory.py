"""The receiver's half of the shared-memory lane: blocks of the sender's file, which tensors use in place."""

from __future__ import annotations

import functools
import os
import select
import weakref
from collections import deque
from collections.abc import Callable

from aiorpc.codec import Buffer
from aiorpc.errors import ProtocolError
from aiorpc.forking import on_fork
from aiorpc.transport.memfd import Mapping
from aiorpc.transport.pools import PAGE


class PeerMemory:
    def __init__(self, mapping: Mapping, give_back: Callable[[int], None]) -> None:
        self._mapping = mapping
        self._give_back: Callable[[int], None] | None = give_back
        self._held: dict[int, int] = {}
        # A forked child shares these pages. Blocks that it may read are not given back while it lives.
        self._children: list[tuple[_Child, frozenset[int]]] = []
        self._postponed: deque[int] = deque()
        _in_use.add(self)

    def take(self, offset: int, size: int) -> Buffer:
        if offset % PAGE or offset + size > self._mapping.size or offset in self._held:
            raise ProtocolError(f"a block of {size} bytes at {offset} is not free in the shared memory")
        self._held[offset] = size
        return Buffer(
            self._mapping.address + offset, size, self._mapping, functools.partial(self._drop, offset)
        )

    def tick(self) -> None:
        for each in self._children.copy():  # Another thread may be forking.
            if not each[0].is_alive():
                self._children.remove(each)
        for _ in range(len(self._postponed)):
            self._drop(self._postponed.popleft())

    def close(self) -> None:
        """Tensors that outlive the connection keep their own pages, and not the whole file's."""
        self._give_back = None
        if not self._held:
            return
        position = 0
        for offset, size in sorted(self._held.copy().items()):
            self._mapping.discard(position, offset - position)
            position = max(position, _whole_pages(offset + size))
        self._mapping.discard(position, self._mapping.size - position)

    def _drop(self, offset: int) -> None:
        if self._children and any(offset in blocks for _, blocks in self._children.copy()):
            self._postponed.append(offset)
            return
        size = self._held.pop(offset)
        give_back = self._give_back
        if give_back is None:
            self._mapping.discard(offset, _whole_pages(size))
        else:
            give_back(offset)


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class _Child:
    """Watches a forked process through a pipe that only it holds open."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        weakref.finalize(self, os.close, self._read_end)

    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self._read_end)
        return not poller.poll(0)


_in_use: weakref.WeakSet[PeerMemory] = weakref.WeakSet()
_forking: list[_Child] = []


def _before_fork() -> None:
    holders = [memory for memory in list(_in_use) if memory._held]
    if holders:
        _forking.append(child := _Child())
        for memory in holders:
            memory._children.append((child, frozenset(memory._held.copy())))


def _after_fork_in_parent() -> None:
    if _forking:
        os.close(_forking.pop().write_end)


on_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forking.clear)
