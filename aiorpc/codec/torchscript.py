"""Script functions and modules, which torch can save but not pickle."""

from __future__ import annotations

import functools
import io
from typing import Any

from aiorpc.lazy import torch, torch_private


def reduce(obj: Any) -> Any:
    """Reduces a TorchScript object, and returns None for any other. A copy's parameters are its own."""
    if issubclass(type(obj), torch.jit.ScriptFunction):
        parameters = enumerate(obj.schema.arguments)
        defaults = [
            (at, each.name, each.default_value) for at, each in parameters if each.has_default_value()
        ]
        return _Function, (_saved_function(obj), obj.name, defaults)
    if not issubclass(type(obj), torch.jit.ScriptModule):
        return None
    torch_private.save_script(obj, file := io.BytesIO())
    return _module, (file.getvalue(),)


@functools.lru_cache(maxsize=256)
def _saved_function(function: Any) -> bytes:
    return function.save_to_buffer()


def _module(data: bytes) -> Any:
    return torch_private.load_script(io.BytesIO(data))


_forward_of = functools.lru_cache(maxsize=256)(_module)


class _Function:
    """torch saves a function as a module's `forward`, and without its defaults."""

    def __init__(self, data: bytes, name: str, defaults: list[tuple[int, str, Any]]) -> None:
        self._saved = data, name, defaults
        self._forward, self.__qualname__, self._defaults = _forward_of(data), name, defaults

    def __reduce__(self) -> Any:
        return _Function, self._saved

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        left_out = {name: value for place, name, value in self._defaults if place >= len(args)}
        return self._forward(*args, **left_out | kwargs)
