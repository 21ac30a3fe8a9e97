"""Lets one trainer update parameters that other trainers' passes are using.

An update waits until no thread computes, and first gives pending graphs the values that they have saved:

- The graphs of calls, and of backward passes under way, are walked. The update looks for them, so nothing
  is done while there are none.
- A forward under way cannot be walked. A handler that an update may interrupt boxes what it saves.
- Nobody knows the graphs of another context's own code. The old values are kept for that context, and its
  backward puts them in.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import frames, storage_of
from aiorpc.autograd import checkpoint
from aiorpc.autograd.graphs import nodes_under
from aiorpc.concurrency import leases
from aiorpc.concurrency.executor import blocking
from aiorpc.runtime import hooks
from aiorpc.runtime.handlers import HandlerRequest
from aiorpc.runtime.operations import Fetching
from aiorpc.v1 import exchange_pb2 as pb

# Readers and updates. Each side enters its own table and then looks at the other's, so a reader takes no lock
# while there is no update.

_LAPSE_SECONDS = 1.0

_lock = threading.Lock()
_changed = threading.Condition(_lock)
_readers: dict[_Reader, float] = {}  # When each one's claim lapses.
_updates: dict[updating, float] = {}  # Until when new readers let each go first.
_is_updating = False


class _Reader:
    """Holds updates off while its thread computes. As the thread's lease, it lets go during a call."""

    _seconds = math.inf
    _outer: leases.Lease | None = None

    def acquire(self) -> None:
        _readers[self] = time.monotonic() + self._seconds
        if _updates:
            self._give_way()

    def _give_way(self) -> None:
        with _lock:
            _readers.pop(self, None)
            _changed.notify_all()
            # Not for ever: the update may be waiting for a reader that is waiting for this one.
            while _updates and (left := max(_updates.values()) - time.monotonic()) > 0:
                _changed.wait(left)
            while _is_updating:
                _changed.wait()
            _readers[self] = time.monotonic() + self._seconds

    def release(self) -> None:
        _readers.pop(self, None)
        if _updates:
            with _lock:
                _changed.notify_all()


class backward(_Reader):
    """Surrounds a run of the autograd engine from `roots`."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.pending_roots = roots

    def __enter__(self) -> None:
        self._outer = leases.this_thread.lease
        if self._outer is not None:
            self._outer.release()
        leases.this_thread.lease = self
        try:
            _runs.add(self)
            _readers[self] = math.inf
            if _updates:
                self._give_way()
            if old_values:
                restore(self.pending_roots)
            if checkpoint.misfit:
                checkpoint.refuse_under(self.pending_roots)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        _runs.discard(self)
        _readers.pop(self, None)
        if _updates:
            self.release()
        leases.this_thread.lease = self._outer
        if self._outer is not None:
            self._outer.acquire()


class reading(_Reader):
    """Surrounds a stretch of a handler. With `boxes`, it boxes the tensors that are saved for backward.

    A handler has to claim before it touches a parameter, but may never touch any and block for good. So its
    claim lapses, unless it has saved a parameter or is in a module's forward. One that `lingers` goes on
    after a block that has not raised, until any thread calls `release`.
    """

    def __init__(self, *, boxes: bool = False, lingers: bool = False) -> None:
        self._seconds, self._lingers, self.thread = _LAPSE_SECONDS, lingers, threading.get_ident()
        self._saving: Any = contextlib.nullcontext()
        if boxes:
            self._saving = torch.autograd.graph.saved_tensors_hooks(_box, _Box.open)

    def __enter__(self) -> None:
        self._saving.__enter__()
        self._outer = leases.this_thread.lease
        if self._outer is not None:
            self._outer.release()
        self.acquire()
        leases.this_thread.lease = self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._saving.__exit__()
        if self._lingers and error_type is None:
            _readers[self] = math.inf
        else:
            self.release()
        leases.this_thread.lease = self._outer
        if self._outer is not None:
            self._outer.acquire()

    def confirm(self) -> None:
        """Keeps the claim from lapsing."""
        if _readers.get(self) != math.inf:
            with _lock:
                while _is_updating:
                    _changed.wait()
                _readers[self] = math.inf


class updating:
    """Runs the block while no other thread reads or updates."""

    def __enter__(self) -> None:
        global _is_updating
        self._outer, leases.this_thread.lease = leases.this_thread.lease, None
        if self._outer is not None:
            self._outer.release()
        with _lock:
            _updates[self] = time.monotonic() + 2 * _LAPSE_SECONDS
            self._has_turn = not _is_updating and not _readers
            _is_updating |= self._has_turn
        try:
            if not self._has_turn:
                with blocking(), _lock:
                    while (left := self._seconds_to_wait()) > 0 or _is_updating:
                        _changed.wait(left if 0 < left < math.inf else None)
                    _is_updating = self._has_turn = True
        except BaseException:
            self.__exit__()
            raise

    def _seconds_to_wait(self) -> float:
        return _seconds_claimed()

    def __exit__(self, *_: object) -> None:
        global _is_updating
        while self._has_turn and _just_kept:
            _just_kept.pop().outdate()
        with _lock:
            del _updates[self]
            _is_updating &= not self._has_turn
            _changed.notify_all()
        if self._outer is not None:
            self._outer.acquire()
        leases.this_thread.lease = self._outer


class between_passes(updating):
    """For reading what nodes have saved, which a pass frees without the GIL. It may raise `TimeoutError`."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _LAPSE_SECONDS

    def _seconds_to_wait(self) -> float:
        if not _is_updating and not any(isinstance(each, backward) for each in _readers.copy()):
            return 0
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


