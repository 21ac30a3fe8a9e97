"""Numbers the states of the objects in object graphs.

An object gets a new version when it has changed, or when anything that it holds has. All versions of one
piece of data share an *identity*, by which a worker finds the object to merge the change into.

The user's objects are not kept alive. One that takes no weak reference, such as a list, is known by its id
and its contents for as long as something that is known holds it. Data that no code reaches any more is
given up, apart from the latest, which the next lambda may well capture again, and what workers have changed.
Such a list is held, and let go once nothing else refers to it.
"""

from __future__ import annotations

import functools
import gc
import itertools
import math
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from aiorpc import lazy
from aiorpc.codec import Reference
from aiorpc.scripting import digests
from aiorpc.scripting.notebooks import Cells
from aiorpc.scripting.object_graph import EarlierGraphs, Globals, ObjectGraph, ObjectNode, Variable
from aiorpc.utils.forking import on_fork
from aiorpc.utils.garbage import ids_of_garbage

_SMALL_BYTES = 1024
_HELD_BYTES = 1 << 20
_IDLE_BYTES = 64 << 20
_UNCHECKED_BYTES = 8 << 20  # Pinning this much pays for a look at all that is held.

_patches = lazy.module("aiorpc._torch.patches")
_numbers = itertools.count(1)
_records: dict[Hashable, _Record] = {}
_dead: deque[_Record] = deque()
_orphans: list[_Record] = []  # They have just lost a parent. The graph being read may give them another.
_idle: OrderedDict[_Record, tuple[int, int]] = OrderedDict()  # With its size, and when it fell idle.
_to_check: OrderedDict[_Record, None] = OrderedDict()  # Held ones that are idle or pinned, in turn.
_let_go: list[object] = []  # They end outside the lock, since a finalizer may make a call.
_idle_bytes = _unchecked_bytes = _graphs_built = 0
_lock = threading.Lock()
_sender_id = os.urandom(16)


class Version:
    """Workers keep what it stands for as long as this object lives. A later one has a higher number."""

    __slots__ = ("__weakref__", "doubts", "identity", "is_written", "loads", "number")

    def __init__(self, identity: Version | None = None, doubts: int = 0, loads: int = 0) -> None:
        """A variable's identity lasts until it is assigned. For the counts, see `VersionInfo`."""
        self.number, self.identity, self.doubts, self.loads = next(_numbers), identity, doubts, loads
        self.is_written = False  # For an identity: whether a worker has changed its object.


Versions = dict[Hashable, Version]  # By the key of each node.


