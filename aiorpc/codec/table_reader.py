"""Reads the tensor table. It trusts nothing in it: every row is checked against the bytes that came."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiorpc.codec import devices, layouts
from aiorpc.codec.memory import MEMORY, Buffer
from aiorpc.codec.specs import Spec
from aiorpc.codec.structure import Structure
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded
from aiorpc.lazy import is_tensor, torch, torch_private


class TableReader:
    __slots__ = ("_buffers", "_copy_allowance", "_first_in", "_options", "marked", "pickled", "tensors")

    def __init__(
        self, structure: Structure, packed: memoryview, buffers: Sequence[Buffer], options: Options
    ) -> None:
        tensors: list[Any] = []
        self.tensors = tensors  # Or NumPy arrays, where the rows say so.
        self.marked: dict[int, Spec] = {}  # The rows that are parameters or require gradients.
        self.pickled = b""
        self._options = options
        self._buffers = buffers
        self._copy_allowance = len(packed)
        if buffers:
            self._first_in: dict[object, torch.Tensor] = {}  # The first row in each buffer, for each device.
            if structure.packed_buffer:
                packed = self._buffer(structure.packed_buffer).view()
            self._copy_allowance = len(packed) + sum(buffer.size for buffer in buffers)
        position = expanded = 0
        tensor: Any
        for spec in structure.rows:
            dtype, shape, strides, span, excess, buffer, _, requires_grad, role, device, form, _ = spec
            if excess:
                expanded += excess
                self._check_expanded(expanded)
            if device is not None:
                self._check_device(device)
            if form is not None:
                tensor = layouts.put_together(spec, [self._part(index) for index in form.parts])
            elif buffer:
                tensor = self._in_buffer(spec)
            else:
                data = packed[position : position + span]
                position += span
                if len(data) < span:
                    raise ValueError("the packed data is shorter than its tensors")
                if len(tensors) + 1 == structure.pickle_row:
                    tensor = self.pickled = bytes(data)
                elif spec.is_array:
                    tensor = _array_on(bytearray(data), spec, 0)
                else:
                    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=torch_private.CPU)
                    start = tensor.data_ptr()
                    MEMORY[start : start + span] = data
                    if device is not None:
                        tensor = _on_storage(_to_device(tensor.untyped_storage(), device), spec, 0)
            if requires_grad or role:
                self.marked[len(tensors)] = spec
            tensors.append(tensor)
        if position != len(packed):
            raise ValueError("the packed data is longer than its tensors")
        if structure.pickle_row and not self.pickled:
            self.pickled = self.copy_bytes(structure.pickle_row - 1)

    def tensor(self, row: int) -> Any:
        if not 0 <= row < len(self.tensors):
            raise ValueError(f"the tensor table has no row {row}")
        return self.tensors[row]

    def raw(self, row: int) -> np.ndarray:
        """A row that stands for bytes."""
        data = self.tensor(row)
        if is_tensor(data) and data.dtype is torch.uint8 and _is_plain(data):
            data = data.numpy()
        if (
            type(data) is not np.ndarray
            or data.dtype.char != "B"
            or data.ndim != 1
            or not data.flags.c_contiguous
        ):
            raise ValueError(f"row {row} does not hold bytes")
        return data

    def copy_bytes(self, row: int) -> bytes:
        return self.to_copy(self.raw(row)).tobytes()

    def _part(self, row: int) -> torch.Tensor:
        tensor = self.tensor(row)
        if not _is_plain(tensor):
            raise ValueError(f"row {row} cannot be a part of another")
        return self.to_copy(tensor).clone(memory_format=torch.contiguous_format)

    def to_copy(self, tensor: Any) -> Any:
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

    def _in_buffer(self, spec: Spec) -> Any:
        buffer = self._buffer(spec.buffer)
        if spec.offset + spec.span > buffer.size:
            raise ValueError(f"a tensor of {spec.span} bytes at {spec.offset} is outside its buffer")
        if spec.is_array:
            return _array_on(np.asarray(buffer), spec, spec.offset)
        first = self._first_in.get((spec.buffer, spec.device))
        if first is not None:
            # So that autograd notices when a tensor that it saved is overwritten through another.
            return torch_private.sharing_version(
                first, _on_storage(first.untyped_storage(), spec, spec.offset)
            )
        storage = buffer.storage()
        storage = (
            torch_private.resizable(storage) if spec.device is None else _to_device(storage, spec.device)
        )
        first = self._first_in[spec.buffer, spec.device] = _on_storage(storage, spec, spec.offset)
        return first


def _is_plain(tensor: torch.Tensor) -> bool:
    return layouts.is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()


def _array_on(data: Any, spec: Spec, offset: int) -> np.ndarray:
    size = spec.dtype.itemsize
    strides = spec.strides if size == 1 else [step * size for step in spec.strides]
    return np.ndarray(spec.shape, spec.dtype, data, offset, strides)


def _on_storage(storage: torch.UntypedStorage, spec: Spec, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device=storage.device)
    return tensor.set_(storage, offset // spec.dtype.itemsize, spec.shape, spec.strides)


def _to_device(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    data = torch.empty(0, dtype=torch.uint8, device=torch_private.CPU).set_(storage)
    return devices.upload(data, device).untyped_storage()
