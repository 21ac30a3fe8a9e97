"""Looks inside an object of the user's, but not through a whole dataset, since it does so at each step."""

from __future__ import annotations

import enum
import logging
import pickle
import random
import types
import weakref
from collections import deque
from collections.abc import Collection, Container, Hashable, Iterable
from typing import Any

import numpy as np
import torch

from aiorpc.client import Client
from aiorpc.nn.recovery import tensors
from aiorpc.scripting import digests
from aiorpc.utils.objects import ATOMS, attributes_of, can_hold_data

CONSTANTS = (float, str, enum.Enum, torch.dtype, torch.device, types.FunctionType, types.MethodType)
_CLOSED = (*CONSTANTS, torch.Tensor, torch.utils.data.Dataset, Client, logging.Logger)
_COLLECTIONS = (list, tuple, deque, set, dict)
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
_UNSEEN = ATOMS.union(weakref.ProxyTypes)  # Even `isinstance` raises for a dead proxy.
_MAX_ITEMS, _MAX_PARTS, _MAX_NUMBERS, _MAX_ARRAY_BYTES = 1024, 2048, 1 << 17, 16 << 20


def under(value: Any, closed: Container[int]) -> list[Any]:
    """`value` and what it holds, but for plain values. It does not open the objects with these ids."""
    found, pending = {id(value): value}, [value]
    for holder in pending:
        if id(holder) in closed or (len(found) > _MAX_PARTS and not isinstance(holder, torch.nn.Module)):
            continue
        for each in _parts_of(holder):
            if type(each) not in _UNSEEN and id(each) not in found:
                found[id(each)] = each
                pending.append(each)
    return list(found.values())


def marks_of(value: Any, left_out: Container[int]) -> list[Hashable]:
    """They differ after a write to what is `under` the value, except to the objects with these ids."""
    return [_mark_of(each) for each in under(value, left_out) if id(each) not in left_out]


def holders_among(objects: Iterable[Any]) -> dict[int, list[Any]]:
    """By the id of each part."""
    holders: dict[int, list[Any]] = {}
    for holder in objects:
        for each in _parts_of(holder):
            holders.setdefault(id(each), []).append(holder)
    return holders


def holds(holder: Any, part: Any) -> bool:
    return id(part) in map(id, _parts_of(holder))


def _parts_of(holder: Any) -> Collection[Any]:
    if isinstance(holder, torch.nn.Module):
        own = vars(holder)
        registered = [each for name in _REGISTRIES if name in own for each in own[name].values()]
        return registered + [each for name, each in own.items() if name not in _TORCHS_OWN]
    if isinstance(holder, _COLLECTIONS):
        items = holder.values() if isinstance(holder, dict) else holder
        return list(items) if len(holder) <= _MAX_ITEMS else ()
    is_closed = isinstance(holder, _CLOSED) or not can_hold_data(type(holder))
    return () if is_closed else attributes_of(holder).values()


def _mark_of(part: Any) -> Hashable:
    if tensors.is_state(part):
        is_read = part.numel() * part.element_size() <= _MAX_ARRAY_BYTES
        return tensors.mark_of(part, reads_weights=False), is_read and tensors.checksum(part)
    if isinstance(part, np.ndarray):
        return part.nbytes <= _MAX_ARRAY_BYTES and digests.digest(part.tobytes())
    if isinstance(part, np.generic):
        return part.tobytes()
    if isinstance(part, torch.Generator):
        return tensors.checksum(part.get_state())
    if type(part) in (random.Random, np.random.Generator, np.random.RandomState):
        return pickle.dumps(part)
    if isinstance(part, _COLLECTIONS) and _MAX_ITEMS < len(part) <= _MAX_NUMBERS:
        items = list(part.values() if isinstance(part, dict) else part)
        return digests.of_marks(items) if {int, float, bool}.issuperset(map(type, items)) else len(items)
    held = (repr(each) if type(each) in ATOMS else id(each) for each in _parts_of(part))
    return isinstance(part, _COLLECTIONS) and len(part), *held
