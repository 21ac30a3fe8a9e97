"""A step's arguments, as they were when its turn came.

A finished step runs again on copies, since a loader may have filled the same memory again. But what is part
of the training state goes back to the snapshot, so the step has to write to that very object again. A step
that was interrupted gets all its own arguments, set back, since the program has yet to see what it writes.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.nn.recovery import belongings, tensors
from aiorpc.nn.splitting import contents
from aiorpc.scripting import digests
from aiorpc.utils.objects import ABSENT, ATOMS

Marks = dict[Hashable, Any]

_DATA = torch.Tensor | np.ndarray
_REPLACED = (
    "a step's argument is a changing part of a kept object, and restoring has not set it back in place. "
    "Pass the whole object to the step"
)


class Refused(Exception):
    """A step cannot get the right arguments again."""


class State:
    """Contains the objects of this process that a recovery would now set back, and what shares their data."""

    def __init__(self, kept: dict[int, Any], listed: Sequence[Any] = (), likely: Sequence[Any] = ()) -> None:
        """Only the `kept` ones, which go by their ids, are always set back in place."""
        self.kept, self._listed, self._likely = kept, listed, likely
        self._objects = kept | {id(each): each for each in (*listed, *likely)}
        spans = {key: span for key, each in self._objects.items() if (span := _span_of(each))}
        self._with_spans = list(spans)
        self._spaces, self._starts, self._stops = np.array(list(spans.values()), np.uint64).reshape(-1, 3).T

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._objects or bool(self._sharing_data_with(value))

    def _sharing_data_with(self, value: Any) -> list[Any]:
        if (span := _span_of(value)) is None:
            return []
        space, start, stop = span
        found = np.flatnonzero((self._spaces == space) & (self._starts < stop) & (self._stops > start))
        return [self._objects[self._with_spans[at]] for at in found]

    def links_to(self, value: Any) -> list[tuple[Any, Any]]:
        """Each holder and its part, on all ways from a kept object to this value."""
        links, pending = [], [value, *self._sharing_data_with(value)]
        seen = set(map(id, pending))
        for part in pending:
            for holder in () if id(part) in self.kept else self._holders.get(id(part), ()):
                links.append((holder, part))
                if id(holder) not in seen:
                    seen.add(id(holder))
                    pending.append(holder)
        return links

    @functools.cached_property
    def _holders(self) -> dict[int, list[Any]]:
        return belongings.holders_among(self._likely)

    def surely_has(self, value: Any) -> bool:
        return value in self._sure

    @functools.cached_property
    def _sure(self) -> State:
        return State(self.kept, self._listed)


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


class Passed:
    """The arguments of a step that waits for another, while the program goes on."""

    def __init__(self, given: Any) -> None:
        self._containers = _children_in(given)
        data = (each for each in trees.leaves(given, _DATA) if not isinstance(each, torch.nn.Parameter))
        self._marks = [(leaf, _mark(leaf)) for leaf in data]

    def raise_if_changed(self, state: State) -> None:
        """No copy would help: an earlier step's write is meant for this one, and a loader's is not."""
        changed = [each for each, children in self._containers if trees.has_changed(each, children)]
        changed += [leaf for leaf, mark in self._marks if _mark(leaf) != mark]
        if not all(map(state.surely_has, changed)):
            raise RuntimeError(
                "an argument changed while its step waited for another; await a step before you refill its "
                "batch, or before you start one that reads what it writes"
            )


class _Earlier:
    """A value, and a copy of it as it was."""

    def __init__(
        self, original: Any, copy_of: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
    ) -> None:
        self.original = original
        self._containers = _children_in(original, is_leaf)
        self._data: list[tuple[Any, Any]] = []

        def keep(value: Any) -> Any:
            if isinstance(copy := copy_of(value), _DATA) and copy is not value:
                self._data.append((value, copy))
            return copy

        self.copy = trees.replace(original, keep, _DATA, copy_all=True, is_leaf=is_leaf)

    def has_more_items(self) -> bool:
        return any(
            trees.has_changed(each, children) if isinstance(each, deque) else len(each) > len(children)
            for each, children in self._containers
            if isinstance(each, list | deque)
        )

    def set_back(self) -> None:
        for container, children in self._containers:
            trees.set_children(container, children)
        for original, copy in self._data:
            _set_back(original, copy)


class _Shared(_Earlier):
    """An argument that no copy can stand for: a part of the state, or a result with its graph."""

    def __init__(self, original: Any, state: State) -> None:
        inside = (each for leaf in trees.leaves(original) for each in belongings.under(leaf, state.kept))
        self._kept = state.kept.keys() & map(id, inside)  # Their changes are not the argument's.
        super().__init__(original, self._copy_of)
        self.is_kept = original in state
        self.is_replaced = False  # Since it was passed, and before the step could finish.
        self.is_written = False  # Whether the step has changed it, and left it in the state.
        self._links = state.links_to(original)
        self._is_cut_off = False  # Whether restoring has broken one of them.
        self._restored: set[Hashable] = set()  # The keys of the marks that restoring has been seen to change.
        self._first_marks = self.marks()

    def _is_a_kept_weight(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Parameter) and id(value) in self._kept

    def _copy_of(self, value: Any) -> Any:
        return value if self._is_a_kept_weight(value) else _copy_data(value)

    def marks(self) -> Marks:
        """By the path of each container and leaf."""
        marks: Marks = {}
        pending: list[tuple[tuple[Any, ...], Any]] = [((), self.original)]
        opened = set()
        for path, each in pending:
            if (children := trees.children(each)) is None:
                marks[path] = self._mark_leaf(each)
            elif id(each) not in opened:
                opened.add(id(each))
                marks[path] = list(children)
                pending += (((*path, key), child) for key, child in children.items())
        return marks

    def _mark_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, _DATA):
            return None if self._is_a_kept_weight(leaf) else _mark(leaf)
        return repr(leaf) if type(leaf) in ATOMS else (id(leaf), belongings.marks_of(leaf, self._kept))

    @property
    def is_left_behind(self) -> bool:
        return self._is_cut_off and not self._restored

    def changes(self) -> set[Hashable]:
        return _differing(self.marks(), self._first_marks)

    def has_only_weights(self) -> bool:
        return bool(self._data) and all(isinstance(each, torch.nn.Parameter) for each, _ in self._data)

    def finish(self, state: State, *, has_changed: bool) -> None:
        self.is_written = has_changed and self.original in state
        is_listed = self._data and all(state.surely_has(each) for each, _ in self._data)
        if is_listed and (self.is_written or self.has_only_weights()):
            self.copy = ABSENT  # It may be as large as the model, and restoring sets the original back.
        if not (self.is_written or self.copy is ABSENT or self.copy is self.original):
            self._links = []  # They may lead through a loader's old batches.
        self._data = self._containers = []

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Only its effect tells whether loading a state dict of copies sets an attribute back."""
        marks, links = self.marks(), [each for each in self._links if belongings.holds(*each)]
        try:
            yield
        finally:
            self._restored |= _differing(self.marks(), marks)
            self._is_cut_off |= not all(belongings.holds(*each) for each in links)

    def for_a_repeat(self, state: State) -> Any:
        changes = self.changes()
        if not (self.is_written or changes):
            return self.original
        if self.is_written or self.copy is ABSENT:
            is_set_back = changes <= self._restored and not self.is_left_behind
            if self.original in state and (is_set_back or state.surely_has(self.original)):
                return self.original
            is_unsaved = self.original in state and not (self._restored or self._is_cut_off)
            if not is_unsaved or self.copy is ABSENT:
                raise Refused(_REPLACED)
        elif self.copy is self.original and self.is_left_behind:
            raise Refused(_REPLACED)
        return trees.replace(self.copy, self._copy_of, _DATA, copy_all=True)


