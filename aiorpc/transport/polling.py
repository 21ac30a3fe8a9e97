"""Keeps the event loop awake for a moment when an answer is likely to come within it.

A core that goes idle is slow to wake and comes back with cold caches, which can double the time of a small
call. So after a write the loop polls instead of sleeping, but only on a connection whose last answer came
quickly: an idle worker, or a client of slow handlers, burns nothing.
"""

from __future__ import annotations

import contextvars
import ctypes
import sys
import weakref
from time import monotonic

from aiorpc.loops import LoopQueue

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

    __slots__ = ("_is_brisk", "_seconds", "_spinner", "_written")

    def __init__(self, home: LoopQueue, seconds: float) -> None:
        self._spinner = _spinners.setdefault(home, _Spinner(home))
        self._seconds = seconds
        self._written = 0.0
        self._is_brisk = False

    def on_write(self) -> None:
        self._written = now = monotonic()
        if self._is_brisk:
            self._is_brisk = False
            self._spinner.spin_until(now + self._seconds)

    def on_read(self) -> None:
        # Twice the time, since answers are slower while the loop sleeps.
        self._is_brisk = monotonic() - self._written < 2 * self._seconds
