"""Starts several workers for the price of one import of torch: a fresh process imports it, and forks them.

That process then ends, and its parent adopts the workers. So they are its children like any others.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

# They are read when a device is first used. Any other variable may be read by an import.
DEVICE_VARIABLES = frozenset({"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"})

_SET_ADOPTS, _GET_ADOPTS = 36, 37  # PR_SET_CHILD_SUBREAPER, and its getter.
_adopting = threading.Lock()


def _adopts_orphans() -> int | None:
    """None on a system where no process can."""
    found = ctypes.c_int()
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_GET_ADOPTS, ctypes.byref(found), 0, 0, 0):
        return None
    return found.value


def is_possible() -> bool:
    return _adopts_orphans() is not None


class Template:
    """It sends its workers' ids over the pipe, and ends when it is answered."""

    def __init__(self, process: subprocess.Popen[bytes], pipe: Connection) -> None:
        self.process, self._pipe = process, pipe
        self._lock = threading.Lock()
        self.pids: list[int] = []

    def adopt_workers(self) -> None:
        """Blocks until they have been forked. If it fails, there are no `pids`."""
        with self._lock:
            if self._pipe.closed:
                return
            try:
                pids = self._pipe.recv()
            except (EOFError, OSError):
                pids = []
            with _adopting:  # Only for a moment, or other orphans would become this process's zombies.
                before, prctl = _adopts_orphans(), ctypes.CDLL(None).prctl
                prctl(_SET_ADOPTS, ctypes.c_ulong(1), 0, 0, 0)
                has_ended = self.process.poll() is not None
                with contextlib.suppress(OSError), self._pipe:
                    self._pipe.send(None)
                self.process.wait()
                prctl(_SET_ADOPTS, ctypes.c_ulong(before or 0), 0, 0, 0)
            self.pids = [] if has_ended else pids


class Adopted:
    """One of the workers, with as much of `Popen`'s interface as its `Process` uses."""

    def __init__(self, template: Template, index: int) -> None:
        self._template, self._index = template, index
        self._lock = threading.Lock()  # An id may be another process's as soon as it has been waited for.
        self._exit_code: int | None = None

    @property
    def pid(self) -> int:
        return self._template.pids[self._index] if self._template.pids else self._template.process.pid

    def poll(self) -> int | None:
        return self._exit_code

    def wait(self) -> None:
        self._template.adopt_workers()
        if not self._template.pids:
            self._exit_code = self._template.process.returncode
            return
        try:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with self._lock:
                self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored.
            self._exit_code = 0

    def kill(self) -> None:
        with self._lock:
            if not self._template.pids:
                self._template.process.kill()
            elif self._exit_code is None:
                os.kill(self.pid, signal.SIGKILL)
