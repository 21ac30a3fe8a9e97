"""Reads the tensor table. It trusts nothing in it: every row is checked against the bytes that came."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from aiorpc import _torch
from aiorpc.codec import devices, forms
from aiorpc.codec.memory import MEMORY, Buffer
from aiorpc.codec.specs import Spec, parse_row
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded
from aiorpc.v1 import payload_pb2 as pb

_CPU = torch.device("cpu")
_empty_strided = torch.empty_strided


class TableReader:
    __slots__ = ("_buffers", "_copy_allowance", "_first_in", "_options", "marked", "tensors")

    def __init__(self, payload: pb.Payload, buffers: Sequence[Buffer], options: Options) -> None:
        self.tensors: list[torch.Tensor] = []
        self.marked: dict[int, Spec] = {}  # The rows that are parameters or require gradients.
        rows = payload.tensors
        if not rows:
            return
        if len(rows) > options.limits.max_tensors:
            raise LimitExceeded(
                f"the value has {len(rows)} tensors (max_tensors={options.limits.max_tensors})"
            )
        self._options = options
        self._buffers = buffers
        self._first_in: dict[tuple[int, torch.device | None], torch.Tensor] = {}  # Each buffer's first row.
        if buffers:
            number = payload.packed_buffer
            packed = self._buffer(number).view() if number else memoryview(payload.packed)
            self._copy_allowance = len(packed) + sum(buffer.size for buffer in buffers)
        else:
            packed = memoryview(payload.packed)
            self._copy_allowance = len(packed)
        self._read(rows[:], packed)

    def _read(self, rows: list[bytes], packed: memoryview) -> None:
        tensors, position, available = self.tensors, 0, len(packed)
        expanded = 0
        for row in rows:
            spec = parse_row(row)
            dtype, shape, strides, span, excess, buffer, _, requires_grad, role, device, form = spec
            if excess:
                expanded += excess
                self._check_expanded(expanded)
            if device is not None:
                self._check_device(device)
            if form is not None:
                tensor = forms.put_together(spec, [self._part(index) for index in form.parts])
            elif buffer:
                tensor = self._in_buffer(spec)
            else:
                end = position + span
                if end > available:
                    raise ValueError("the packed data is shorter than its tensors")
                tensor = _empty_strided(shape, strides, dtype=dtype, device=_CPU)
                if span:
                    start = tensor.data_ptr()
                    MEMORY[start : start + span] = packed[position:end]
                    position = end
                if device is not None:
                    tensor = _on_storage(_to_device(tensor.untyped_storage(), device), spec, 0)
            if requires_grad or role:
                self.marked[len(tensors)] = spec
            tensors.append(tensor)
        if position != available:
            raise ValueError("the packed data is longer than its tensors")

    def tensor(self, row: int) -> torch.Tensor:
        if not 0 <= row < len(self.tensors):
            raise ValueError(f"the tensor table has no row {row}")
        return self.tensors[row]

    def raw(self, row: int) -> torch.Tensor:
        """A row that stands for bytes."""
        tensor = self.tensor(row)
        if tensor.dtype is not torch.uint8 or not _is_plain(tensor) or tensor.dim() != 1:
            raise ValueError(f"row {row} does not hold bytes")
        return tensor

    def copy_bytes(self, row: int) -> bytes:
        tensor = self.to_copy(self.raw(row))
        start = tensor.data_ptr()
        return bytes(MEMORY[start : start + tensor.nbytes])

    def _part(self, row: int) -> torch.Tensor:
        tensor = self.tensor(row)
        if not _is_plain(tensor):
            raise ValueError(f"row {row} cannot be a part of another")
        return self.to_copy(tensor).clone(memory_format=torch.contiguous_format)

    def to_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Naming one row many times must not turn a small message into a large allocation."""
        self._copy_allowance -= tensor.nbytes
        if self._copy_allowance < 0:
            raise ValueError("the value uses the same bytes more than once")
        return tensor

    def _check_expanded(self, size: int) -> None:
        """An expanded tensor costs its sender four bytes, and the first operation on it its full size."""
        limit = self._options.limits.max_message_bytes
        if size > limit:
            raise LimitExceeded(
                f"the value's tensors expand to over {size} bytes (max_message_bytes={limit})"
            )

    def _check_device(self, device: torch.device) -> None:
        if str(device) not in self._options.device_map.values():
            raise ValueError(f"a tensor is meant for {device}, which is not in the device_map")

    def _buffer(self, number: int) -> Buffer:
        if number > len(self._buffers):
            raise ValueError(f"the message has no buffer {number}")
        return self._buffers[number - 1]

    def _in_buffer(self, spec: Spec) -> torch.Tensor:
        buffer = self._buffer(spec.buffer)
        if spec.offset + spec.span > buffer.size:
            raise ValueError(f"a tensor of {spec.span} bytes at {spec.offset} is outside its buffer")
        first = self._first_in.get((spec.buffer, spec.device))
        if first is not None:
            # So that autograd notices when a tensor that it saved is overwritten through another.
            return _torch.sharing_version(first, _on_storage(first.untyped_storage(), spec, spec.offset))
        storage = buffer.storage() if spec.device is None else _to_device(buffer.storage(), spec.device)
        first = self._first_in[spec.buffer, spec.device] = _on_storage(storage, spec, spec.offset)
        return first


def _is_plain(tensor: torch.Tensor) -> bool:
    return forms.is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()


def _on_storage(storage: torch.UntypedStorage, spec: Spec, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device=storage.device)
    return tensor.set_(storage, offset // spec.dtype.itemsize, spec.shape, spec.strides)


def _to_device(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    data = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage)
    return devices.upload(data, device).untyped_storage()