class _Record:
    """An object as it was in the last graph that had it, with its version."""

    __slots__ = (
        "cells",
        "children",
        "constants",
        "doubts",
        "held",
        "hook_keys",
        "identity",
        "is_pinned",
        "is_root",
        "key",
        "loads",
        "marks",
        "names",
        "parents",
        "size",
        "version",
        "watch",
        "weight",
    )

    def __init__(self, node: ObjectNode, is_data: bool) -> None:
        self.key = node.key
        self.marks: bytes | None = None
        self.version: Version | None = None  # None if it is out of date.
        self.children: list[_Record] = []
        self.parents: set[_Record] = set()
        self.constants: object = None
        self.held: object = None  # The object itself, if only that can tell it from the next with its id.
        self.identity: Version | None = None
        self.doubts = self.loads = 0
        self.hook_keys = node.hook_keys
        self.weight = math.inf  # What holding it would keep alive.
        self.names: set[str] = set()  # Of its variables.
        self.cells = Cells() if type(node) is Globals else None
        self.watch: weakref.ref[Any] | None = None
        if type(node) is not Variable and type(owner := _owner_of(node)).__weakrefoffset__:
            self.watch = weakref.ref(owner, functools.partial(_on_death, self))
        self.is_root = type(node) is Variable or (
            self.watch is not None and not is_data
        )  # It needs no parent.
        self.is_pinned = False  # Nor does it then, as it has a worker's changes.
        self.size = 0

    def update(self, node: ObjectNode, nodes: dict[Hashable, ObjectNode]) -> None:
        children = list(map(_records.__getitem__, node.children))
        if node.marks == self.marks and children == self.children:
            return
        self.expire()
        if type(node) is Variable:
            self.identity = None
        elif self.identity is not None and self.watch is None and self.held is None:
            self._question_identity(node, children, nodes)
        if node.hook_keys != self.hook_keys:  # They cannot be merged.
            self.doubts, self.hook_keys = self.doubts + 1, node.hook_keys
        self.constants, self.marks, self.size = node.constants, node.marks, node.size + _SMALL_BYTES
        self._adopt(children)

    def _question_identity(
        self, node: ObjectNode, children: list[_Record], nodes: dict[Hashable, ObjectNode]
    ) -> None:
        """Checks that the node is still the same object. The old one may have died and left it its id."""
        has_parent = any(each.key in nodes and self.key in nodes[each.key].children for each in self.parents)
        has_child = type(node.target) is types.CellType or not set(children).isdisjoint(self.children)
        if not has_parent and (not has_child or type(node.target) is types.CellType):
            self.identity = None
        elif not (has_parent and has_child):
            self.doubts += 1

    def renew(self, node: ObjectNode, is_data: bool, is_derived: bool) -> None:
        """Gives it a version. Its children come first, if they can."""
        if is_derived or not (is_data or type(node) is Variable or type(node.target) is types.CellType):
            self.identity = None
        else:
            self.identity = self.identity or Version()
        self.version = Version(self.identity, self.doubts, self.loads)
        is_light = is_data and not is_derived
        self.weight = self.size + sum(each.weight for each in self.children) if is_light else math.inf
        if not self.is_pinned:
            self.held = node.target if self.watch is None and self.weight < _HELD_BYTES else None

    def expire(self) -> None:
        pending = [self]
        for record in pending:
            record.version = None
            pending += (parent for parent in record.parents if parent.version is not None)

    def _adopt(self, children: list[_Record]) -> None:
        left, self.children = set(self.children).difference(children), children
        for child in children:
            child.parents.add(self)
        for child in left:
            child.parents.discard(self)
            if not child.is_root:
                _orphans.append(child)

    def is_reached(self) -> bool:
        """Counting parents is not enough, since containers may hold each other."""
        pending, seen = [self], {self}
        while pending:
            if (record := pending.pop()).is_root or record.is_pinned or record in _idle:
                return True
            pending += (new := record.parents - seen)
            seen |= new
        return False

    def with_data_under(self) -> set[_Record]:
        found, pending = {self}, [self]
        for record in pending:
            pending += (new := {each for each in record.children if not each.is_root} - found)
            found |= new
        return found

    @property
    def is_written(self) -> bool:
        return (identity := self.identity) is not None and identity.is_written

    def is_in_use(self) -> bool:
        """Whether the program still has the object."""
        return self.watch is not None or (self.held is not None and sys.getrefcount(self.held) > 2)

    def pin(self) -> None:
        _wake(self)
        self.is_pinned = True
        if self.held is not None:
            _to_check[self] = None

    def forget_all(self) -> None:
        """Forgets the object and the data that only it holds, which would otherwise fall idle in turn."""
        pending = [self]
        for record in pending:
            children = record.children
            record.forget()
            pending += (each for each in children if each.marks is not None and not each.is_reached())

    def forget(self) -> None:
        if _records.get(self.key) is self:
            del _records[self.key]
            _wake(self)
            self.expire()
            self._adopt([])
            if self.held is not None:
                _let_go.append(self.held)
            self.held = self.constants = self.identity = self.watch = self.marks = None
            _dead.extend(_records[self.key, name] for name in self.names)


class _Token:
    """Ends with the globals of an `exec`, which as a plain dict take no weak reference."""


def _owner_of(node: ObjectNode) -> Any:
    """The object whose death ends a node's record."""
    target = node.target
    if type(node) is Globals:
        module = sys.modules.get(target.get("__name__"))
        if getattr(module, "__dict__", None) is target:
            return module
        return target.setdefault("__aiorpc__", _Token()) if type(target) is dict else target
    return target.__handle__ if issubclass(type(target), Reference) else target  # `release` drops the handle.


def build_graph(roots: Sequence[Any]) -> ObjectGraph:
    """Finds all that the roots reach. That runs the user's code, so no lock is held."""
    graph = ObjectGraph(roots, _Records())
    if graph.has_modules:
        _patches.watch_loading(_on_loaded)
    return graph


def _on_loaded(tensor: Any, source: Any) -> None:
    if (record := _records.get(id(tensor))) is not None and digests.overwrites(source, tensor):
        with _lock:
            record.loads += 1
            record.expire()
        _bury_if_free()


def are_latest(versions: Versions) -> bool:
    if _to_check:
        _free_dropped(1)
    for key, version in versions.items():
        if (record := _records.get(key)) is None or record.version is not version:
            return False
    return True


def reconcile(graph: ObjectGraph) -> Versions:
    _free_dropped(len(graph.nodes))
    with _lock:
        _bury_dead()
        versions = _reconcile(graph)
    _bury_if_free()
    return versions


def pin_written(captured: Sequence[Any]) -> None:
    """Lets the next lambda find what a worker has written to these objects."""
    global _unchecked_bytes
    with _lock:
        for obj in captured:
            record = _records.get(id(obj))
            if record is None or record.is_pinned or record.watch is not None or not record.is_written:
                continue
            if type(obj) is not types.CellType:  # A new function starts from the script's cells.
                record.held = obj
                record.pin()
                _unchecked_bytes += sum(each.size for each in record.with_data_under())
    _bury_if_free()


