"""Storages on foreign memory that can be resized, as torch's own can.

torch can grow any storage that has an allocator and a flag set, and then lets go of the old memory. Python
has no setter for either, so their places in the C++ object are found by comparing storages that differ there.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np
import torch

_WORD = ctypes.sizeof(ctypes.c_void_p)
_COUNTS_END = 3 * _WORD  # The virtual table and the reference counts come first.
_ALLOCATOR_WITHIN = 3  # Words after the flag.
_FLAG_WITHIN = 10 * _WORD


def resizable(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Returns a storage from `torch.from_numpy`, made resizable. With an unknown layout it returns a copy."""
    if (layout := _layout()) is None:
        return storage.clone()
    flag_at, allocator_at, allocator = layout
    ctypes.c_size_t.from_address(storage._cdata + allocator_at).value = allocator
    ctypes.c_bool.from_address(storage._cdata + flag_at).value = True
    return storage


@functools.cache
def _layout() -> tuple[int, int, int] | None:
    """Finds the offsets of the flag and of the allocator, and the address of the CPU's allocator."""
    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    own, foreign = tensor.untyped_storage(), torch.from_numpy(np.empty(1, np.uint8)).untyped_storage()
    before = ctypes.string_at(own._cdata, _FLAG_WITHIN)
    tensor.numpy()  # This clears the flag.
    after = ctypes.string_at(own._cdata, _FLAG_WITHIN)
    flags = [at for at in range(_COUNTS_END, _FLAG_WITHIN) if (before[at], after[at]) == (1, 0)]
    if len(flags) != 1 or own.resizable():
        return None
    for word in range(1, _ALLOCATOR_WITHIN + 1):
        at = (flags[0] // _WORD + word) * _WORD
        ours, theirs = (ctypes.c_size_t.from_address(each._cdata + at).value for each in (own, foreign))
        if ours:  # The first pointer after the flags.
            return None if theirs or ours % _WORD else (flags[0], at, ours)
    return None
