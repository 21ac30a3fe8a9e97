"""Writes the tensor table, and takes the snapshot of its data."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc.codec import arrays, forms, memory
from aiorpc.codec.memory import ALIGNMENT, MEMORY, Buffer
from aiorpc.codec.overlap import Extent, overlapping_groups
from aiorpc.codec.specs import dense_row, span_of
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded, SerializationError
from aiorpc.v1 import payload_pb2 as pb

_STRIDED = torch.strided
_SMALL_SPAN = 8 << 10
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_warned_hooks = WeakIdKeyDictionary()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are its bytes in this process's memory, in order."""
    return (
        tensor.is_cpu
        and tensor.layout is _STRIDED
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )


class TableWriter:
    """Collects rows while a value is walked; `write` then copies their data."""

    __slots__ = (
        "_borrowed",
        "_devices",
        "_extents",
        "_options",
        "_roles",
        "_row_of",
        "_rows",
        "_size",
        "_sources",
        "buffers",
        "differentiable",
    )

    def __init__(self, options: Options) -> None:
        self._options = options
        self._row_of: dict[int, int] = {}
        # For each row, a dense tensor whose bytes are its values, raw bytes, or the spec of another form.
        self._rows: list[Any] = []
        self._sources: list[torch.Tensor] = []  # Keeps the keys of `_row_of` from being reused.
        self._extents: list[Extent] = []
        self._roles: dict[int, int] = {}
        self._devices: dict[int, str] = {}
        self._borrowed: set[int] = set()
        self._size = 0
        self.differentiable: dict[int, torch.Tensor] = {}
        self.buffers: list[Buffer] = []

    def add(self, tensor: torch.Tensor) -> int:
        row = self._row_of.get(id(tensor))
        if row is not None:
            return row
        if is_plain(tensor) and (start := tensor.data_ptr()):
            row = len(self._rows)
            self._rows.append(tensor)
            self._extents.append((start, start + tensor.nbytes, row))
        else:
            row = self._add_unusual(tensor)
        self._row_of[id(tensor)] = row
        if self._options.device_map and (device := self._options.device_map.get(str(tensor.device))):
            self._devices[row] = device
        if tensor.requires_grad:
            self.differentiable[row] = tensor
            _warn_of_hooks(tensor)
        return row

    def add_parameter(self, parameter: torch.Tensor, *, of_module: bool = False) -> int:
        row = self.add(parameter)
        if of_module or row not in self._roles:
            self._roles[row] = pb.ROLE_MODULE_PARAMETER if of_module else pb.ROLE_PARAMETER
        return row

    def add_bytes(self, data: bytes) -> int:
        self._rows.append(data)
        return len(self._rows) - 1

    def add_array(self, array: np.ndarray) -> int:
        """Adds the array's bytes in C order, as a uint8 row."""
        array = arrays.without_padding(array) if array.dtype.names else np.ascontiguousarray(array)
        if not array.nbytes:
            return self.add_bytes(b"")
        start, row = memory.address_of(array), len(self._rows)
        self._rows.append(torch.from_numpy(np.asarray(Buffer(start, array.nbytes, array))))
        self._extents.append((start, start + array.nbytes, row))
        return row

    def borrow(self, tensor: torch.Tensor) -> None:
        """Only a mark: a tensor that merely wraps others never gets a row."""
        self._sources.append(tensor)
        self._borrowed.add(id(tensor))

    def is_module_parameter(self, row: int) -> bool:
        return self._roles.get(row) == pb.ROLE_MODULE_PARAMETER

    def _add_unusual(self, tensor: torch.Tensor) -> int:
        self._sources.append(tensor)
        if not forms.is_dense(tensor):
            spec, parts = forms.take_apart(tensor)
            first = len(self._rows)
            self._rows.extend(part.resolve_conj().resolve_neg().contiguous() for part in parts)
            spec.parts.extend(range(first, len(self._rows)))
            self._rows.append(spec)
        else:
            data = tensor.detach()
            _check_storage(data, _span_bytes(data))
            if data.numel() and not data.data_ptr():  # torch's lazy zeros have no memory.
                data = data.clone()
                if data.is_cpu and not data.data_ptr():
                    raise ValueError("the tensor has no data of its own")
            elif data.is_conj() or data.is_neg():
                data = _unexpanded(data).resolve_conj().resolve_neg().expand(data.shape)
            elif data.numel():
                start = data.data_ptr()
                self._extents.append((start, start + _span_bytes(data), len(self._rows)))
            self._rows.append(data)
        return len(self._rows) - 1

    def write(self, payload: pb.Payload) -> None:
        """Fills in the payload's table and packed data, and `buffers`."""
        rows, options = self._rows, self._options
        if not rows:
            return
        if len(rows) > options.limits.max_tensors:
            raise LimitExceeded(
                f"the value has {len(rows)} tensors (max_tensors={options.limits.max_tensors})"
            )
        if _torch.is_in_forward_mode() and any(map(_torch.has_tangent, (*rows, *self._sources))):
            # It would be dropped, and the result's derivative silently be zero.
            raise SerializationError(
                "forward-mode gradients cannot cross a call. Send the tangent as a tensor of its own, and "
                "make the dual tensor on the other side."
            )
        shared = self._write_overlapping() if len(self._extents) > 1 else None
        roles, devices, differentiable = self._roles, self._devices, self.differentiable
        large = options.large
        borrowed = set(map(self._row_of.get, self._borrowed)) if self._borrowed else ()
        specs: list[bytes] = []
        pack: list[Any] = []
        packed_bytes = 0
        for row, data in enumerate(rows):
            kind = type(data)
            if kind is bytes:
                buffer = 0
                if len(data) >= large:
                    buffer = self._append(Buffer.of_bytes(data))
                else:
                    pack.append(data)
                    packed_bytes += len(data)
                specs.append(dense_row(torch.uint8, (len(data),), (), False, 0, "", buffer, 0))
                continue
            role = roles.get(row, 0) if roles else 0
            device = devices.get(row, "") if devices else ""
            if kind is pb.TensorSpec:
                data.requires_grad, data.role, data.device = row in differentiable, role, device
                specs.append(data.SerializeToString())
                continue
            buffer = offset = 0
            strides: tuple[int, ...] = ()
            if shared and row in shared:
                buffer, offset = shared[row]
                strides = data.stride()
            else:
                if data.is_cpu and data.is_contiguous():
                    size = data.nbytes
                else:
                    data = rows[row] = self._without_gaps(data)
                    size, strides = _span_bytes(data), data.stride()
                if size >= large:
                    buffer = self._write_large(data, size, row in borrowed)
                elif size:
                    start = data.data_ptr()
                    pack.append(MEMORY[start : start + size])
                    packed_bytes += size
            grad = row in differentiable
            specs.append(dense_row(data.dtype, data.shape, strides, grad, role, device, buffer, offset))
        payload.tensors.extend(specs)
        if packed_bytes < large:
            if packed_bytes > options.limits.max_message_bytes:
                self._check_room(packed_bytes)
            payload.packed = b"".join(pack)
        else:
            payload.packed_buffer = self._write_pack(pack, packed_bytes)

    def _check_room(self, size: int) -> None:
        """Comes before each copy, so that a value which is too large is refused without its snapshot."""
        total, limit = self._size + size, self._options.limits.max_message_bytes
        if total > limit:
            raise LimitExceeded(f"the value has at least {total} bytes (max_message_bytes={limit})")

    def _allocate(self, size: int) -> Buffer:
        self._check_room(size)
        self._size += size
        return self._options.allocate(size)

    def _without_gaps(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values in CPU memory, with nothing of the sender's between them."""
        if tensor.is_cpu and _is_gapless(tensor):
            return tensor
        source = _as_bits(_unexpanded(tensor))
        self._check_room(source.nbytes)
        if self._options.keeps_strides and 0 < _span_bytes(source) <= max(2 * source.nbytes, _SMALL_SPAN):
            zeros = torch.zeros(span_of(source.shape, source.stride()), dtype=source.dtype, device="cpu")
            copy = zeros.as_strided(source.shape, source.stride())
        else:
            copy = torch.empty_like(source, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(source).view(tensor.dtype).expand(tensor.shape)

    def _append(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers)

    def _write_large(self, data: torch.Tensor, size: int, is_borrowed: bool) -> int:
        _check_storage(data, size)
        if is_borrowed:
            return self._append(Buffer(data.data_ptr(), size, data.untyped_storage(), borrowed=True))
        buffer = self._allocate(size)
        memory.copy(buffer.address, data.data_ptr(), size)
        return self._append(buffer)

    def _write_pack(self, pack: list[Any], size: int) -> int:
        buffer = self._allocate(size)
        position = buffer.address
        for piece in pack:
            end = position + len(piece)
            MEMORY[position:end] = piece
            position = end
        return self._append(buffer)

    def _write_overlapping(self) -> dict[int, tuple[int, int]]:
        """Gives each group of tensors that share memory one buffer. Returns row -> buffer and offset."""
        places = {}
        for group in overlapping_groups(self._extents, self._rows):
            group = [extent for extent in group if extent[0] % self._rows[extent[2]].element_size() == 0]
            if len(group) < 2:
                continue
            base = group[0][0] - group[0][0] % ALIGNMENT
            buffer = self._allocate(max(end for _, end, _ in group) - base)
            _fill(buffer, base, group, self._rows)
            number = self._append(buffer)
            places.update({row: (number, start - base) for start, _, row in group})
        return places


def _span_bytes(tensor: torch.Tensor) -> int:
    return span_of(tensor.shape, tensor.stride()) * tensor.element_size()


def fits_its_storage(tensor: torch.Tensor, span: int) -> bool:
    """Sharding frees storages under their tensors, and a `resize_` that fails keeps the new shape."""
    return tensor.storage_offset() * tensor.element_size() + span <= tensor.untyped_storage().nbytes()


def _check_storage(tensor: torch.Tensor, span: int) -> None:
    if span and not fits_its_storage(tensor, span):
        raise ValueError("the tensor's storage has been freed, or is too small for its shape")


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    if 0 not in tensor.stride() or not tensor.numel():
        return tensor
    shape = [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _is_gapless(tensor: torch.Tensor) -> bool:
    """Whether every byte between the first element and the last belongs to an element."""
    reach = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride > reach:
            return False
        reach += (length - 1) * stride
    return True


def _fill(buffer: Buffer, base: int, group: list[Extent], rows: list[Any]) -> None:
    """Lays the tensors out as they lie from the address `base` on. Tied weights are copied once."""
    data, done, strided = np.asarray(buffer), 0, []
    for start, end, row in group:
        tensor, offset, stop = rows[row], start - base, end - base
        _check_storage(tensor, end - start)
        if not (tensor.is_cpu and _is_gapless(tensor)):
            strided.append((tensor, offset))
        elif stop > done:
            # The gaps may hold data that the sender did not mean to send, and so may a reused buffer.
            data[done:offset] = 0
            offset = max(offset, done)
            memory.copy(buffer.address + offset, base + offset, stop - offset)
            done = stop
    data[done:] = 0
    for tensor, offset in strided:
        source = _as_bits(_unexpanded(tensor))
        target = torch.empty(0, dtype=source.dtype, device="cpu")
        target.set_(buffer.storage(), offset // source.element_size(), source.shape, source.stride())
        target.copy_(source)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot copy every dtype that it can store, and may change a bool's or a NaN's bits if it does."""
    return tensor.view(_INTEGER_OF_SIZE.get(tensor.element_size(), tensor.dtype))


def _warn_of_hooks(tensor: torch.Tensor) -> None:
    for hook in _torch.tensor_hooks(tensor):
        warned = _warned_hooks.setdefault(tensor, set())
        if id(hook) not in warned and not _torch.is_marked_unserializable(hook):
            warned.add(id(hook))
            warnings.warn(
                f"the tensor's hook {hook!r} stays in this process and is not sent. "
                "Decorate it with torch.utils.hooks.unserializable_hook to silence this warning.",
                stacklevel=2,
            )
