"""On a worker, the values that are yet to be fetched. They are copied only before a write."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch, autograd
from aiorpc._torch import modules as insides

_lock = threading.Lock()
_aliases: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # By their ids.
_kept = WeakIdKeyDictionary()


def keep(store: Any, row: int) -> torch.Tensor:
    tensor = store[row]
    if not isinstance(tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        value = tensor.detach().clone()  # Any forward may write to a buffer.
    else:
        with _lock:
            value = tensor.detach()
            _aliases[id(value)] = value
    _kept[value] = None
    return value


def received(value: Any, index: int | None = None) -> torch.Tensor:
    """A callee's own copy, also on the worker that keeps the value."""
    tensor = value if index is None else value[index]
    return tensor.clone() if tensor in _kept else tensor


def keep_all(store: Any, rows: list[int]) -> list[torch.Tensor]:
    return [keep(store, row) for row in rows]


def select(values: list[torch.Tensor], indices: list[int]) -> list[torch.Tensor]:
    return [values[each] for each in indices]


def before_writing(tensors: Iterable[torch.Tensor]) -> None:
    if not _aliases:
        return
    storages = set(map(_torch.storage_of, tensors))
    with _lock:
        for key, alias in list(_aliases.items()):
            if _torch.storage_of(alias) in storages:
                insides.become(alias, alias.to(_torch.CPU, copy=True))
                del _aliases[key]


autograd.before_updates.append(before_writing)
