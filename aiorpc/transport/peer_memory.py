"""The receiver's half of the shared-memory lane: blocks of the sender's file, which tensors use in place.

Before a fork, the blocks in use are mapped again as private. Parent and child then each copy a page when they
write to it, as with any other memory. Both still read the file, so a block is kept while a child lives.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import threading
import weakref
from collections import deque
from collections.abc import Callable

from aiorpc.codec import Buffer
from aiorpc.errors import ProtocolError
from aiorpc.transport.memfd import Mapping
from aiorpc.transport.pools import PAGE
from aiorpc.utils.forking import on_fork


class PeerMemory:
    def __init__(self, fd: int, mapping: Mapping, give_back: Callable[[int], None]) -> None:
        self._fd, self._mapping = fd, mapping
        self._close_fd = weakref.finalize(self, os.close, fd)
        self._close_fd.atexit = False
        self._give_back = give_back
        self._after_close: Mapping | None = None  # Pages can be discarded only through a shared mapping.
        self._held: dict[int, int] = {}
        self._private: set[int] = set()
        self._children: list[tuple[_Child, frozenset[int]]] = []  # With the blocks that each may read.
        self._postponed: deque[int] = deque()
        _in_use.add(self)

    def take(self, offset: int, size: int) -> Buffer:
        if offset % PAGE or offset + size > self._mapping.size or offset in self._held:
            raise ProtocolError(f"a block of {size} bytes at {offset} is not free in the shared memory")
        with _lock:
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
        """Lets go of the descriptor, and of all pages but those of tensors that outlive the connection."""
        self._give_back = _keep
        with _lock, contextlib.suppress(OSError):  # Then all stays until the last tensor goes.
            if self._held:
                self._after_close = shared = Mapping(self._fd, self._mapping.size)
                self._make_private()  # For a later fork.
                position = 0
                for offset, size in sorted(self._held.copy().items()):
                    shared.discard(position, offset - position)
                    position = max(position, _whole_pages(offset + size))
                shared.discard(position, shared.size - position)
            self._close_fd()

    def share_with(self, child: _Child) -> None:
        self._children.append((child, frozenset(self._held.copy())))
        self._make_private()

    def _make_private(self) -> None:
        for offset, size in self._held.copy().items():
            # The collector may drop a block at any moment, though never one that a child has.
            if size and offset in self._held and offset not in self._private:
                self._mapping.remap(self._fd, offset, size, is_private=True)
                self._private.add(offset)

    def _drop(self, offset: int) -> None:
        if not _lock.acquire(blocking=False):  # A finalizer's thread may hold a lock that the fork needs.
            self._postponed.append(offset)
            return
        try:
            if self._children and any(offset in blocks for _, blocks in self._children.copy()):
                self._postponed.append(offset)
                return
            size = self._held.pop(offset)
            if self._after_close is not None:
                self._after_close.discard(offset, _whole_pages(size))
                self._mapping.drop_copies(offset, size)
            elif offset in self._private:
                self._private.remove(offset)
                self._mapping.remap(self._fd, offset, size, is_private=False)
        finally:
            _lock.release()
        self._give_back(offset)


def _keep(offset: int) -> None:
    """Takes the place of giving a block back, once the sender has gone."""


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
_lock = threading.RLock()  # Held through a fork.


def _before_fork() -> None:
    _lock.acquire()
    holders = [memory for memory in list(_in_use) if memory._held]
    if holders:
        _forking.append(child := _Child())
        for memory in holders:
            memory.share_with(child)


def _after_fork_in_parent() -> None:
    if _forking:
        os.close(_forking.pop().write_end)
    _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _forking.clear()


on_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
