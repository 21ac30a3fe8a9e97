"""Keeps the event loop awake for a moment when an answer is likely to come within it.

A core that goes idle is slow to wake and comes back with cold caches, which can double the time of a small
call. So after a write the loop polls instead of sleeping, but only on a connection whose last answers all
came quickly: an idle worker, or a client of slow handlers, burns nothing.
"""

from __future__ import annotations

import contextvars
import ctypes
import sys
import weakref
from time import monotonic

from aiorpc.loops import LoopQueue

_STREAK = 8

# Through ctypes, which lets go of the GIL meanwhile; `os.sched_yield` does not in every Python.
_yield_core = ctypes.CDLL(None).sched_yield if sys.platform != "win32" else lambda: None


class _Spinner:
    """One for each loop, however many connections it has."""

    def __init__(self, home: LoopQueue) -> None:
        self._call_soon = home.loop.call_soon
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


_spinners: weakref.WeakValueDictionary[LoopQueue, _Spinner] = weakref.WeakValueDictionary()


class Polling:
    """For one connection. Only its loop calls the methods."""

    __slots__ = ("_answered", "_seconds", "_spinner", "_streak", "_written")

    def __init__(self, home: LoopQueue, seconds: float) -> None:
        self._spinner = _spinners.setdefault(home, _Spinner(home))
        self._seconds = seconds
        self._written = 0.0
        self._answered = False
        self._streak = 0  # Quick answers in a row.

    def on_write(self) -> None:
        self._written = now = monotonic()
        if self._answered and self._streak >= _STREAK:
            self._spinner.spin_until(now + self._seconds)
        self._answered = False

    def on_read(self) -> None:
        if not self._answered:
            self._answered = True
            # Twice the time, since answers are slower while the loop sleeps.
            self._streak = self._streak + 1 if monotonic() - self._written < 2 * self._seconds else 0
