"""Writes the tensor table, and takes the snapshot of its data."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiorpc.codec import arrays, devices, layouts, memory
from aiorpc.codec.memory import ALIGNMENT, MEMORY, Buffer
from aiorpc.codec.overlap import Extent, any_overlaps, overlapping_groups
from aiorpc.codec.specs import dense_row, span_of
from aiorpc.codec.types import Options
from aiorpc.errors import LimitExceeded, SerializationError
from aiorpc.lazy import torch, torch_private
from aiorpc.v1 import payload_pb2 as pb

_SMALL_SPAN = 8 << 10
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_BEYOND_HOST_MEMORY = 1 << 60


class TableWriter:
    """Collects rows while a value is walked; `write` then copies their data."""

    def __init__(self, options: Options, later: bool = False) -> None:
        """With `later`, the copies from devices are left in `downloads`."""
        self._options = options
        self._later = later
        self._places: dict[int, int] = {}  # By id, where each device storage starts; see `_address_of`.
        self._row_of: dict[int, int] = {}
        # For each row, a dense tensor whose bytes are its values, an array, raw bytes, or the spec of another
        # form.
        self.rows: list[Any] = []
        self._sources: list[torch.Tensor] = []  # Keeps the keys of `_row_of` from being reused.
        self._extents: list[Extent] = []
        self._roles: dict[int, int] = {}
        self._devices: dict[int, str] = {}
        self._borrowed: set[int] = set()
        self._copied: list[np.ndarray] = []
        self._size = 0
        self.differentiable: dict[int, torch.Tensor] = {}
        self.has_nested_gradient = self.has_subclasses = False
        self.buffers: list[Buffer] = []
        self.downloads: list[devices.Download] = []

    def add(self, tensor: torch.Tensor) -> int:
        row = self._row_of.get(id(tensor))
        if row is not None:
            return row
        is_plain = (  # Its values are its bytes in this process's memory, in order.
            tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            and tensor.is_contiguous()
        )
        if is_plain and (start := tensor.data_ptr()):
            row, size = len(self.rows), tensor.nbytes
            if start + size > (storage := tensor.untyped_storage()).data_ptr() + storage.nbytes():
                _check_storage(tensor, size)
            self.rows.append(tensor)
            self._extents.append((start, start + size, row))
        else:
            row = self._add_unusual(tensor)
        self._row_of[id(tensor)] = row
        if self._options.device_map and (device := self._options.device_map.get(str(tensor.device))):
            self._devices[row] = device
        if tensor.requires_grad:
            self.differentiable[row] = tensor
        return row

    def add_parameter(self, parameter: torch.Tensor, *, of_module: bool = False) -> int:
        row = self.add(parameter)
        if of_module or row not in self._roles:
            self._roles[row] = pb.ROLE_MODULE_PARAMETER if of_module else pb.ROLE_PARAMETER
        return row

    def add_bytes(self, data: bytes) -> int:
        self.rows.append(data)
        return len(self.rows) - 1

    def add_array(self, array: np.ndarray, *, as_tensor: bool = False) -> int:
        """Adds the array in C order: its bytes as a uint8 row, or else with its own dtype and shape."""
        self.check_room(array.nbytes)
        array = arrays.without_padding(array) if array.dtype.names else np.asarray(array, order="C")
        start, row = memory.address_of(array), len(self.rows)
        if not as_tensor and not array.nbytes:
            return self.add_bytes(b"")
        self.rows.append(arrays.Row(array if as_tensor else np.asarray(Buffer(start, array.nbytes, array))))
        if array.nbytes:
            self._extents.append((start, start + array.nbytes, row))
        return row

    def note_copied(self, copied: list[np.ndarray]) -> None:
        """These arrays travel outside the table, which is right unless they `are_entangled`."""
        self._copied += copied

    def are_entangled(self) -> bool:
        """Whether one of those shares memory with anything else in the value."""
        if not self._copied:
            return False
        starts = memory.addresses_of(self._copied)
        sizes = np.fromiter(map(operator.attrgetter("nbytes"), self._copied), np.intp, len(starts))
        others = np.array(self._extents, np.int64).reshape(-1, 3)
        return any_overlaps(starts, starts + sizes, others[:, 0], others[:, 1])

    def borrow(self, tensor: torch.Tensor) -> None:
        """Marks a tensor as borrowed. It adds no row, as a tensor that merely wraps others never gets one."""
        self._sources.append(tensor)
        self._borrowed.add(id(tensor))

    def is_module_parameter(self, row: int) -> bool:
        return self._roles.get(row) == pb.ROLE_MODULE_PARAMETER

    def _add_unusual(self, tensor: torch.Tensor) -> int:
        self._sources.append(tensor)
        if not layouts.is_dense(tensor):
            self.has_nested_gradient |= tensor.is_nested and tensor.requires_grad
            spec, parts = layouts.take_apart(tensor)
            self.check_room(sum(part.nbytes for part in parts))
            for part in parts:
                _check_storage(part, _span_bytes(part))
            first = len(self.rows)
            self.rows.extend(part.resolve_conj().resolve_neg().contiguous() for part in parts)
            spec.parts.extend(range(first, len(self.rows)))
            self.rows.append(spec)
        else:
            data = tensor.detach()
            _check_storage(data, _span_bytes(data))
            if data.numel() and _has_no_memory(data):
                self.check_room(data.nbytes)
                data = data.clone()
                if data.is_cpu and not data.data_ptr():
                    raise ValueError("the tensor has no data of its own")
            elif data.is_conj() or data.is_neg():
                self.check_room(_unexpanded(data).nbytes)
                data = _unexpanded(data).resolve_conj().resolve_neg().expand(data.shape)
            elif data.numel():
                start = self._address_of(data)
                self._extents.append((start, start + _span_bytes(data), len(self.rows)))
            self.rows.append(data)
        return len(self.rows) - 1

    def _address_of(self, tensor: torch.Tensor) -> int:
        """An address for finding overlaps. A device may have only handles, so it gets made-up ranges."""
        if tensor.is_cpu:
            return tensor.data_ptr()
        start = self._places.setdefault(
            torch_private.storage_id(tensor), _BEYOND_HOST_MEMORY + (len(self._places) << 42)
        )
        return start + int(tensor.storage_offset()) * tensor.element_size()

    def write(self) -> tuple[list[bytes], list[Any], int, int]:
        """Fills `buffers`. Returns the rows, and the packed data's pieces and size or else its buffer."""
        rows, options = self.rows, self._options
        if (count := len(rows) + len(self._copied)) > options.limits.max_tensors:
            raise LimitExceeded(f"the value has {count} tensors (max_tensors={options.limits.max_tensors})")
        if not rows:
            return [], [], 0, 0
        for row, tensor in self.differentiable.items():
            if self._roles.get(row) != pb.ROLE_MODULE_PARAMETER and (
                hooks := torch_private.tensor_hooks(tensor)
            ):
                warn_of_hooks(tensor, hooks)
        if (
            self._row_of
            and torch_private.forward_mode_level() >= 0
            and torch_private.any_has_tangent(rows, self._sources)
        ):
            # It would be dropped, and the result's derivative silently be zero.
            raise SerializationError(
                "forward-mode gradients cannot cross a call. Send the tangent as a tensor of its own, and "
                "make the dual tensor on the other side."
            )
        groups = overlapping_groups(self._extents, rows) if len(self._extents) > 1 else None
        shared = self._write_overlapping(groups) if groups else None
        roles, targets, differentiable = self._roles, self._devices, self.differentiable
        large = options.large
        borrowed = set(map(self._row_of.get, self._borrowed)) if self._borrowed else ()
        specs: list[bytes] = []
        pack: list[Any] = []
        packed_bytes, packs_later = 0, False
        for row, data in enumerate(rows):
            kind = type(data)
            if kind is bytes:
                buffer = 0
                if len(data) >= large:
                    buffer = self._append(Buffer.of_bytes(data))
                else:
                    pack.append(data)
                    packed_bytes += len(data)
                specs.append(dense_row("uint8", (len(data),), (), False, 0, "", buffer, 0))
                continue
            role = roles.get(row, 0) if roles else 0
            device = targets.get(row, "") if targets else ""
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
                    packed_bytes += size
                    if data.is_cpu:
                        start = data.data_ptr()
                        pack.append(MEMORY[start : start + size])
                    elif self._later:
                        pack.append(devices.bytes_of(data))
                        packs_later = True
                    else:
                        pack.append(devices.bytes_of(data).cpu().numpy().data)
            grad = row in differentiable
            specs.append(dense_row(data.dtype, data.shape, strides, grad, role, device, buffer, offset))
        if packed_bytes >= large or packs_later:
            return specs, [], 0, self._write_pack(pack, packed_bytes)
        if packed_bytes > options.limits.max_message_bytes:
            self.check_room(packed_bytes)
        return specs, pack, packed_bytes, 0

    def check_room(self, size: int) -> None:
        """Comes before each copy, so that a value which is too large is refused without its snapshot."""
        total, limit = self._size + size, self._options.limits.max_message_bytes
        if total > limit:
            raise LimitExceeded(f"the value has at least {total} bytes (max_message_bytes={limit})")

    def _allocate(self, size: int) -> Buffer:
        self.check_room(size)
        self._size += size
        return self._options.allocate(size)

    def _without_gaps(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values on the same device, with nothing of the sender's between them."""
        if _is_gapless(tensor):
            return tensor
        source = _as_bits(_unexpanded(tensor))
        self.check_room(source.nbytes)
        if self._options.keeps_strides and 0 < _span_bytes(source) <= max(2 * source.nbytes, _SMALL_SPAN):
            zeros = source.new_zeros(span_of(source.shape, source.stride()))
            copy = zeros.as_strided(source.shape, source.stride())
        else:
            copy = torch.empty_like(source)
        return copy.copy_(source).view(tensor.dtype).expand(tensor.shape)

    def _download(self, source: torch.Tensor, buffer: Buffer, offset: int = 0, *, snapshot: bool) -> None:
        download = devices.Download(source, buffer, offset)
        if self._later and download.put_off(snapshot=snapshot):
            self.downloads.append(download)
        else:
            download.run()

    def _append(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers)

    def _write_large(self, data: torch.Tensor, size: int, is_borrowed: bool) -> int:
        if is_borrowed and data.is_cpu:
            return self._append(Buffer(data.data_ptr(), size, data.untyped_storage(), borrowed=True))
        buffer = self._allocate(size)
        if data.is_cpu:
            memory.copy(buffer.address, data.data_ptr(), size)
        else:
            self._download(devices.bytes_of(data), buffer, snapshot=not is_borrowed)
        return self._append(buffer)

    def _write_pack(self, pack: list[Any], size: int) -> int:
        buffer = self._allocate(size)
        position = buffer.address
        for piece in pack:
            end = position + len(piece)
            if not isinstance(piece, bytes | memoryview):
                self._download(piece, buffer, position - buffer.address, snapshot=True)
            else:
                MEMORY[position:end] = piece
            position = end
        return self._append(buffer)

    def _write_overlapping(self, groups: list[list[Extent]]) -> dict[int, tuple[int, int]]:
        """Gives each group of tensors that share memory one buffer. Returns row -> buffer and offset."""
        places = {}
        for group in groups:
            group = [extent for extent in group if extent[0] % self.rows[extent[2]].element_size() == 0]
            if len(group) < 2:
                continue
            base = group[0][0] - group[0][0] % ALIGNMENT
            buffer = self._allocate(max(end for _, end, _ in group) - base)
            first = self.rows[group[0][2]]
            if first.is_cpu:
                _fill(buffer, base, group, self.rows)
            else:
                image = torch.zeros(buffer.size, dtype=torch.uint8, device=first.device)
                for start, _, row in group:
                    _copy_into(image.untyped_storage(), start - base, self.rows[row])
                self._download(image, buffer, snapshot=False)
            number = self._append(buffer)
            places.update({row: (number, start - base) for start, _, row in group})
        return places


def _has_no_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no memory, like torch's lazy zeros."""
    return not tensor.data_ptr() if tensor.is_cpu else torch_private.is_lazy_zero(tensor)


def _span_bytes(tensor: torch.Tensor) -> int:
    return span_of(tensor.shape, tensor.stride()) * tensor.element_size()


def _check_storage(tensor: torch.Tensor, span: int) -> None:
    """Sharding frees storages under their tensors, and a `resize_` that fails keeps the new shape."""
    if span and tensor.storage_offset() * tensor.itemsize + span > tensor.untyped_storage().nbytes():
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
        if not _is_gapless(tensor):
            strided.append((tensor, offset))
        elif stop > done:
            # The gaps may hold data that the sender did not mean to send, and so may a reused buffer.
            data[done:offset] = 0
            offset = max(offset, done)
            memory.copy(buffer.address + offset, base + offset, stop - offset)
            done = stop
    data[done:] = 0
    for tensor, offset in strided:
        _copy_into(buffer.storage(), offset, tensor)


def _copy_into(storage: torch.UntypedStorage, offset: int, tensor: torch.Tensor) -> None:
    source = _as_bits(_unexpanded(tensor))
    target = torch.empty(0, dtype=source.dtype, device=storage.device)
    target.set_(storage, offset // source.element_size(), source.shape, source.stride()).copy_(source)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot copy every dtype that it can store, and may change a bool's or a NaN's bits if it does."""
    name = _INTEGER_OF_SIZE.get(tensor.element_size())
    return tensor if name is None else tensor.view(torch_private.DTYPES[name])


def warn_of_hooks(owner: object, hooks: Iterable[Any]) -> None:
    """Warns once for each hook of a tensor or a module that is left behind."""
    for hook in hooks:
        if torch_private.is_marked_unserializable(hook):
            continue
        warned = torch_private.warned_hooks.setdefault(owner, set())
        if id(hook) not in warned:
            warned.add(id(hook))
            kind = "tensor" if isinstance(owner, torch.Tensor) else type(owner).__name__
            warnings.warn(
                f"the {kind}'s hook {hook!r} stays in this process and is not sent. Register it on the other "
                "side, or decorate it with torch.utils.hooks.unserializable_hook to silence this warning.",
                stacklevel=2,
            )