class Arguments:
    def __init__(self, given: Any, state: State, read_state: Callable[[], State], *, on_a_loop: bool) -> None:
        self._read_state, self._is_on_a_loop = read_state, on_a_loop
        self._has_run = False
        self._shared: list[_Shared] = []

        def copy_of(value: Any) -> Any:
            if value not in state and getattr(value, "is_leaf", True):
                return _copy_data(value)
            self._shared.append(_Shared(value, state))
            return self._shared[-1]

        given = _Earlier(given, copy_of, state.__contains__)
        self._copy = given.copy
        self._given: _Earlier | None = given  # Until the step has finished.

    def for_a_run(self) -> Any:
        state = self._read_state() if self._shared else State({})
        if self._given is None:
            return trees.replace(self._copy, lambda each: _again(each, state), _DATA | _Shared, copy_all=True)
        for each in self._shared:
            each.is_replaced = each.is_kept and (each.original not in state or each.is_left_behind)
        if self._has_run:
            self._set_back(self._given)
        self._has_run = True
        return self._given.original

    def _set_back(self, given: _Earlier) -> None:
        changed = [each for each in self._shared if each.changes()]
        if any(each.is_replaced for each in changed):
            raise Refused(_REPLACED)
        if self._is_on_a_loop and given.has_more_items():
            raise Refused(
                "a list among the arguments of an interrupted step has new items, which may be the step's or "
                "another task's. Pass the step a copy, and have it return what it would add"
            )
        for each in (given, *changed):
            each.set_back()

    def finish(self) -> None:
        """The step has run to its end for the first time."""
        changed = [each for each in self._shared if each.changes()]
        if any(each.is_replaced for each in changed):
            raise Refused(_REPLACED)
        is_needed = changed or any(each.has_only_weights() for each in self._shared)
        state = self._read_state() if is_needed else State({})
        for each in self._shared:
            each.finish(state, has_changed=each in changed)
        self._given = None

    def around_restoring(self) -> list[contextlib.AbstractContextManager[None]]:
        return [each.restoring() for each in self._shared]


