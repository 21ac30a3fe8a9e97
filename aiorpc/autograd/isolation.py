"""Lets a parameter change while graphs that saved it still await their backward.

An update first gives those graphs a copy of the old value. It finds finished graphs by walking them, which
costs nothing while there are none. Graphs that pile up are filed under the storages that they use, so that
other models' updates pass it by. A forward that is under way cannot be walked, so a handler that an update
might interrupt puts what it saves in boxes as it goes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import frames
from aiorpc.autograd.checkpoint import RECOMPUTED, note_update, storage_of
from aiorpc.autograd.graphs import nodes_under
from aiorpc.codec import Encoded
from aiorpc.concurrency import leases
from aiorpc.concurrency.executor import blocking
from aiorpc.runtime import hooks
from aiorpc.runtime.handlers import NO_SUBJECT, HandlerRequest, Outcome
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.operations import Fetching
from aiorpc.v1 import exchange_pb2 as pb

_LAPSE_SECONDS = 1.0

_turns = threading.Lock()
_changed = threading.Condition(_turns)
_readers: dict[reading, float] = {}  # When each one's claim lapses.
_waiting: dict[object, float] = {}  # Until when new readers let each update go first.
_updating = False


class reading:
    """Holds updates off. A tentative reader does so only briefly, until it calls `confirm`.

    One that `lingers` goes on after a block that has not raised, until any thread calls `release`. The block
    also runs `inside` that context manager.
    """

    def __init__(self, *, tentative: bool = False, lingers: bool = False, inside: Any = None) -> None:
        self._seconds = _LAPSE_SECONDS if tentative else math.inf
        self._lingers, self._inside = lingers, inside
        self.thread = threading.get_ident()

    def __enter__(self) -> None:
        if self._inside is not None:
            self._inside.__enter__()
        self._outer = leases.this_thread.lease
        if self._outer is not None:
            self._outer.release()
        self.acquire()
        leases.this_thread.lease = self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._inside is not None:
            self._inside.__exit__()
        if self._lingers and error_type is None:
            with _turns:
                _readers[self] = math.inf
        else:
            self.release()
        leases.this_thread.lease = self._outer
        if self._outer is not None:
            self._outer.acquire()

    def acquire(self) -> None:
        with _turns:
            # Not for ever: the update may be waiting for a reader that is waiting for this one.
            while _waiting and (left := max(_waiting.values()) - time.monotonic()) > 0:
                _changed.wait(left)
            while _updating:
                _changed.wait()
            _readers[self] = time.monotonic() + self._seconds

    def confirm(self) -> None:
        if _readers.get(self) != math.inf:
            with _turns:
                while _updating:
                    _changed.wait()
                _readers[self] = math.inf

    def release(self) -> None:
        with _turns:
            _readers.pop(self, None)
            if _waiting:
                _changed.notify_all()


def confirm() -> None:
    reader = leases.this_thread.lease
    if isinstance(reader, reading):
        reader.confirm()


class updating:
    """Runs the block while no other thread reads or updates."""

    def __enter__(self) -> None:
        global _updating
        self._outer, leases.this_thread.lease = leases.this_thread.lease, None
        if self._outer is not None:
            self._outer.release()
        with _turns:
            is_free = not _updating and not _readers
            _updating |= is_free
        try:
            if not is_free:
                with blocking():
                    _wait_to_update()
        except BaseException:
            self._read_again()
            raise

    def __exit__(self, *_: object) -> None:
        global _updating
        with _turns:
            _updating = False
            _changed.notify_all()
        self._read_again()

    def _read_again(self) -> None:
        if self._outer is not None:
            self._outer.acquire()
        leases.this_thread.lease = self._outer


def _seconds_claimed() -> float:
    left = max(_readers.values(), default=0) - time.monotonic()
    if left > 0 or not _readers:
        return left
    # Without gradients nothing is saved, and so nothing confirms a claim.
    return _LAPSE_SECONDS * any(frames.is_in_forward(each.thread) for each in _readers)


def _wait_to_update() -> None:
    global _updating
    ticket = object()
    with _turns:
        _waiting[ticket] = time.monotonic() + 2 * _LAPSE_SECONDS
        try:
            while (left := _seconds_claimed()) > 0 or _updating:
                _changed.wait(left if 0 < left < math.inf else None)
        finally:
            del _waiting[ticket]
        _updating = True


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


def forward(module: object) -> contextlib.AbstractContextManager[Any]:
    """Around a forward that runs outside a recorded call, under the lock of `module`."""
    return boxing() if may_interrupt(module) else contextlib.nullcontext()


def boxing(*, lingers: bool = False) -> reading:
    """Around a stretch of forward that an update may interrupt."""
    boxes = torch.autograd.graph.saved_tensors_hooks(_box, _Box.open)
    return reading(tentative=True, lingers=lingers, inside=boxes)


def preserve(parameters: Sequence[torch.Tensor], other_contexts: Iterable[object] = ()) -> None:
    """Inside `updating`, before `parameters` change in place.

    `other_contexts` are the open ones of other trainers, who may have used the parameters outside any call.
    """
    note_update(parameters)
    everywhere = bool(other_contexts)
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
        confirm()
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


class _Reading(HandlerHook):
    """Keeps optimizers' steps away while the handler computes, and until its result has been copied."""

    _reader: reading | None = None

    def __init__(self, *, records: bool) -> None:
        self._records = records

    def around_steps(self, request: HandlerRequest) -> Any:
        self.close()
        if not may_interrupt(NO_SUBJECT):
            return None
        if self._records and request.allows_grad:
            return boxing
        return functools.partial(reading, tentative=True)

    def on_start(self, request: HandlerRequest, args: Any) -> Any:
        # A batch has only steps.
        if not isinstance(request, HandlerRequest) or not may_interrupt(request.subject):
            return None
        is_packed_next = not (request.is_async or request.is_stream or request.guard)
        if self._records and request.allows_grad and not isinstance(request, Fetching):
            reader = boxing(lingers=is_packed_next)
        else:
            reader = reading(tentative=True, lingers=is_packed_next)
        self._reader = reader if is_packed_next else None
        return reader

    def on_outcome(self, request: HandlerRequest, outcome: Outcome, encoded: Encoded | None) -> None:
        self.close()

    def close(self) -> None:
        if (reader := self._reader) is not None:
            self._reader = None
            reader.release()


def on_request(request: IncomingRequest) -> None:
    fields = request.fields
    if not request.runs_code or (fields.operation == pb.OPERATION_BACKWARD and not fields.grad):
        return
    if fields.grad == pb.GRAD_MODE_RECORD:
        request.hooks = (*request.hooks, _Reading(records=True))
    elif not fields.grad:
        target = request.connection.refs.values.get(fields.target)
        if may_interrupt(getattr(target, "value", NO_SUBJECT)):
            request.hooks = (*request.hooks, _Reading(records=False))


def attach() -> None:
    hooks.on_request.append(on_request)
