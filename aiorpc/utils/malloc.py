"""Keeps glibc's allocator from making a worker's memory creep, or its training fault pages in anew.

glibc gives each thread a heap of its own (an "arena"), up to eight for each core. Handlers' tensors come and
go on many threads, and a heap shrinks only from its end, so a worker grows towards the sum of their peaks.
`malloc_trim` does not help: under load, the pages that it gives back are soon touched again.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from typing import Any

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_HEAP_BYTES = 64 << 20  # Of each piece of a thread's heap.
_USUAL_PAD = 128 << 10


def limit_to_one_for_each_core() -> None:
    """Call it before users' code runs: with its tenth heap, glibc fixes the limit for good."""
    if platform.libc_ver()[0] != "glibc" or "arena_max" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    # Passed on, because glibc misses the variable if a program sets it for itself.
    chosen = os.environ.get("MALLOC_ARENA_MAX", "")
    # Not the affinity mask, which OpenMP may have narrowed to one core for this thread.
    cores = os.cpu_count() or 1
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, (chosen.isdecimal() and int(chosen)) or max(cores, 2))


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """For a block that frees and allocates the same tensors many times, as a pipeline's stage does."""
    if (set_option := _tunable()) is not None:
        set_option(_M_TOP_PAD, _HEAP_BYTES)
    try:
        yield
    finally:
        if set_option is not None:
            set_option(_M_TOP_PAD, _USUAL_PAD)


@functools.cache
def _tunable() -> Any:
    """`mallopt`, unless this is not glibc or the user has tuned it."""
    chosen = {name for name in os.environ if name.startswith("MALLOC_") or name == "GLIBC_TUNABLES"}
    if platform.libc_ver()[0] != "glibc" or chosen - {"MALLOC_ARENA_MAX"}:
        return None
    set_option = ctypes.CDLL(None).mallopt
    # Any setting stops glibc from adapting these two, so they get the values that it would end at.
    set_option(_M_MMAP_THRESHOLD, _HEAP_BYTES // 2)
    set_option(_M_TRIM_THRESHOLD, _HEAP_BYTES)
    return set_option
