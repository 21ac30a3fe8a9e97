"""A step's arguments, as they were when its turn came.

A finished step runs again on copies, since a loader may have filled the same memory again. But what is part
of the training state goes back to the snapshot, so the step has to write to that very object again. A step
that was interrupted gets all its own arguments, set back, since the program has yet to see what it writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.nn.recovery import tensors
from aiorpc.nn.splitting import contents

_DATA = torch.Tensor | np.ndarray


class Replaced(Exception):
    """A step changes an argument that was part of the state, and that restoring has replaced."""


class State:
    """Contains the objects of this process that a recovery would now set back, and what shares their data."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = {id(each): each for each in objects}
        spans = list(filter(None, map(_span_of, self._objects.values())))
        self._spaces, self._starts, self._stops = np.array(spans, np.uint64).reshape(-1, 3).T

    def __contains__(self, value: Any) -> bool:
        if id(value) in self._objects or (span := _span_of(value)) is None:
            return id(value) in self._objects
        space, start, stop = span
        return bool(((self._spaces == space) & (self._starts < stop) & (self._stops > start)).any())


def _span_of(value: Any) -> tuple[int, int, int] | None:
    """A device's storage, or 0 for host memory, with the first of its bytes there and the one past them."""
    space, strides = 0, None
    if type(value) is np.ndarray and value.size:
        start, size, strides = value.__array_interface__["data"][0], value.itemsize, list(value.strides)
    elif tensors.is_state(value) and _torch.storage_of(value) and not value.is_nested and value.numel():
        start, size = value.data_ptr(), value.element_size()
        if not value.is_cpu:
            space, start = _torch.storage_of(value) or 0, int(value.storage_offset()) * size
        strides = [each * size for each in value.stride()]
    if strides is None:
        return None
    reaches = [(length - 1) * stride for length, stride in zip(value.shape, strides, strict=True)]
    backwards = sum(each for each in reaches if each < 0)
    return space, start + backwards, start + sum(reaches) - backwards + size


class _Shared:
    """An argument that was part of the state."""

    def __init__(self, original: Any) -> None:
        self.original, self.copy = original, _copy(original)
        self.is_replaced = False  # Since it was passed, and before the step could finish.
        self.is_written = False  # Whether the step has changed it, and left it in the state.


class Arguments:
    def __init__(self, given: Any, read_state: Callable[[], State]) -> None:
        self._given, self._read_state = given, read_state
        self._has_run = False
        self._shared: list[_Shared] = []
        self._data: list[tuple[Any, Any]] = []  # The other tensors and arrays, with their copies.
        state = read_state()
        self._containers = [
            (each, trees.children(each).copy())  # type: ignore[union-attr]
            for each in trees.containers(given, state.__contains__)
        ]

        def keep(value: Any) -> Any:
            if value in state:
                self._shared.append(_Shared(value))
                return self._shared[-1]
            self._data.append((value, copy := _copy_data(value)))
            return copy

        self._kept = trees.replace(given, keep, _DATA, copy_all=True, is_leaf=state.__contains__)

    def for_a_run(self) -> Any:
        state = self._read_state() if self._shared else State(())
        if self._given is None:
            return trees.replace(self._kept, lambda each: _again(each, state), _DATA | _Shared, copy_all=True)
        for each in self._shared:
            each.is_replaced = each.original not in state
            if each.is_replaced and self._has_run and _differ(each.original, each.copy):
                raise Replaced
        if self._has_run:
            self._set_back()
        self._has_run = True
        return self._given

    def _set_back(self) -> None:
        for container, children in self._containers:
            trees.set_children(container, children)
        for original, copy in (pair for pair in self._data if pair[0] is not pair[1]):
            if isinstance(original, np.ndarray):
                if _differ(original, copy):  # It may be read-only.
                    contents.restore(original, copy)
            elif original.requires_grad or _differ(original, copy):
                tensors.put_back(original, copy.detach(), copy.grad, copy.requires_grad)

    def finish(self) -> None:
        """The step has run to its end for the first time."""
        changed = [each for each in self._shared if _differ(each.original, each.copy)]
        if any(each.is_replaced for each in changed):
            raise Replaced
        state = self._read_state() if changed else State(())
        for each in changed:
            each.is_written = each.original in state
        self._given, self._containers, self._data = None, [], []


def _again(value: Any, state: State) -> Any:
    if type(value) is not _Shared:
        return _copy_data(value)
    if value.original in state:
        return value.original
    if value.is_written:
        raise Replaced
    return _copy(value.copy)


def _differ(one: Any, other: Any) -> bool:
    """Of a value and its copy, which share all but their containers and data."""

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            is_read = tensors.is_state(leaf) and not isinstance(leaf, torch.nn.Parameter)
            return (tuple(leaf.shape), tensors.checksum(leaf)) if is_read and not leaf.is_nested else None
        return leaf if isinstance(leaf, np.ndarray) else id(leaf)

    marks = (trees.fingerprint(trees.replace(each, mark)) for each in (one, other))
    return one is not other and bool(next(marks) != next(marks))


def _copy(value: Any) -> Any:
    return trees.replace(value, _copy_data, _DATA, copy_all=True)


def _copy_data(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.nn.Parameter) or not insides.has_data(value) or not value.is_leaf:
        return value
    copy = value.detach().clone()
    if value.requires_grad:
        copy.requires_grad_().grad = None if value.grad is None else value.grad.clone()
    if type(value) is torch.Tensor:
        vars(copy).update(vars(value))
    return copy