class _Records(EarlierGraphs):
    def names_sent(self, holder: Hashable) -> Collection[str]:
        record = _records.get(holder)
        return () if record is None else record.names

    def has_written_parts(self, container: Hashable) -> bool:
        record = _records.get(container)
        return record is not None and any(each.is_written for each in record.with_data_under() - {record})


def _reconcile(graph: ObjectGraph) -> Versions:
    global _graphs_built
    nodes, _graphs_built = graph.nodes, _graphs_built + 1
    new = [node for key, node in nodes.items() if key not in _records]
    for node in new:
        _records[node.key] = _Record(node, node.key in graph.data)
    for node in new:
        if type(node) is Variable:
            _records[node.holder.key].names.add(node.name)
        elif type(node.target) is types.FunctionType and node.children:
            _expire_if_rerun(node.target, _records[node.children[0]])
    records = list(map(_records.__getitem__, nodes))
    for record, node in zip(records, nodes.values(), strict=True):
        record.update(node, nodes)
        if record in _idle:
            _wake(record)
    if outdated := [record for record in reversed(records) if record.version is None]:
        # A tensor with a history is no object to keep up to date: each version stands in another graph.
        derived = {node.key for node in graph.differentiable if node.target.grad_fn is not None}
        for record in outdated:
            record.renew(nodes[record.key], record.key in graph.data, record.key in derived)
    return {record.key: record.version for record in records}  # type: ignore[misc]


def _expire_if_rerun(function: types.FunctionType, holder: _Record) -> None:
    code = _records.get(id(function.__code__))
    if holder.cells is not None and code is not None and code.version is None:
        for name in holder.names.intersection(
            holder.cells.assigned_again(function.__code__, function.__globals__)
        ):
            _records[holder.key, name].expire()
            _records[holder.key, name].identity = None


def _on_death(record: _Record, _: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """Queues a dead object's record for removal.

    It runs on any thread, maybe one that has the lock. At exit, this module's globals may be gone.
    """
    if not is_exiting():
        _dead.append(record)
        _bury_if_free()


def _bury_if_free() -> None:
    while (_dead or _orphans or _let_go) and _lock.acquire(blocking=False):
        try:
            _bury_dead()
            ending, _let_go[:] = _let_go[:], ()
        finally:
            _lock.release()
        ending.clear()


def _bury_dead() -> None:
    while _dead or (_orphans and not _let_go):  # An orphan looks in use as long as its parent lives.
        if _dead:
            _dead.popleft().forget()
        elif _records.get((orphan := _orphans.pop()).key) is not orphan:
            pass
        elif orphan.is_pinned and not orphan.is_in_use():
            orphan.forget()
        elif not orphan.is_reached():
            is_safe = orphan.watch is not None or not any(each.watch for each in orphan.with_data_under())
            _leave_idle(orphan) if is_safe and orphan.is_in_use() else orphan.forget()


def _leave_idle(record: _Record) -> None:
    global _idle_bytes
    size = sum(each.size for each in record.with_data_under())
    _idle[record] = size, _graphs_built
    _idle_bytes += size
    if record.held is not None:
        _to_check[record] = None
    oldest, (_, since) = next(iter(_idle.items()))
    while _idle_bytes > _IDLE_BYTES and since < _graphs_built:
        if oldest.is_in_use() and any(each.is_written for each in oldest.with_data_under()):
            oldest.pin()
        else:
            oldest.forget_all()
        oldest, (_, since) = next(iter(_idle.items()))


def _free_dropped(looks: int | None) -> None:
    """Nothing tells when the program drops a list. So each call pays for some looks at the held ones."""
    global _unchecked_bytes
    if not (_to_check and _lock.acquire(blocking=False)):
        return
    try:
        if looks is None or _unchecked_bytes >= _UNCHECKED_BYTES:
            looks, _unchecked_bytes = None, 0
            in_cycles = ids_of_garbage((each.held for each in _to_check if each.is_pinned), _is_held)
            _dead.extend(each for each in _to_check if each.key in in_cycles)
        for record in list(itertools.islice(_to_check, looks)):
            _to_check.move_to_end(record)
            if not record.is_in_use():
                _dead.append(record)
    finally:
        _lock.release()
    _bury_if_free()


def _is_held(obj: object) -> bool:
    return (record := _records.get(id(obj))) is not None and record.held is obj


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """For a program that has stopped making calls."""
    if phase == "stop" and info["generation"] == 2:
        _free_dropped(None)


def _wake(record: _Record) -> None:
    global _idle_bytes
    _to_check.pop(record, None)
    _idle_bytes -= _idle.pop(record, (0,))[0]


def sender_id() -> bytes:
    """Version numbers mean something only together with this."""
    return _sender_id


def _after_fork() -> None:
    global _lock, _sender_id
    _lock, _sender_id = threading.Lock(), os.urandom(16)


on_fork(after_in_child=_after_fork)
gc.callbacks.append(_after_collection)
