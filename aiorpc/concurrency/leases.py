"""A lock that a thread holds only while it computes. `executor.blocking` gives it up for each wait."""

from __future__ import annotations

import threading
from typing import Protocol


class Lease(Protocol):
    def acquire(self) -> None: ...

    def release(self) -> None: ...


class _ThreadState(threading.local):
    lease: Lease | None = None


this_thread = _ThreadState()
