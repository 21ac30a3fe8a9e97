"""Tells from a script's source whether a variable's new value was computed from its old one.

No look at the variable shows that. Yet `total = 0` may replace what a worker has counted, and `total += 1`
may not.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from typing import Any

Assignments = dict[str, list[ast.expr | None]]  # The values that each name is given; None for an update.


def is_update(holder: Any, name: str, value: Any) -> bool:
    """Whether the source updates the variable somewhere, and nothing else in it can have given `value`."""
    is_class = isinstance(holder, type)
    namespace = getattr(sys.modules.get(holder.__module__), "__dict__", {}) if is_class else holder
    key = f".{name}" if is_class else name
    if isinstance(cells := dict.get(namespace, "_ih"), list):  # IPython's. The latest that assigns it counts.
        found = next(
            filter(None, (_assignments_in(cell).get(key) for cell in reversed(cells) if name in cell)), []
        )
    else:
        source = "".join(linecache.getlines(str(dict.get(namespace, "__file__"))))
        found = _assignments_in(source).get(key, [])
    return None in found and not any(each is not None and _may_give(each, value) for each in found)


def _may_give(expression: ast.expr, value: Any) -> bool:
    return not isinstance(expression, ast.Constant) or (type(expression.value), expression.value) == (
        type(value),
        value,
    )


@functools.lru_cache(maxsize=256)
def _assignments_in(source: str) -> Assignments:
    """An attribute's name starts with a dot, whoever has it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: Assignments = {}
    values: dict[ast.AST, Any] = {}
    for node in ast.walk(tree):  # Statements come before their parts.
        if isinstance(node, ast.AugAssign):
            values[node.target] = None
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            read = set(map(_key_of, ast.walk(node.value)))
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                values[target] = None if _key_of(target) in read - {None} else node.value
        elif (key := _key_of(node)) is not None and isinstance(node.ctx, ast.Store):  # type: ignore[attr-defined]
            found.setdefault(key, []).append(values.get(node, node))
    return found


def _key_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return f".{node.attr}" if isinstance(node, ast.Attribute) else None
