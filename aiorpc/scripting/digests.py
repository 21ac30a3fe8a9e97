"""Short stand-ins for large data, to tell whether it has changed.

torch's version counter is not enough: writes through `.data` or NumPy, and batch norm's, leave it alone.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from typing import Any

import numpy as np

from aiorpc import codec, lazy
from aiorpc.codec import definitions, layouts, pickling
from aiorpc.codec.memory import MEMORY
from aiorpc.lazy import is_tensor, torch, torch_private
from aiorpc.limits import Limits

_LONGEST_AS_IT_IS = 256
_WITHOUT_IDENTITIES = 2  # Later versions of marshal's format say which equal strings are one object.
_IN_PLACE = codec.Options(limits=Limits(max_message_bytes=sys.maxsize))
_xxhash = lazy.module("xxhash")  # A client that sends no code need not have it.


def digest(data: Any) -> bytes:
    return _xxhash.xxh3_128_digest(data)


def of_marks(marks: list[Any]) -> bytes:
    """A digest of plain values. Unlike `==`, it tells 1 from 1.0, and takes a NaN for itself."""
    data = marshal.dumps(marks, _WITHOUT_IDENTITIES)
    return data if len(data) <= _LONGEST_AS_IT_IS else digest(data)


def is_own_data(value: Any) -> bool:
    """Whether it is a tensor that holds its own data."""
    if not is_tensor(value):
        return False
    return type(value) is torch.nn.Parameter or type(value) is torch.Tensor or pickling.holds_own_data(value)


def count_writes(tensor: torch.Tensor) -> int:
    if type(tensor) is torch.nn.Parameter and not tensor.is_inference():
        return torch_private.version(tensor)
    with torch_private.ignoring_subclasses():
        return 0 if tensor.is_inference() else torch_private.version(tensor)


def overwrites(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether copying it replaces all the target's values, as the target's own memory does not."""
    with torch_private.ignoring_subclasses():
        is_plain = all(is_own_data(each) and layouts.is_dense(each) for each in (source, target))
        return is_plain and source.shape == target.shape and source.data_ptr() != target.data_ptr()


def bytes_in(value: Any) -> int:
    """An object's size, without the objects that it holds."""
    if type(value) is np.ndarray:
        return value.nbytes
    if not is_own_data(value):
        return sys.getsizeof(value, 0)
    with torch_private.ignoring_subclasses():
        return value.numel() * value.itemsize


def of_tensor(tensor: torch.Tensor) -> list[Any]:
    with torch_private.ignoring_subclasses():
        return [tensor.requires_grad, count_writes(tensor), *of_data(tensor)]


def of_data(tensor: torch.Tensor) -> list[Any]:
    with torch_private.ignoring_subclasses():
        marks = [str(tensor.device)]
        if _is_its_bytes(tensor):
            start = tensor.data_ptr()
            return [*marks, id(tensor.dtype), *tensor.shape, digest(MEMORY[start : start + tensor.nbytes])]
        encoded = codec.encode(codec.borrow(tensor.detach()), _IN_PLACE)
    return [*marks, digest(encoded.payload), *(digest(buffer.view()) for buffer in encoded.buffers)]


def _is_its_bytes(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu and layouts.is_dense(tensor)) or tensor.is_conj() or tensor.is_neg():
        return False
    start, storage = tensor.data_ptr(), tensor.untyped_storage()
    return tensor.is_contiguous() and 0 < start <= storage.data_ptr() + storage.nbytes() - tensor.nbytes


def of_array(array: np.ndarray) -> list[Any]:
    return [str(array.dtype), *array.shape, digest(array.ravel().view(np.uint8).data) if array.nbytes else 0]


def of_records(container: Any) -> list[Any] | None:
    """The size and digest of a container of plain data, and the script's code in it. None if it has more."""
    file = io.BytesIO()
    pickler = _RecordPickler(file)
    try:
        pickler.dump(container)
    except Exception:
        return None
    return [file.tell(), digest(file.getbuffer()), *pickler.definitions]


class _RecordPickler(pickle.Pickler):
    """Pickles plain data for a digest, and collects the script's code in it. Nothing reads the pickle."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.definitions: list[Any] = []
        self._plain: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) in self._plain:
            return NotImplemented
        if is_tensor(obj) or isinstance(obj, codec.Reference):
            raise pickle.PicklingError("it needs a version of its own")
        if not issubclass(kind, (type, *definitions.FUNCTIONS)):
            self._plain.add(kind)
        elif definitions.goes_by_value(obj):
            self.definitions.append(obj)
            return int, (len(self.definitions),)
        return NotImplemented