def _seconds_claimed() -> float:
    claims = _readers.copy()
    left = max(claims.values(), default=0) - time.monotonic()
    if left > 0:
        return left
    # Without gradients nothing is saved, and so nothing confirms a claim.
    return _LAPSE_SECONDS * any(
        isinstance(each, reading) and frames.is_in_forward(each.thread) for each in claims
    )


# Copies for the graphs that are known.

_MAX_UNINDEXED = 64  # Past it, a call indexes its own graph, or one update would pay for them all.
_ANY_STORAGE = -1
_weak_refs_of = operator.attrgetter("data")  # Iterating over a `WeakSet` fails if another thread adds to it.

_runs: set[backward] = set()
_unindexed: set[weakref.ref[Any]] = set()  # The pending graphs that are not in `_users`.
# By storage, the graphs and boxes that an update of it concerns. They keep their own sets alive.
_users: weakref.WeakValueDictionary[int | None, weakref.WeakSet[Any]] = weakref.WeakValueDictionary()
_users_lock = threading.Lock()
_indexed: dict[weakref.ref[Any], list[object]] = {}  # The graphs in `_users`, each with its sets.


def add_graph(graph: Any) -> None:
    """Its `pending_roots` await their backward, and are None once that has run."""
    if len(_unindexed) > _MAX_UNINDEXED and _updaters:
        _index(graph)
    else:
        _unindexed.add(weakref.ref(graph, _unindexed.discard))


def discard_graph(graph: Any) -> None:
    _unindexed.discard(weakref.ref(graph))


def _index(graph: Any) -> None:
    if graph is not None and (roots := graph.pending_roots):
        sets = [_add_user(graph, storage) for storage in _storages_under(roots)]
        _indexed[weakref.ref(graph, _indexed.pop)] = sets


