"""Keeps updates of parameters apart from the threads that compute with them.

A thread that reads gives way while it waits for a call. A handler has to start reading before it touches a
parameter, since torch objects to a change in the very act of saving one. But it may never touch any, and
block on something else for good. So its claim lapses, unless it is confirmed or is in a module's forward.
"""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from aiorpc._torch import frames
from aiorpc.concurrency import leases
from aiorpc.concurrency.executor import blocking

_LAPSE_SECONDS = 1.0

_lock = threading.Lock()
_changed = threading.Condition(_lock)
_readers: dict[reading, float] = {}  # When each one's claim lapses.
_waiting: dict[object, float] = {}  # Until when new readers let each update go first.
_updating = False


class reading:
    """Holds updates off. A tentative reader does so only briefly, until it calls `confirm`.

    One that `lingers` goes on after a block that has not raised, until any thread calls `release`. The block
    also runs `inside` that context manager.
    """

    def __init__(self, *, tentative: bool = False, lingers: bool = False, inside: Any = None) -> None:
        self._seconds = _LAPSE_SECONDS if tentative else math.inf
        self._lingers, self._inside = lingers, inside
        self.thread = threading.get_ident()

    def __enter__(self) -> None:
        if self._inside is not None:
            self._inside.__enter__()
        self._outer = leases.this_thread.lease
        if self._outer is not None:
            self._outer.release()
        self.acquire()
        leases.this_thread.lease = self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._inside is not None:
            self._inside.__exit__()
        if self._lingers and error_type is None:
            with _lock:
                _readers[self] = math.inf
        else:
            self.release()
        leases.this_thread.lease = self._outer
        if self._outer is not None:
            self._outer.acquire()

    def acquire(self) -> None:
        with _lock:
            # Not for ever: the update may be waiting for a reader that is waiting for this one.
            while _waiting and (left := max(_waiting.values()) - time.monotonic()) > 0:
                _changed.wait(left)
            while _updating:
                _changed.wait()
            _readers[self] = time.monotonic() + self._seconds

    def confirm(self) -> None:
        if _readers.get(self) != math.inf:
            with _lock:
                while _updating:
                    _changed.wait()
                _readers[self] = math.inf

    def release(self) -> None:
        with _lock:
            _readers.pop(self, None)
            if _waiting:
                _changed.notify_all()


def confirm() -> None:
    reader = leases.this_thread.lease
    if isinstance(reader, reading):
        reader.confirm()


class updating:
    """Runs the block while no other thread reads or updates."""

    def __enter__(self) -> None:
        global _updating
        self._outer, leases.this_thread.lease = leases.this_thread.lease, None
        if self._outer is not None:
            self._outer.release()
        with _lock:
            is_free = not _updating and not _readers
            _updating |= is_free
        try:
            if not is_free:
                with blocking():
                    _wait_to_update()
        except BaseException:
            self._read_again()
            raise

    def __exit__(self, *_: object) -> None:
        global _updating
        with _lock:
            _updating = False
            _changed.notify_all()
        self._read_again()

    def _read_again(self) -> None:
        if self._outer is not None:
            self._outer.acquire()
        leases.this_thread.lease = self._outer


def _seconds_claimed() -> float:
    left = max(_readers.values(), default=0) - time.monotonic()
    if left > 0 or not _readers:
        return left
    # Without gradients nothing is saved, and so nothing confirms a claim.
    return _LAPSE_SECONDS * any(frames.is_in_forward(each.thread) for each in _readers)


def _wait_to_update() -> None:
    global _updating
    ticket = object()
    with _lock:
        _waiting[ticket] = time.monotonic() + 2 * _LAPSE_SECONDS
        try:
            while (left := _seconds_claimed()) > 0 or _updating:
                _changed.wait(left if 0 < left < math.inf else None)
        finally:
            del _waiting[ticket]
        _updating = True
