"""Spares the survey for the usual function: one that reaches only modules, constants and others like it."""

from __future__ import annotations

import sys
import types
from typing import Any

from aiorpc.codec import bytecode
from aiorpc.containers import ATOMS
from aiorpc.scripting import versions
from aiorpc.scripting.lessons import Syllabus
from aiorpc.scripting.survey import MISSING, Survey, is_constant

_MOST_REMEMBERED = 512

_known: dict[int, _Shortcut] = {}  # By the id of the code, which they keep alive.


class _Shortcut:
    """It may hold all that it has seen, since none of that is data."""

    def __init__(self, syllabus: Syllabus, functions: list[Any]) -> None:
        survey = syllabus.survey
        self.syllabus, self.root = syllabus, survey.roots[0]
        self._functions = [(each, each.__code__, each.__defaults__) for each in functions]
        seen = {variable.key: variable.target for variable in survey.variables}
        self._globals = [
            (each.__globals__, name, seen.get(((id(each.__globals__),), name), MISSING))
            for each in functions
            for name in bytecode.global_names(each.__code__)
        ]

    def holds_for(self, root: Any) -> bool:
        # One lambda stands for all that the same expression makes.
        if root is not self.root and not (
            root.__name__ == "<lambda>"
            and root.__globals__ is self.root.__globals__
            and not (root.__defaults__ or self.root.__defaults__ or root.__dict__)
        ):
            return False
        for function, code, defaults in self._functions:
            if function.__code__ is not code or function.__defaults__ is not defaults or function.__dict__:
                return False
        for namespace, name, value in self._globals:
            if namespace.get(name, MISSING) is not value:
                return False
        return versions.are_latest(self.syllabus.versions)


def syllabus_of(roots: Any) -> Syllabus:
    key = id(roots[0].__code__) if len(roots) == 1 and type(roots[0]) is types.FunctionType else 0
    if (known := _known.get(key)) is not None and known.holds_for(roots[0]):
        return known.syllabus
    syllabus = Syllabus(roots)
    if key and _is_simple(roots[0]) and (functions := _simple_functions(syllabus.survey)):
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[key] = _Shortcut(syllabus, functions)
    elif known is not None:
        _known.pop(key, None)
    return syllabus


def _simple_functions(survey: Survey) -> list[Any]:
    """None at all if the survey has found anything else."""
    functions = list(survey.roots)
    for variable in survey.variables:
        value, kind = variable.target, type(variable.target)
        if isinstance(variable.holder.target, type):
            return []
        if kind not in ATOMS and not is_constant(value, kind):
            if kind is not types.FunctionType or not _is_simple(value):
                return []
            functions.append(value)
    return functions


def _is_simple(function: Any) -> bool:
    if function.__closure__ or function.__dict__ or function.__kwdefaults__:
        return False
    module = sys.modules.get(function.__globals__.get("__name__"))
    is_for_good = getattr(module, "__dict__", None) is function.__globals__
    return is_for_good and ATOMS.issuperset(map(type, function.__defaults__ or ()))
