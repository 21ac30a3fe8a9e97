"""Modules that are imported when they are first used. torch takes seconds, and a client may lack it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard


class _Module:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as `inspect` try these on whatever they meet.
            raise AttributeError(name)
        value = vars(self)[name] = getattr(importlib.import_module(self.__name), name)
        return value


def module(name: str) -> Any:
    return _Module(name)


@contextlib.contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets missing variables for a while, for a library that reads a setting once from the environment."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


# `imported("torch")` is None until somebody imports it. Until then no value can be a tensor.
imported = sys.modules.get


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return imported("torch") is not None and isinstance(value, torch.Tensor)


@functools.cache
def has_torch() -> bool:
    """Whether it is installed."""
    try:
        return imported("torch") is not None or importlib.util.find_spec("torch") is not None
    except ImportError:
        return False


class _PutOff:
    is_torch = False


def put_off_torch() -> None:
    """Makes this a process without torch, until a value comes that needs it."""
    if "torch" not in sys.modules:
        sys.modules["torch"], _PutOff.is_torch = None, True  # type: ignore[assignment]
        has_torch.cache_clear()


def want_torch() -> bool:
    """Returns `has_torch()`."""
    if _PutOff.is_torch:
        _PutOff.is_torch = False
        del sys.modules["torch"]
        has_torch.cache_clear()
    return has_torch()


if TYPE_CHECKING:
    import numpy
    import torch

    from aiorpc import _torch as torch_private
else:
    numpy, torch, torch_private = module("numpy"), module("torch"), module("aiorpc._torch")

__all__ = [
    "environment_defaults",
    "has_torch",
    "imported",
    "is_tensor",
    "module",
    "numpy",
    "put_off_torch",
    "torch",
    "torch_private",
    "want_torch",
]