def _again(value: Any, state: State) -> Any:
    return value.for_a_repeat(state) if type(value) is _Shared else _copy_data(value)


def _children_in(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[Any, Any]]:
    return [(each, dict(trees.children(each) or {})) for each in trees.containers(value, is_leaf)]


def _differing(one: Marks, other: Marks) -> set[Hashable]:
    return {key for key in one.keys() | other.keys() if one.get(key, ABSENT) != other.get(key, ABSENT)}


def _mark(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, digests.digest(leaf.tobytes())
    if not insides.has_data(leaf) or leaf.is_nested or torch.nn.parameter.is_lazy(leaf):
        return None
    grad = _mark(leaf.grad) if leaf.is_leaf and leaf.grad is not None else None
    return tuple(leaf.shape), leaf.is_leaf, leaf.requires_grad, tensors.checksum(leaf), grad


def _set_back(original: Any, copy: Any) -> None:
    if isinstance(original, np.ndarray):
        if _mark(original) != _mark(copy):  # It may be read-only.
            contents.restore(original, copy)
        return
    may_hide_a_change = original.requires_grad or not copy.is_cpu
    if not (may_hide_a_change and copy.is_leaf) and _mark(original) == _mark(copy):
        return
    if not (original.is_leaf and copy.is_leaf):
        original.detach_()
    if copy.is_leaf:
        tensors.put_back(original, copy.detach(), copy.grad, copy.requires_grad)
    else:
        with torch.enable_grad():
            contents.overwrite(original, copy)


def _copy_data(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if not insides.has_data(value) or torch.nn.parameter.is_lazy(value):
        return value
    copy = value.detach().clone()
    if not value.is_leaf:
        with torch.enable_grad():
            copy.requires_grad_().register_hook(_refuse_a_gradient)
            return copy.clone()
    if isinstance(value, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, requires_grad=False)
    if value.requires_grad:
        copy.requires_grad_().grad = None if value.grad is None else value.grad.clone()
    if type(value) is torch.Tensor:
        vars(copy).update(vars(value))
    return copy


def _refuse_a_gradient(_: torch.Tensor) -> NoReturn:
    raise RuntimeError("a step ran again after an argument with a graph had changed; make it inside the step")
