"""Numbers the states of the objects that surveys find.

An object gets a new version when it has changed, or when anything that it holds has. Workers then rebuild it
from its unchanged parts, and a call that is running keeps the old one.

The user's objects are not kept alive. One that takes no weak reference, such as a list, is known by its id
and its contents for as long as something that is known holds it.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from aiorpc.codec import Reference
from aiorpc.scripting.notebooks import Cells
from aiorpc.scripting.survey import Globals, Sight, Survey, Variable

_SMALL_BYTES = 1024

_numbers = itertools.count(1)
_records: dict[Hashable, _Record] = {}
_dead: deque[_Record] = deque()
_lock = threading.Lock()


class Version:
    """Workers keep what it stands for as long as this object lives. A later one has a higher number."""

    __slots__ = ("__weakref__", "number")

    def __init__(self) -> None:
        self.number = next(_numbers)


Versions = dict[Hashable, Version]  # By the key of each sight.


class _Record:
    """What the last survey saw of an object."""

    __slots__ = ("cells", "children", "held", "key", "marks", "names", "parents", "version", "watch")

    def __init__(self, sight: Sight) -> None:
        self.key = sight.key
        self.marks: bytes | None = None
        self.version: Version | None = None  # None if it is out of date.
        self.children: list[_Record] = []
        self.parents: set[_Record] = set()
        self.held: object = None
        self.names: set[str] = set()  # Of its variables.
        self.cells = Cells() if type(sight) is Globals else None
        self.watch: weakref.ref[Any] | None = None
        if type(sight) is not Variable and type(owner := _owner_of(sight)).__weakrefoffset__:
            self.watch = weakref.ref(owner, functools.partial(_on_death, self))

    def update(self, sight: Sight) -> None:
        children = list(map(_records.__getitem__, sight.children))
        if sight.marks == self.marks and children == self.children:
            return
        self.expire()
        # Holding an empty list tells it from another that would get its id, and costs nothing.
        is_slight = self.watch is None and not children and sys.getsizeof(sight.target) < _SMALL_BYTES
        self.held = sight.constants, sight.target if is_slight else None
        self.marks = sight.marks
        self._adopt(children)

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
            if child.watch is None and not child.parents:
                _orphans.append(child)

    def forget(self) -> None:
        if _records.get(self.key) is self:
            del _records[self.key]
            self.expire()
            self._adopt([])
            self.held = self.watch = None
            _orphans.extend(_records[self.key, name] for name in self.names)


_orphans: list[
    _Record
] = []  # Records that nothing held a moment ago. The survey under way may hold them again.


class _Token:
    """Ends with the globals of an `exec`, which as a plain dict take no weak reference."""


def _owner_of(sight: Sight) -> Any:
    """What the record ends with."""
    target = sight.target
    if type(sight) is Globals:
        module = sys.modules.get(target.get("__name__"))
        if getattr(module, "__dict__", None) is target:
            return module
        return target.setdefault("__aiorpc__", _Token()) if type(target) is dict else target
    return target.__handle__ if issubclass(type(target), Reference) else target  # `release` drops the handle.


def take_survey(roots: Sequence[Any]) -> Survey:
    """This runs the user's code, and so holds no lock."""
    return Survey(roots, _names_sent)


def are_latest(versions: Versions) -> bool:
    for key, version in versions.items():
        if (record := _records.get(key)) is None or record.version is not version:
            return False
    return True


def reconcile(survey: Survey) -> Versions:
    with _lock:
        _bury_dead()
        versions = _reconcile(survey)
    _bury_if_free()
    return versions


def _names_sent(holder: Hashable) -> Collection[str]:
    record = _records.get(holder)
    return () if record is None else record.names


def _reconcile(survey: Survey) -> Versions:
    sights = survey.sights
    new = [sight for key, sight in sights.items() if key not in _records]
    for sight in new:
        _records[sight.key] = _Record(sight)
    for sight in new:
        if type(sight) is Variable:
            _records[sight.holder.key].names.add(sight.name)
        elif type(sight.target) is types.FunctionType and sight.children:
            _expire_if_rerun(sight.target, _records[sight.children[0]])
    records = list(map(_records.__getitem__, sights))
    for record, sight in zip(records, sights.values(), strict=True):
        record.update(sight)
    versions = {}
    for record in records:
        version = versions[record.key] = record.version or Version()
        record.version = version
    return versions


def _expire_if_rerun(function: types.FunctionType, holder: _Record) -> None:
    code = _records.get(id(function.__code__))
    if holder.cells is not None and code is not None and code.version is None:
        for name in holder.names.intersection(
            holder.cells.assigned_again(function.__code__, function.__globals__)
        ):
            _records[holder.key, name].expire()


def _on_death(record: _Record, _: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """On any thread, and maybe on one that has the lock. At exit, this module's globals may be gone."""
    if not is_exiting():
        _dead.append(record)
        _bury_if_free()


def _bury_if_free() -> None:
    while (_dead or _orphans) and _lock.acquire(blocking=False):
        try:
            _bury_dead()
        finally:
            _lock.release()


def _bury_dead() -> None:
    while _dead or _orphans:
        if _dead:
            _dead.popleft().forget()
        elif not (orphan := _orphans.pop()).parents:
            orphan.forget()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
