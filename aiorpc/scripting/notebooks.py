"""Notices that a notebook cell has been run again.

That assigns its variables again, which no look at them can show: `model = None` leaves `model` as it was at
home, and has to reset it on a worker that has loaded one.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import types
import weakref
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Cells:
    """The definitions that a notebook's cells have made in one namespace."""

    def __init__(self) -> None:
        self._defined: dict[str, weakref.ref[Any]] = {}

    def assigned_again(self, code: types.CodeType, namespace: dict[str, Any]) -> list[str]:
        """The names that the cell of some new `code` assigns, if that cell has been run again."""
        if code.co_filename == namespace.get("__file__"):
            return []
        defined, assigned = _names_bound("".join(linecache.getlines(code.co_filename)))
        is_rerun = False
        for name in defined:
            earlier, now = self._defined.get(name), namespace.get(name)
            with contextlib.suppress(TypeError):  # A decorator may return anything.
                self._defined[name] = weakref.ref(now)
                is_rerun |= earlier is not None and earlier() is not now
        return assigned if is_rerun else []


@functools.lru_cache(maxsize=16)
def _names_bound(source: str) -> tuple[list[str], list[str]]:
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return [], []
    assignments = [each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign) and each.value]
    names = [node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name)]
    return (
        [each.name for each in statements if isinstance(each, _DEFINITIONS)],
        [name.id for name in names if isinstance(name.ctx, ast.Store)],
    )
