"""Puts fetched tensors into temporary files once they pass a budget, so that saving needs no room."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref

import torch

_BUDGET_BYTES = 48 << 20
_LEAST_FILE_BYTES = 256 << 10

_lock = threading.RLock()
_in_memory = 0


def kept(values: torch.Tensor) -> torch.Tensor:
    """The same values, for one who may hold many such."""
    if type(values) is not torch.Tensor or values.layout is not torch.strided or not values.is_cpu:
        return values
    size = values.nbytes
    if _in_memory + size > _BUDGET_BYTES and size >= _LEAST_FILE_BYTES and values.is_contiguous():
        # If the disk is full, memory is the better chance.
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(prefix="aiorpc-") as file:
            file.write(values.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, size=values.numel(), dtype=values.dtype).view(values.shape)
    _count(size)
    weakref.finalize(values.untyped_storage(), _count, -size)
    return values


def _count(size: int) -> None:
    global _in_memory
    with _lock:
        _in_memory += size
