"""A value of any kind, taken apart so that its tensors can be worked on as a list."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from aiorpc.codec import jagged
from aiorpc.containers import ATOMS
from aiorpc.errors import SerializationError
from aiorpc.lowlevel import Ref

Packet = tuple[bytes, list[Any]]
"""A pickle, and its leaves: the tensors, refs and classes, which are for the codec to carry."""

_LEAVES = (torch.Tensor, Ref, type)
_ONE_TENSOR = b""


class Packer(cloudpickle.Pickler):
    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._leaves: list[Any] = []
        self._rows: dict[int, int] = {}

    def pack(self, value: Any) -> Packet:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise SerializationError(f"cannot send the value: {error}") from error
        return self._file.getvalue(), self._leaves

    def name_of(self, obj: Any) -> Any:
        """A subclass may give an object a name, which is then all that travels. A name is not an int."""
        return None

    def has_leaf(self, obj: Any) -> bool:
        return id(obj) in self._rows

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in ATOMS:
            return None
        if (name := self.name_of(obj)) is not None:
            return name
        if not issubclass(kind, _LEAVES) or _is_jagged(obj):
            return None
        row = self._rows.setdefault(id(obj), len(self._leaves))
        if row == len(self._leaves):
            self._leaves.append(obj)
        return row

    def reducer_override(self, obj: Any) -> Any:
        if _is_jagged(obj):
            return jagged.rebuild, jagged.reduce(obj)[1]
        return super().reducer_override(obj)


def _is_jagged(obj: Any) -> bool:
    return issubclass(type(obj), torch.Tensor) and obj.layout is torch.jagged


def pack(value: Any) -> Packet:
    if type(value) is torch.Tensor:
        return _ONE_TENSOR, [value]
    return Packer().pack(value)


def unpack(packet: Packet, named: Callable[[Any], Any] | None = None) -> Any:
    data, leaves = packet
    if data == _ONE_TENSOR:
        return leaves[0]
    return _Unpacker(data, leaves, named).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, leaves: list[Any], named: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._leaves, self._named = leaves, named

    def persistent_load(self, name: Any) -> Any:
        return self._leaves[name] if type(name) is int else self._named(name)


def on_device(leaves: list[Any], device: torch.device | None) -> list[Any]:
    if device is None:
        return leaves
    return [leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
