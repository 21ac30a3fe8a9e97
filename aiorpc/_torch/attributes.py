"""Ways to see the uses of a tensor, for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from aiorpc._torch import ignoring_subclasses

_GRAD: Any = torch.Tensor.grad


class WatchedGrad:
    """While it is installed, every use of a tensor's `.grad` comes after `before(tensor)`."""

    def __init__(self, before: Callable[[torch.Tensor], None]) -> None:
        self.install = functools.partial(setattr, torch.Tensor, "grad", self)
        self.remove = functools.partial(delattr, torch.Tensor, "grad")
        self._before = before

    def __get__(self, tensor: torch.Tensor | None, _cls: type | None = None) -> Any:
        if tensor is None:
            return _GRAD  # It is what `__torch_function__` is given.
        self._before(tensor)
        return _GRAD.__get__(tensor)

    def __set__(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        self._before(tensor)
        _GRAD.__set__(tensor, gradient)

    def __delete__(self, tensor: torch.Tensor) -> None:
        self._before(tensor)
        _GRAD.__delete__(tensor)


@functools.cache
def watched_class(cls: type, before: Callable[[Any], None]) -> type:
    """A subclass for a tensor to take on for a while. An operator on it comes after `before(operator)`."""

    def run(_cls: type, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before(func)
        with ignoring_subclasses():
            return func(*args, **(kwargs or {}))

    return type(cls)(cls.__name__, (cls,), {"__torch_function__": classmethod(run)})
