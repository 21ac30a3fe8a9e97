"""Spares the usual functions and classes an `ObjectGraph`: they reach only code, modules and constants."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

from aiorpc.codec import bytecode, definitions
from aiorpc.scripting import versions
from aiorpc.scripting.bundles import CodeSnapshot
from aiorpc.scripting.object_graph import MISSING, ObjectNode, content_of
from aiorpc.utils.objects import ATOMS

_MOST_REMEMBERED = 512
_UNCHANGING = (types.CodeType, property, classmethod, staticmethod)

_known: dict[int, Shortcut] = {}  # By the id of the code, which they keep alive.


class Shortcut:
    """A snapshot without data, with a quick test of whether it still holds. It may keep its objects alive."""

    def __init__(self, snapshot: CodeSnapshot, nodes: list[ObjectNode]) -> None:
        self.snapshot = snapshot
        functions = [each.target for each in nodes if type(each.target) is types.FunctionType]
        seen = {variable.key: variable.target for variable in snapshot.graph.variables}
        self._functions = [(each, each.__code__, each.__defaults__) for each in functions]
        self._globals = [
            (each.__globals__, name, seen.get(((id(each.__globals__),), name), MISSING))
            for each in functions
            for name in bytecode.global_names(each.__code__)
        ]
        self._cells = [(each.target, each.content) for each in nodes if type(each.target) is types.CellType]
        classes = [each.target for each in nodes if isinstance(each.target, type)]
        self._classes = [(each, each.__bases__, list(vars(each).values())) for each in classes]

    @classmethod
    def of(cls, snapshot: CodeSnapshot) -> Shortcut | None:
        """The shortcut for a snapshot, or None if that has anything which could change unnoticed."""
        nodes = [each for each in snapshot.graph.nodes.values() if type(each) is ObjectNode]
        return cls(snapshot, nodes) if all(_is_simple(each.target) for each in nodes) else None

    def is_for_good(self) -> bool:
        """Whether holding it keeps no class, captured value or namespace alive."""
        namespaces = (function.__globals__ for function, *_ in self._functions)
        return not (self._cells or self._classes) and all(
            getattr(sys.modules.get(each.get("__name__", "")), "__dict__", None) is each
            for each in namespaces
        )

    def holds_for(self, roots: Sequence[Any]) -> bool:
        own = self.snapshot.graph.roots
        if len(roots) != len(own) or not (all(map(operator.is_, roots, own)) or _is_twin(roots, own)):
            return False
        for function, code, defaults in self._functions:
            if function.__code__ is not code or function.__defaults__ is not defaults or function.__dict__:
                return False
        for namespace, name, value in self._globals:
            if namespace.get(name, MISSING) is not value:
                return False
        for cell, content in self._cells:
            if content_of(cell) is not content:
                return False
        for cls, bases, values in self._classes:
            now = vars(cls).values()
            if (
                cls.__bases__ is not bases
                or len(now) != len(values)
                or not all(map(operator.is_, now, values))
            ):
                return False
        return versions.are_latest(self.snapshot.versions)


def snapshot_of(roots: Any) -> CodeSnapshot:
    key = id(roots[0].__code__) if len(roots) == 1 and type(roots[0]) is types.FunctionType else 0
    if (known := _known.get(key)) is not None and known.holds_for(roots):
        return known.snapshot
    snapshot = CodeSnapshot(roots)
    is_simple = key and not roots[0].__closure__ and not snapshot.graph.data
    if is_simple and (shortcut := Shortcut.of(snapshot)) and shortcut.is_for_good():
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[key], snapshot.kept_code = shortcut, {}
    elif known is not None:
        _known.pop(key, None)
    return snapshot


def _is_twin(roots: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether two lambdas come from one expression and capture nothing, so that either can stand for both."""
    new, old = roots[0], others[0]
    if len(roots) > 1 or type(new) is not types.FunctionType or new.__name__ != "<lambda>":
        return False
    has_extras = new.__closure__ or new.__defaults__ or old.__defaults__ or new.__kwdefaults__ or new.__dict__
    return new.__code__ is old.__code__ and new.__globals__ is old.__globals__ and not has_extras


def _is_simple(obj: Any) -> bool:
    if type(obj) is not types.FunctionType:
        return type(obj) in _UNCHANGING or type(obj) is types.CellType or isinstance(obj, type)
    is_bare = not (obj.__dict__ or obj.__kwdefaults__ or definitions.is_wrapper(obj))
    return is_bare and ATOMS.issuperset(map(type, obj.__defaults__ or ()))
