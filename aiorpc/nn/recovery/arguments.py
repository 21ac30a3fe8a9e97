"""A step's arguments, as they were when it first ran.

Most are copied, since a loader may fill the same memory again, and a step may write to its batch. But one
that is part of the training state goes back to the snapshot, so the step has to write to that very one again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.nn.recovery import tensors

_DATA = torch.Tensor | np.ndarray


class State:
    """Contains the objects of this process that a recovery would now set back, and the views within them."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = {id(each): each for each in objects}
        self._spans: dict[int | None, list[range]] = {}
        for each in filter(_has_span, self._objects.values()):
            self._spans.setdefault(_torch.storage_of(each), []).append(_span_of(each))

    def __contains__(self, value: Any) -> bool:
        if id(value) in self._objects or (type(value) is np.ndarray and self._has_array(value.base)):
            return True
        spans = self._spans.get(_torch.storage_of(value), ()) if _has_span(value) else ()
        return any(each.start <= (own := _span_of(value)).start and own.stop <= each.stop for each in spans)

    def _has_array(self, base: Any) -> bool:
        return type(base) is np.ndarray and id(base) in self._objects


def _has_span(value: Any) -> bool:
    return tensors.is_state(value) and value.layout is torch.strided and not value.is_nested


def _span_of(tensor: torch.Tensor) -> range:
    """In bytes of its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + (last + 1) * tensor.element_size())


class _Shared:
    """An argument that was part of the state."""

    def __init__(self, original: Any) -> None:
        self.original, self.copy = original, _copy(original)
        self.stays = True  # Whether it still was when the step had ended.


class Arguments:
    def __init__(self, given: Any, read_state: Callable[[], State]) -> None:
        self._given, self._read_state = given, read_state
        self._shared: list[_Shared] = []
        self._stand_ins: list[tuple[Any, Any]] = []  # Copies that took the place of state, with their marks.
        state = read_state()

        def keep(value: Any) -> Any:
            if value not in state:
                return _copy_data(value)
            self._shared.append(_Shared(value))
            return self._shared[-1]

        self._kept = trees.replace(given, keep, _DATA, copy_all=True, is_leaf=state.__contains__)

    @property
    def is_unused(self) -> bool:
        return self._given is not None

    def for_a_run(self) -> Any:
        """The first run gets the originals, unless a recovery has just replaced one."""
        given, self._given, self._stand_ins = self._given, None, []
        state = self._read_state() if self._shared else State(())
        if given is not None and all(each.original in state for each in self._shared):
            return given

        def give(value: Any) -> Any:
            if type(value) is not _Shared:
                return _copy_data(value)
            if value.original in state:
                return value.original
            copy = _copy(value.copy)  # Restoring has replaced the original.
            self._stand_ins += [(copy, tensors.fingerprint(copy))] if value.stays else []
            return copy

        return trees.replace(self._kept, give, _DATA | _Shared, copy_all=True)

    def note_end(self) -> None:
        state = self._read_state() if self._shared else State(())
        for each in self._shared:
            each.stays = each.original in state

    def has_lost_writes(self) -> bool:
        """Whether the latest run wrote to a copy, where the first one wrote to the state."""
        return any(tensors.fingerprint(copy) != mark for copy, mark in self._stand_ins)


def _copy(value: Any) -> Any:
    return trees.replace(value, _copy_data, _DATA, copy_all=True)


def _copy_data(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    is_data = not isinstance(value, torch.nn.Parameter) and insides.has_data(value)
    return value.clone() if is_data and not value.requires_grad else value
