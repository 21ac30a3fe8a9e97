"""Reads and writes what an object holds: its items, and its fields. Code has fields too: its variables."""

from __future__ import annotations

import types
from collections import deque
from typing import Any

import numpy as np
import torch

from aiorpc._torch.modules import HOOK_ATTRIBUTES
from aiorpc.codec import bytecode
from aiorpc.utils.objects import ABSENT, attributes_of, set_attribute, set_entry

PLACE = "_aiorpc_place"  # The attribute in which a module notes where it runs.
STAYS_AT_HOME = HOOK_ATTRIBUTES | {PLACE, "forward"}  # Of a module's attributes.
CONTAINERS = (tuple, list, dict, set, deque, bytearray)

_GLOBAL = "global "
OPERATIONS = ("__call__", "__getitem__", "__setitem__", "__getattr__", "__iter__", "__len__")


def is_split(module: torch.nn.Module) -> bool:
    return any(PLACE in vars(each) for each in module.modules())


def items_of(target: Any) -> list[Any]:
    """A container's items. For a dict those are its keys, and then its values."""
    if isinstance(target, dict):
        return [*target.keys(), *target.values()]
    return list(target) if isinstance(target, CONTAINERS) else []


def fields_of(target: Any) -> dict[str, Any]:
    """An object's attributes that can travel. A function's include the globals that it mentions."""
    if type(target) in CONTAINERS:
        return {}
    if isinstance(target, torch.nn.Module):
        return {name: value for name, value in vars(target).items() if name not in STAYS_AT_HOME}
    if isinstance(target, type):
        return {name: value for name, value in vars(target).items() if name[:2] != "__" or name in OPERATIONS}
    fields = attributes_of(target)
    if type(target) is types.FunctionType:
        names, namespace = bytecode.global_names(target.__code__), target.__globals__
        fields.update((_GLOBAL + name, namespace[name]) for name in names if name in namespace)
    return fields


def set_field(target: Any, name: str, value: Any) -> None:
    """Sets one of `fields_of(target)`, or deletes it if the value is `ABSENT`."""
    if isinstance(target, type):
        delattr(target, name) if value is ABSENT else setattr(target, name, value)
    elif type(target) is types.FunctionType and name.startswith(_GLOBAL):
        set_entry(target.__globals__, name.removeprefix(_GLOBAL), value)
    else:
        set_attribute(target, name, value)


def refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if values.requires_grad:
        if values.shape != tensor.shape:
            raise TypeError("a module on a worker reshaped, in place, an argument that needs gradients")
        tensor.copy_(values)
    elif (values.shape, values.dtype) == (tensor.shape, tensor.dtype):
        tensor.detach().copy_(values)
    else:
        tensor.data = values.to(tensor.device)


def restore(target: Any, like: Any) -> None:
    """Makes an object that only its pickle describes equal to another."""
    if isinstance(target, np.ndarray) and target.shape == like.shape:
        target[...] = like
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = like.bit_generator.state
    elif hasattr(target, "__setstate__"):
        target.__setstate__(like.__reduce_ex__(4)[2])
    elif getattr(like, "__dict__", None):
        vars(target).update(vars(like))
    else:
        raise TypeError(
            f"a {type(target).__name__} was changed in place, and its copy in the other process cannot be; "
            "return the new value instead"
        )


def are_equal(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    if tensor.is_nested:
        return all(map(are_equal, tensor.detach().unbind(), other.unbind()))
    if tensor.layout is not torch.strided:
        return are_equal(tensor.detach().to_dense(), other.to_dense())
    if (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(tensor, other) or bool(((tensor == other) | tensor.isnan() & other.isnan()).all())
