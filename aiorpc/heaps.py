"""Keeps glibc's allocator from making a worker's memory creep.

glibc gives each thread a heap of its own (an "arena"), up to eight for each core. Handlers' tensors come and
go on many threads, and a heap shrinks only from its end, so a worker grows towards the sum of all their peaks.
`malloc_trim` does not help: under load, the pages that it gives back are soon touched again.
"""

from __future__ import annotations

import ctypes
import os
import platform

_M_ARENA_MAX = -8


def limit_to_one_for_each_core() -> None:
    """Too late once the process has more than eight heaps, since glibc has then fixed its own limit."""
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if not is_chosen and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(len(os.sched_getaffinity(0)), 2))
