"""Keeps the event loop awake for a moment when an answer is likely to come within it.

A core that goes idle is slow to wake and comes back with cold caches, which can double the time of a small
call. So after a write the loop polls instead of sleeping, but only while calls follow each other back to
back. An idle worker, a client of slow handlers and a steady trickle of calls burn nothing.
"""

from __future__ import annotations

import contextvars
import ctypes
import sys
import weakref
from time import monotonic, process_time

from aiorpc.concurrency.loops import Loop

_STREAK = 8
_QUICK_ROUND = 0.75  # Of the time to poll for.
_WAIT_TO_WORK = 1.5  # A slower round counts too if its wait is at most so many times its work.

# Through ctypes, which lets go of the GIL meanwhile; `os.sched_yield` does not in every Python.
_yield_core = ctypes.CDLL(None).sched_yield if sys.platform != "win32" else lambda: None


class _Spinner:
    """Keeps one loop from sleeping. All connections of that loop share it."""

    def __init__(self, loop: Loop) -> None:
        self._call_soon = loop.raw.call_soon
        self._context = contextvars.Context()
        self._until = 0.0

    def spin_until(self, moment: float) -> None:
        if not self._until:
            self._call_soon(self._spin, context=self._context)
        self._until = moment

    def _spin(self) -> None:
        if monotonic() < self._until:
            _yield_core()
            self._call_soon(self._spin, context=self._context)
        else:
            self._until = 0.0


_spinners: weakref.WeakValueDictionary[Loop, _Spinner] = weakref.WeakValueDictionary()


class Polling:
    """Decides for one connection when polling is worthwhile. Only its loop uses it."""

    def __init__(self, loop: Loop, seconds: float) -> None:
        self.awaits_read = seconds > 0  # True until the first read after a write.
        self.has_read = False  # The next write then begins a new round.
        self._spinner = _spinners.setdefault(loop, _Spinner(loop))
        self._seconds = seconds
        self._began = self._waited = self._cpu_at_read = 0.0
        self._streak = 0  # Rounds in a row that were worth polling for.

    def on_read(self) -> None:
        self.awaits_read, self.has_read = False, True
        self._waited, self._cpu_at_read = monotonic() - self._began, process_time()

    def begin_round(self) -> None:
        now = monotonic()
        is_quick = now - self._began < _QUICK_ROUND * self._seconds
        is_cheap = is_quick or self._waited < min(
            self._seconds, _WAIT_TO_WORK * (process_time() - self._cpu_at_read)
        )
        self._streak = self._streak + 1 if is_cheap else 0
        self._began, self.awaits_read, self.has_read = now, True, False
        if self._streak >= _STREAK:
            self._spinner.spin_until(now + self._seconds)
