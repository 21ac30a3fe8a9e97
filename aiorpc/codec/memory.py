"""Raw memory. Callers check their bounds; nothing here does."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiorpc.lazy import torch

# The whole address space as one memoryview. A slice of it copies a small tensor ten times faster than
# anything that goes through torch or ctypes.
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

# In NumPy's C interface, an array's first field is its address. Python's way to it is far slower.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS = MEMORY[: len(MEMORY) // _WORD * _WORD].cast("P")
_DATA_AT = object.__basicsize__ // _WORD

ALIGNMENT = 64
_RELEASE_GIL_FROM = 1 << 20


def copy(destination: int, source: int, size: int) -> None:
    if size >= _RELEASE_GIL_FROM:
        ctypes.memmove(destination, source, size)
    else:
        MEMORY[destination : destination + size] = MEMORY[source : source + size]


def address_of(array: np.ndarray) -> int:
    return _WORDS[id(array) // _WORD + _DATA_AT]


def addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    ids = np.fromiter(map(id, arrays), np.intp, len(arrays))
    return np.fromiter(map(_WORDS.__getitem__, (ids // _WORD + _DATA_AT).tolist()), np.intp, len(arrays))


class Buffer:
    """A run of bytes that stays valid while this object lives.

    `owner` is whatever keeps the memory alive. `recycle`, if set, is called when the last user is gone,
    on any thread and possibly inside the garbage collector.
    """

    __slots__ = ("address", "block", "borrowed", "owner", "recycle", "size")

    def __init__(
        self,
        address: int,
        size: int,
        owner: object,
        recycle: Callable[[], object] | None = None,
        *,
        block: int | None = None,
        borrowed: bool = False,
    ) -> None:
        self.address = address
        self.size = size
        self.owner = owner
        self.recycle = recycle
        self.block = block  # The offset, if this lies in the sender's shared memory.
        self.borrowed = borrowed  # Someone else's memory, which a lane may copy but not hand over.

    def __del__(self) -> None:
        if self.recycle is not None:
            self.recycle()

    @staticmethod
    def allocate(size: int) -> Buffer:
        array = np.empty(size + ALIGNMENT, np.uint8)
        return Buffer(-(-address_of(array) // ALIGNMENT) * ALIGNMENT, size, array)

    @staticmethod
    def of_bytes(data: bytes) -> Buffer:
        return Buffer(address_of(np.frombuffer(data, np.uint8)), len(data), data, borrowed=True)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"data": (self.address, False), "shape": (self.size,), "typestr": "|u1", "version": 3}

    def view(self) -> memoryview:
        """Valid only while the buffer lives."""
        return MEMORY[self.address : self.address + self.size]

    def storage(self) -> torch.UntypedStorage:
        """A storage on this very memory, which keeps the buffer alive."""
        return torch.from_numpy(np.asarray(self)).untyped_storage()
