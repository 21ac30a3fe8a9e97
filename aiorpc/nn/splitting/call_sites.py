"""Finds the syntax of the call that a running function is making."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from aiorpc.codec import bytecode

_SIMPLE_STATEMENTS = (ast.Assign, ast.Expr, ast.Return)
# No block that could catch an error, since the variables would be those of an earlier moment.
_BLOCKS = (ast.For, ast.While, ast.If)
_MODES = ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "record_function")
_OPERANDS_OF = (ast.Call, ast.keyword, ast.Subscript, ast.Attribute, ast.Tuple, ast.BinOp, ast.UnaryOp)
_SEE_ALL_VARIABLES = frozenset({"locals", "vars", "eval", "exec", "breakpoint"})


class CallSite(NamedTuple):
    body: list[ast.stmt]  # Of the function.
    statements: list[ast.stmt]  # Those around the call, outermost first.
    expressions: list[ast.AST]  # Likewise. The last is the call.
    last_reads: dict[str, int]  # The last line that reads each variable.


def of(frame: types.FrameType) -> CallSite | None:
    """Finds the call that a frame is making in its function's source.

    None if the source is missing or stale, or the call stands in an unusual place.
    """
    return _find(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(maxsize=1024)
def _find(code: types.CodeType, filename: str, offset: int, line: int) -> CallSite | None:
    if not code.co_flags & inspect.CO_OPTIMIZED or _SEE_ALL_VARIABLES.intersection(code.co_names):
        return None
    tree, compiled = _parse("".join(linecache.getlines(filename)))
    if _summary(code) not in compiled:
        return None
    paths = [path for path in _paths_to_calls(tree, line) if _is_made_at(path[-1], code, offset, line)]
    if len(paths) != 1:
        return None
    (path,) = paths
    functions = [
        at for at, node in enumerate(path) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    if not functions:
        return None
    function, *inside = path[functions[-1] :]
    statements = [node for node in inside if isinstance(node, ast.stmt)]
    expressions = inside[len(statements) :]
    if not (
        statements
        and isinstance(statements[-1], _SIMPLE_STATEMENTS)
        and all(isinstance(node, _BLOCKS) or _only_sets_a_mode(node) for node in statements[:-1])
        and all(isinstance(node, _OPERANDS_OF) for node in expressions)
    ):
        return None
    reads = sorted((name.lineno, name.id) for name in _names_read(function))
    return CallSite(function.body, statements, expressions, {name: line for line, name in reads})  # type: ignore[attr-defined]


def _only_sets_a_mode(node: ast.stmt) -> bool:
    managers = (ast.unparse(item.context_expr).partition("(")[0] for item in getattr(node, "items", ()))
    return isinstance(node, ast.With) and all(each.rpartition(".")[2] in _MODES for each in managers)


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> tuple[ast.Module, set[tuple[object, ...]]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given at the import.
            tree = ast.parse(source)
            code = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return ast.Module([], []), set()
    return tree, set(map(_summary, bytecode.with_nested(code)))


def _summary(code: types.CodeType) -> tuple[object, ...]:
    constants = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
    return code.co_code, code.co_names, code.co_varnames, repr(constants), *code.co_lines()


def _paths_to_calls(node: ast.AST, line: int) -> Iterator[list[ast.AST]]:
    if getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line):
        if isinstance(node, ast.Call):
            yield [node]
        for child in ast.iter_child_nodes(node):
            yield from ([node, *path] for path in _paths_to_calls(child, line))


def _is_made_at(call: ast.AST, code: types.CodeType, offset: int, line: int) -> bool:
    if not hasattr(code, "co_positions"):  # Python 3.10 knows only lines.
        return True
    _, last_line, _, last_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (last_line, last_column) == (call.end_lineno, call.end_col_offset)  # type: ignore[attr-defined]


def _names_read(function: ast.AST) -> Iterator[ast.Name]:
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target
