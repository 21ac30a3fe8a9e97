"""Ends a worker a few seconds after its parent, even if no Python can run because a handler holds the GIL.

The parent alone holds the writing end of a pipe. When that closes, the kernel sends the worker a signal whose
handler is C's `alarm`, which takes the signal's number for seconds. That is the time for an orderly stop.
`PR_SET_PDEATHSIG` would follow the thread that has started the worker, and not its process.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import sys

from aiorpc.utils.forking import on_fork

_SIGNAL = 5  # SIGTRAP, which nothing else sends to a running program.
_F_SETSIG = 10

_held: set[int] = set()


class Lifeline:
    """The parent's side."""

    def __init__(self) -> None:
        self.childs_end, self._own_end = os.pipe()
        _held.add(self._own_end)

    def close(self) -> None:
        """Call it when the worker has ended."""
        if self._own_end in _held:
            _held.remove(self._own_end)
            os.close(self._own_end)


def hang_on(childs_end: int) -> None:
    """The worker's side."""
    os.set_inheritable(childs_end, False)
    # This form resets the handler as it calls it, so that a real trap still ends the process.
    if sys.platform == "linux" and (set_handler := getattr(libc := ctypes.CDLL(None), "sysv_signal", None)):
        import fcntl

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        set_handler(_SIGNAL, libc.alarm)
        fcntl.fcntl(childs_end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(childs_end, _F_SETSIG, _SIGNAL)
        fcntl.fcntl(childs_end, fcntl.F_SETFL, os.O_ASYNC)
        (poller := select.poll()).register(childs_end)
        if poller.poll(0):  # The parent has died already.
            signal.alarm(_SIGNAL)


def _let_go() -> None:
    while _held:
        os.close(_held.pop())


on_fork(after_in_child=_let_go)
