"""On a worker, the values that are yet to be fetched. They are copied only before a write."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from aiorpc import _torch, autograd
from aiorpc._torch import modules as insides

_lock = threading.Lock()
_aliases: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # By their ids.


def keep(store: Any, row: int) -> torch.Tensor:
    tensor = store[row]
    if not isinstance(tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return tensor.detach().clone()  # Any forward may write to a buffer.
    with _lock:
        alias = tensor.detach()
        _aliases[id(alias)] = alias
    return alias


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
