"""A value of any kind, taken apart so that its tensors can be worked on as a list."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from aiorpc.codec import jagged
from aiorpc.codec.definitions import CodePickler
from aiorpc.codec.pickling import set_tensor_attributes
from aiorpc.errors import SerializationError
from aiorpc.lowlevel import Ref

Packet = tuple[bytes, list[Any]]
"""A pickle, and its leaves: the tensors, refs, classes and sentinels, which are for the codec to carry."""

_LEAVES = (torch.Tensor, Ref, type)
_ONE_TENSOR = b""


class Packer(CodePickler):
    def __init__(self, *, with_attributes: bool = True) -> None:
        self._file, self._with_attributes = io.BytesIO(), with_attributes
        super().__init__(self._file)
        self._leaves: list[Any] = []

    def pack(self, value: Any) -> Packet:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise SerializationError(f"cannot send the value: {error}") from error
        return self._file.getvalue(), self._leaves

    def name_of(self, obj: Any) -> Any:
        """The name that travels in an object's place, or None. It is for subclasses, and is not an int."""
        return None

    def reducer_override(self, obj: Any) -> Any:
        """Sets leaves and names aside. Unlike `persistent_id`, it never sees the built-in types."""
        if (name := self.name_of(obj)) is not None:
            return self._reduced(obj, name)
        if not issubclass(type(obj), _LEAVES) and type(obj) is not object:
            return super().reducer_override(obj)
        if issubclass(type(obj), torch.Tensor) and obj.layout is torch.jagged:
            return jagged.rebuild, jagged.reduce(obj)[1]
        self._leaves.append(obj)
        return self._reduced(obj, len(self._leaves) - 1)

    def _reduced(self, obj: Any, name: Any) -> Any:
        if self._with_attributes and (attributes := attributes_on(obj)):
            return _by_name, (name,), attributes, None, None, set_tensor_attributes
        return _by_name, (name,)


def attributes_on(value: Any) -> dict[str, Any]:
    """Those that have been set on a plain tensor. The codec leaves them behind."""
    return vars(value) if type(value) is torch.Tensor else {}


def _by_name(name: Any) -> NoReturn:
    raise pickle.UnpicklingError("a packet can only be read with its leaves")


def pack(value: Any) -> Packet:
    if type(value) is torch.Tensor and not vars(value):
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

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _by_name.__name__):
            return super().find_class(module, name)
        return functools.partial(_look_up, self._leaves, self._named)  # A method would make a cycle.

    def persistent_load(self, name: Any) -> Any:
        return self._named(name)


def _look_up(leaves: list[Any], named: Any, name: Any) -> Any:
    return leaves[name] if type(name) is int else named(name)


def on_device(leaves: list[Any], device: torch.device | None) -> list[Any]:
    if device is None:
        return leaves
    return [leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
