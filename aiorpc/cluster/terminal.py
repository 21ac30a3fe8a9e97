"""Has `breakpoint()` on a spawned worker read from its parent's terminal."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import inspect
import os
import sys
from typing import Any


def lend(parent: int, worker: str, *, has_terminal: bool) -> None:
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = functools.partial(_break, parent, worker) if has_terminal else _refuse


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("breakpoint() on a worker needs a script in a terminal; its caller's output is none")


class _Keyboard:
    """Takes no more than a line, since the rest is for the parent or the next breakpoint."""

    def __init__(self, parent: int) -> None:
        path = f"/proc/{parent}/fd/0" if sys.platform == "linux" else "/dev/tty"
        self.fd = os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)  # A pipe may have no writer left.
        os.set_blocking(self.fd, True)

    def __del__(self, close: Any = os.close) -> None:
        if hasattr(self, "fd"):
            close(self.fd)

    def readline(self) -> str:
        with open(self.fd, "rb", buffering=0, closefd=False) as file:
            return file.readline().decode(errors="replace")


def _break(parent: int, worker: str, *, header: str | None = None) -> None:
    import pdb  # Few workers need it, and it is slow to import.

    keyboard: Any = _Keyboard(parent)

    class Debugger(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            """One at a time, among all workers and threads."""
            with contextlib.suppress(OSError):
                fcntl.flock(keyboard.fd, fcntl.LOCK_EX)
            try:
                super().interaction(*args)
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(keyboard.fd, fcntl.LOCK_UN)

    debugger = Debugger(stdin=keyboard, stdout=sys.stdout, nosigint=True)
    debugger.prompt = f"({worker} Pdb) "
    if header is not None:
        debugger.message(header)
    debugger.set_trace(inspect.currentframe().f_back)  # type: ignore[union-attr]
