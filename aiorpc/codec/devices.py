"""Copies between host memory and a device's. A device's `data_ptr()` may be a handle, so torch makes them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aiorpc.codec.memory import Buffer
from aiorpc.codec.specs import span_of
from aiorpc.lazy import torch, torch_private

# Pinned memory cannot be swapped out, and torch keeps what it has pinned. So data passes through in pieces.
_STAGING_BYTES = 8 << 20
_STAGED_FROM = 64 << 10


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the bytes from the tensor's first element to its last."""
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


class Download:
    """A copy of bytes on a device into a buffer, which any thread can make."""

    __slots__ = ("_queued", "_source", "_target")

    def __init__(self, source: torch.Tensor, buffer: Buffer, offset: int) -> None:
        self._source = source
        self._target = np.asarray(buffer)[offset : offset + len(source)]
        self._queued: torch.Event | None = None

    def put_off(self, *, snapshot: bool) -> bool:
        """Readies it for another thread, without waiting for the device. False if that cannot be done."""
        device = self._source.device
        if not _is_accelerator(device):
            return False
        if snapshot:
            try:
                self._source = self._source.clone()
            except torch.OutOfMemoryError:
                return False
        self._queued = torch.accelerator.current_stream(device).record_event()
        return True

    def run(self) -> None:
        if self._queued is not None:
            self._queued.synchronize()  # The other thread has a stream of its own.
        _copy(torch.from_numpy(self._target), self._source, self._source.device)


def upload(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of bytes in host memory, on `device`."""
    copy = torch.empty_like(data, device=device)
    _copy(copy, data, device)
    return copy


def _copy(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
    # MPS shares the host's memory, and has nothing to gain.
    if len(source) < _STAGED_FROM or device.type == "mps" or not _is_accelerator(device):
        target.copy_(source)
        return
    with torch_private.on_device(device.index):  # Pinning would otherwise start up device 0.
        staging = torch.empty(
            min(len(source), _STAGING_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True
        )
    for piece in _pieces(len(source)):
        target[piece].copy_(staging[: piece.stop - piece.start].copy_(source[piece]))


def _pieces(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _STAGING_BYTES, size)) for start in range(0, size, _STAGING_BYTES))


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch_private.accelerator()
    return accelerator is not None and accelerator.type == device.type
