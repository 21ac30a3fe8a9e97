"""Keeps updates of parameters apart from the threads that compute with them.

A thread that reads gives way while it waits for a call. A handler has to start reading before it touches a
parameter, since torch objects to a change in the very act of saving one. But it may never touch any, and
block on something else for good. So its claim lapses unless it is confirmed.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from aiorpc import leases
from aiorpc.executor import blocking

_LAPSE_SECONDS = 1.0

_changed = threading.Condition(threading.Lock())
_readers: dict[_Reader, float] = {}  # When each one's claim lapses.
_waiting: dict[object, float] = {}  # Until when new readers let each update go first.
_updating = False


class _Reader:
    def __init__(self, *, tentative: bool) -> None:
        self._seconds = _LAPSE_SECONDS if tentative else math.inf

    def acquire(self) -> None:
        with _changed:
            # Not for ever: the update may be waiting for a reader that is waiting for this one.
            while _waiting and (left := max(_waiting.values()) - time.monotonic()) > 0:
                _changed.wait(left)
            self._claim(self._seconds)

    def confirm(self) -> None:
        if _readers.get(self) != math.inf:
            with _changed:
                self._claim(math.inf)

    def release(self) -> None:
        with _changed:
            del _readers[self]
            if _waiting:
                _changed.notify_all()

    def _claim(self, seconds: float) -> None:
        while _updating:
            _changed.wait()
        _readers[self] = time.monotonic() + seconds


@contextlib.contextmanager
def reading(*, tentative: bool = False) -> Iterator[None]:
    """Holds updates off. A tentative reader does so only briefly, until it calls `confirm`."""
    with _not_reading():
        reader = _Reader(tentative=tentative)
        reader.acquire()
        leases.this_thread.lease = reader
        try:
            yield
        finally:
            leases.this_thread.lease = None
            reader.release()


def confirm() -> None:
    reader = leases.this_thread.lease
    if isinstance(reader, _Reader):
        reader.confirm()


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """Runs the block while no other thread reads or updates."""
    global _updating
    with _not_reading():
        with _changed:
            is_free = not _updating and not _readers
            _updating |= is_free
        if not is_free:
            with blocking():
                _wait_to_update()
        try:
            yield
        finally:
            with _changed:
                _updating = False
                _changed.notify_all()


def _wait_to_update() -> None:
    global _updating
    ticket = object()
    with _changed:
        _waiting[ticket] = time.monotonic() + 2 * _LAPSE_SECONDS
        try:
            while (left := max(_readers.values(), default=0) - time.monotonic()) > 0 or _updating:
                _changed.wait(left if 0 < left < math.inf else None)
        finally:
            del _waiting[ticket]
        _updating = True


@contextlib.contextmanager
def _not_reading() -> Iterator[None]:
    outer, leases.this_thread.lease = leases.this_thread.lease, None
    if outer is not None:
        outer.release()
    try:
        yield
    finally:
        if outer is not None:
            outer.acquire()
        leases.this_thread.lease = outer
