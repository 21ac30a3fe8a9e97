"""Keeps glibc's allocator from making a worker's memory creep.

glibc gives each thread a heap of its own (an "arena"), up to eight for each core. Handlers' tensors come and
go on many threads, and a heap shrinks only from its end, so a worker grows towards the sum of their peaks.
`malloc_trim` does not help: under load, the pages that it gives back are soon touched again.
"""

from __future__ import annotations

import ctypes
import os
import platform

_M_ARENA_MAX = -8


def limit_to_one_for_each_core() -> None:
    """Call it before users' code runs: with its tenth heap, glibc fixes the limit for good."""
    if platform.libc_ver()[0] != "glibc" or "arena_max" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    # Passed on, because glibc misses the variable if a program sets it for itself.
    chosen = os.environ.get("MALLOC_ARENA_MAX", "")
    # Not the affinity mask, which OpenMP may have narrowed to one core for this thread.
    cores = os.cpu_count() or 1
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, (chosen.isdecimal() and int(chosen)) or max(cores, 2))
