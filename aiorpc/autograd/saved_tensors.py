"""Lets a parameter change while graphs that saved it still await their backward.

An update first gives those graphs a copy of the old value. It finds finished graphs by walking them, which
costs nothing while there are none. Graphs that pile up are filed under the storages that they use, so that
other models' updates pass it by. A forward that is under way cannot be walked, so a handler that an update
might interrupt puts what it saves in boxes as it goes.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.autograd import exclusion
from aiorpc.autograd.gradients import nodes_under
from aiorpc.autograd.recomputing import RECOMPUTED, note_update, storage_of

_MAX_UNFILED = 64
_ANY_STORAGE = -1


class _Watched:
    __slots__ = ("__weakref__", "roots", "shelves")

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = roots
        self.shelves: list[object] = []


_lock = threading.Lock()
_graphs: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
_unfiled: weakref.WeakKeyDictionary[_Watched, None] = weakref.WeakKeyDictionary()

# By storage, the graphs and boxes that an update of it concerns. Each keeps its shelves alive.
_shelves: weakref.WeakValueDictionary[int | None, weakref.WeakSet[Any]] = weakref.WeakValueDictionary()

# For each optimizer in this process, the id of the object under whose lock it runs, or None.
_updaters: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def watch(owner: object, roots: Sequence[Any]) -> None:
    """Updates look after the graph under `roots` for as long as `owner` lives."""
    with _lock:
        watched = _graphs[owner] = _Watched(roots)
        if len(_unfiled) < _MAX_UNFILED or not _updaters:
            _unfiled[watched] = None
            return
    _file(watched)  # This one, since an older one may be in the middle of its backward.


def unwatch(owner: object) -> None:
    with _lock:
        _graphs.pop(owner, None)


def _file(watched: _Watched) -> None:
    storages = set()
    for node in nodes_under(watched.roots):
        if hasattr(node, "variable"):
            storages.add(storage_of(node.variable))
        elif _torch.is_reentrant_checkpoint(node):
            storages.add(_ANY_STORAGE)
        storages.update(storage_of(each.tensor) for each in _torch.saved_tensors(node))
    with _lock:
        watched.shelves = [_shelve(watched, storage) for storage in storages - {None}]
        _unfiled.pop(watched, None)


def _shelve(item: object, storage: int | None) -> object:
    shelf = _shelves.get(storage)
    if shelf is None:
        shelf = _shelves[storage] = weakref.WeakSet()
    shelf.add(item)
    return shelf


def add_updater(updater: object, lock_of: object | None) -> None:
    with _lock:
        _updaters[updater] = None if lock_of is None else id(lock_of)


def may_interrupt(subject: object) -> bool:
    """Whether an update can come in the middle of a handler that holds the lock of `subject`."""
    if not _updaters:
        return False
    with _lock:
        locks = set(_updaters.values())
    return None in locks or id(subject) not in locks


def boxing(*, lingers: bool = False) -> exclusion.reading:
    """Around a stretch of forward that an update may interrupt."""
    hooks = torch.autograd.graph.saved_tensors_hooks(_box, _Box.open)
    return exclusion.reading(tentative=True, lingers=lingers, inside=hooks)


def preserve(parameters: Sequence[torch.Tensor], *, everywhere: bool = False) -> None:
    """Inside `exclusion.updating`, before `parameters` change in place.

    `everywhere` takes in the graphs that no call has recorded, at the price of a search through the heap.
    """
    note_update(parameters)
    if not _graphs and not _shelves and not everywhere:
        return
    storages = {storage_of(parameter) for parameter in parameters} - {None}
    with _lock:
        unfiled = list(_unfiled)
    for watched in unfiled:
        _file(watched)
    concerned = _take_shelved(storages | {_ANY_STORAGE})
    for roots in [each.roots for each in concerned if isinstance(each, _Watched)]:
        _box_saved(roots, storages)
    if everywhere:
        _box_saved(_every_tensor(), storages)
    copies: dict[Any, torch.Tensor] = {}
    for box in concerned | _take_shelved(storages):
        if isinstance(box, _Box) and box.is_intact:
            tensor = box.tensor
            place = (storage_of(tensor), tensor.storage_offset())
            view = (place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
            if view not in copies:
                copies[view] = tensor.clone()
            box.put(copies[view])


def _take_shelved(storages: set[int | None]) -> set[Any]:
    """Once they have their copies, later updates of these storages do not concern them."""
    with _lock:
        return {item for storage in storages for item in _shelves.pop(storage, ())}


class _Box:
    """A saved tensor. torch does not check the version of one that went through hooks, so this does."""

    __slots__ = ("__weakref__", "_shelf", "_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.put(tensor.detach())
        with _lock:
            self._shelf = _shelve(self, storage_of(tensor))

    def put(self, tensor: torch.Tensor) -> None:
        self.tensor, self._version = tensor, _torch.version(tensor)

    @property
    def is_intact(self) -> bool:
        return _torch.version(self.tensor) == self._version

    def open(self) -> torch.Tensor:
        if not self.is_intact:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {self.tensor.dtype} tensor is at version {_torch.version(self.tensor)}; "
                f"expected version {self._version} instead"
            )
        return self.tensor


def _box(tensor: torch.Tensor) -> _Box:
    base = _torch.view_base(tensor)
    if base.requires_grad and base.is_leaf:
        exclusion.confirm()
    return _Box(tensor)


def _every_tensor() -> list[torch.Tensor]:
    # Not `get_objects`: holding a tuple that another thread is still building makes that thread fail.
    return [each for each in gc.get_referrers(torch.Tensor) if type(each) is torch.Tensor]


def _box_saved(roots: Sequence[Any], storages: set[int | None]) -> None:
    recomputing, is_affected = [], False
    for node in nodes_under(roots):
        if hasattr(node, "variable"):
            is_affected = is_affected or storage_of(node.variable) in storages
        elif _torch.is_reentrant_checkpoint(node):
            recomputing.append(node)
            is_affected = True  # Its parameters are not in the graph, so they may be any.
        for saved in _torch.saved_tensors(node):
            if saved.is_recomputed:
                recomputing.append(node)
            elif saved.tensor is not None and storage_of(saved.tensor) in storages and saved.is_intact():
                saved.register_hooks(_Box, _Box.open)
    for node in recomputing if is_affected else ():
        if RECOMPUTED not in node.metadata:
            node.metadata[RECOMPUTED] = node.register_prehook(_refuse_to_recompute)


def _refuse_to_recompute(_grads: object) -> None:
    raise RuntimeError(RECOMPUTED)