def preserve(parameters: Sequence[torch.Tensor], other_contexts: Collection[object] = ()) -> None:
    """Gives pending graphs the present values. Call it inside `updating`, before `parameters` change.

    `other_contexts` are objects that live as long as the other open contexts of this process.
    """
    if checkpoint.pending:
        checkpoint.note_update(parameters)
    if other_contexts:
        _keep_old_values(parameters, other_contexts)
    if not (_runs or _weak_refs_of(_users) or _unindexed):
        return
    storages = set(map(storage_of, parameters)) - {None}
    for ref in _unindexed.copy():
        _index(ref())
        _unindexed.discard(ref)
    users = _take_users(storages | {_ANY_STORAGE})
    for each in (*_runs.copy(), *users):
        if not isinstance(each, _Box) and (roots := each.pending_roots):
            _box_saved(roots, storages)
    copies: dict[Any, torch.Tensor] = {}
    for box in users | _take_users(storages):
        if isinstance(box, _Box) and box.is_intact:
            tensor = box.tensor
            place = (storage_of(tensor), tensor.storage_offset())
            view = (place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
            if view not in copies:
                copies[view] = tensor.clone()
            box.put(copies[view])


def _storages_under(roots: Sequence[Any]) -> set[int | None]:
    storages = set()
    for node in nodes_under(roots):
        if hasattr(node, "variable"):
            storages.add(storage_of(node.variable))
        elif _torch.is_reentrant_checkpoint(node):
            storages.add(_ANY_STORAGE)  # Its parameters are not in the graph.
        storages.update(storage_of(each.tensor) for each in _torch.saved_tensors(node))
    return storages - {None}


def _add_user(user: object, storage: int | None) -> object:
    with _users_lock:
        users = _users.setdefault(storage, weakref.WeakSet())
        users.add(user)
    return users


def _take_users(storages: set[int | None]) -> set[Any]:
    """Removes them from the index: once they have their copies, later updates do not concern them."""
    with _users_lock:
        return {user for storage in storages for user in _users.pop(storage, ())}


class _Box:
    """A saved tensor. torch does not check the version of one that went through hooks, so this does."""

    __slots__ = ("__weakref__", "_users", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.put(tensor.detach())
        self._users = _add_user(self, storage_of(tensor))

    def put(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor, _torch.version(tensor)

    @property
    def is_intact(self) -> bool:
        return _torch.version(self.tensor) == self.version

    def open(self) -> torch.Tensor:
        if not self.is_intact:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {self.tensor.dtype} tensor is at version {_torch.version(self.tensor)}; "
                f"expected version {self.version} instead"
            )
        return self.tensor


def unboxed(held: Any) -> Any:
    return held.tensor if type(held) is _Box else held


def _box(tensor: torch.Tensor) -> _Box:
    base, reader = _torch.view_base(tensor), leases.this_thread.lease
    if base.requires_grad and base.is_leaf and isinstance(reader, reading):
        reader.confirm()
    return _Box(tensor)


def _box_saved(roots: Sequence[Any], storages: set[int | None]) -> None:
    recomputing, is_affected = [], False
    for node in nodes_under(roots):
        if hasattr(node, "variable"):
            is_affected = is_affected or storage_of(node.variable) in storages
        elif checkpoint.recomputes(node):
            recomputing.append(node)
            is_affected = is_affected or _torch.is_reentrant_checkpoint(node)
        for saved in _torch.saved_tensors(node):
            if storage_of(saved.tensor) in storages and saved.is_intact():
                saved.register_hooks(_Box, _Box.open)
    for node in recomputing if is_affected else ():
        checkpoint.refuse_to_recompute(node)


# Old values for the graphs that are not known.

_MAX_OLD_BYTES = 256 << 20
_MAX_OLD_UPDATES = 1000

old_values: dict[int, deque[list[_OldValue]]] = {}  # By the id of a context's object, for the latest updates.
_just_kept: list[_OldValue] = []


class _OldValue:
    """A copy of the memory that a parameter spans."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter, self.version = parameter, _torch.version(parameter)
        self.storage, self._offset = storage_of(parameter), parameter.storage_offset()
        last = sum((size - 1) * step for size, step in zip(parameter.shape, parameter.stride(), strict=True))
        self.data = parameter.as_strided([last + 1], [1]).clone()

    def outdate(self) -> None:
        """Makes torch see the update. An optimizer that writes to `.data`, or a fused one, may not have."""
        if _torch.version(self.parameter) == self.version:
            torch.autograd.graph.increment_version(self.parameter)

    def view_like(self, saved: torch.Tensor) -> torch.Tensor | None:
        offset = saved.storage_offset() - self._offset
        if saved.dtype != self.data.dtype or saved.is_neg() or not 0 <= offset < len(self.data):
            return None
        view = self.data.as_strided(saved.shape, saved.stride(), offset)
        return view.conj() if saved.is_conj() else view


def _keep_old_values(parameters: Sequence[torch.Tensor], contexts: Collection[object]) -> None:
    with _torch.ignoring_subclasses():
        aliases = [each.detach() for each in parameters if storage_of(each) is not None and each.numel()]
    values = [_OldValue(each) for each in aliases if type(each) is torch.Tensor]
    _just_kept.extend(values)
    size = sum(each.data.nbytes for each in values)
    count = max(2 * len(contexts), min(_MAX_OLD_UPDATES, _MAX_OLD_BYTES // max(size, 1)))
    for context in contexts if values else ():
        if (earlier := old_values.get(id(context))) is None:
            weakref.finalize(context, old_values.pop, id(context))
        old_values[id(context)] = deque([*(earlier or ()), values], count)


def restore(roots: Sequence[Any]) -> None:
    """Gives a graph the old values of the parameters that have been updated since it saved them."""
    kept: dict[int | None, set[_OldValue]] = {}
    for updates in list(old_values.values()):
        for values in updates:
            for value in values:
                kept.setdefault(value.storage, set()).add(value)

    def box_old(now: int, then: int, tensor: torch.Tensor) -> _Box:
        box = _Box(tensor)
        candidates = kept.get(storage_of(tensor), ()) if box.version == now else ()
        box.version = then
        for value in candidates:
            if value.version == then and (old := value.view_like(tensor)) is not None:
                box.put(old)
        return box

    for saved in (each for node in nodes_under(roots) for each in _torch.saved_tensors(node)):
        tensor = saved.tensor  # An older torch does not show one that has changed.
        if tensor is not None and storage_of(tensor) not in kept:
            continue
        if versions := saved.versions_if_changed():
            saved.register_hooks(functools.partial(box_old, *versions), _Box.open)
        elif tensor is not None and all(
            _torch.version(tensor) != _torch.version(each.parameter) for each in kept[storage_of(tensor)]
        ):
            raise RuntimeError(
                "this forward used a parameter's .data, which another trainer's step may have changed since. "
                "Use .detach() instead."
            )


# Handlers.

_RECORD, _BACKWARD = pb.GRAD_MODE_RECORD, pb.OPERATION_BACKWARD

# By the id of each optimizer in this process, the id of the object under whose lock it runs, or None.
_updaters: dict[int, int | None] = {}
update_locks = _updaters.values()


def add_updater(updater: object, lock_of: object | None) -> None:
    """Makes handlers ready for an update in their middle, but for those that hold the lock of `lock_of`."""
    _updaters[id(updater)] = None if lock_of is None else id(lock_of)
    weakref.finalize(updater, _updaters.pop, id(updater), None)


def _may_interrupt(subject: object) -> bool:
    """Whether an update can come in the middle of a handler that holds the lock of `subject`."""
    return bool(update_locks) and (None in update_locks or id(subject) not in update_locks)


def forward(module: object) -> contextlib.AbstractContextManager[None]:
    """Surrounds a forward with gradients, in an unrecorded handler that holds the lock of `module`."""
    return reading(boxes=True) if _may_interrupt(module) else contextlib.nullcontext()


def _saves(request: Any) -> bool:
    return request.fields.grad == _RECORD and request.allows_grad


def _around_steps(request: Any) -> Any:
    """Guards a coroutine or a generator, which holds no object's lock."""
    fields = request.fields
    if update_locks and (fields.grad == _RECORD or not (fields.grad or fields.operation == _BACKWARD)):
        return functools.partial(reading, boxes=_saves(request))
    return None


hooks.around_steps.append(_around_steps)


class KeepUpdatesAway(hooks.HandlerHook):
    """Holds updates off while the handler computes, and until its result has been copied.

    It comes after the hook that records the call, so that updates can find the graph once it lets go.
    """

    _reader: reading | None = None

    def around_steps(self, request: Any) -> None:
        self.close()

    def on_start(self, request: Any, args: Any) -> reading | None:
        # A batch has only steps.
        if not isinstance(request, HandlerRequest) or not _may_interrupt(request.subject):
            return None
        is_packed_next = not (request.is_async or request.is_stream or request.guard)
        reader = reading(boxes=_saves(request) and not isinstance(request, Fetching), lingers=is_packed_next)
        self._reader = reader if is_packed_next else None
        return reader

    def on_outcome(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.release()
