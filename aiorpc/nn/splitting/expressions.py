"""Evaluates the expressions of a running function, as far as that needs no code of the user's."""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from aiorpc.nn.splitting.outputs import Output, flat
from aiorpc.utils.objects import ABSENT, ATOMS

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_MUTABLE = (list, dict, OrderedDict)
_MODULE_SEQUENCES = (nn.ModuleList, nn.Sequential)
_ITERATORS = (enumerate, zip, reversed)


class Unknowable(Exception):
    """Raised for a value that only running the code would give."""


class Evaluator:
    def __init__(self, frame: types.FrameType) -> None:
        snapshot = frame.f_locals
        self.variables = dict(snapshot)
        if type(snapshot) is dict:  # Before Python 3.13 the frame keeps it, and so its tensors.
            snapshot.clear()
        self._code, self._globals = frame.f_code, frame.f_globals
        self.holders: list[Any] = []  # The mutable objects that were looked into.

    def value(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(id=name):
                return self._variable(name)
            case ast.Constant(value=constant):
                return constant
            case ast.Call():
                return self.call(self.value(node.func), *self.arguments(node))
            case ast.Attribute(value=holder, attr=name):
                return self._attribute(self.value(holder), name)
            case ast.Subscript(value=holder, slice=key):
                return self._item(self.value(holder), self.value(key))
            case ast.Tuple(elts=items):
                return self._values(items)
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*[each and _atom(self.value(each)) for each in (lower, upper, step)])
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self.value(body if self.is_true(self.value(test)) else orelse)
            case ast.BoolOp(op=op, values=[*first, last]):
                for each in map(self.value, first):
                    if self.is_true(each) == isinstance(op, ast.Or):
                        return each
                return self.value(last)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not self.is_true(self.value(operand))
            case ast.UnaryOp(op=op, operand=operand):
                return self.apply(op, self.value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.apply(op, self.value(left), self.value(right))
        raise Unknowable

    def arguments(self, call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = self._values(call.args)
        kwargs: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            more = {keyword.arg: value} if keyword.arg else self._looked_into(value, dict)
            if kwargs.keys() & more:
                raise Unknowable
            kwargs.update(more)
        return args, kwargs

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is len:
            return len(self.items_of(*args))
        if function is range:
            return range(*map(_atom, args))
        raise Unknowable

    def apply(self, op: ast.AST, *operands: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot) and Output not in map(type, operands):
            return operator.is_(*operands) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            operands = operands[0], self.items_of(operands[1])
        if type(op) not in _OPERATORS or not all(type(each) in ATOMS for each in flat(operands)):
            raise Unknowable
        return _OPERATORS[type(op)](*operands)

    def is_true(self, value: Any) -> bool:
        return bool(value if type(value) in ATOMS else self.items_of(value))

    def iterated(self, node: ast.expr) -> tuple[Any, ...]:
        """The items of a `for` loop."""
        match node:
            case ast.Subscript(value=holder, slice=ast.Slice() as key):
                return self.items_of(self.value(holder), "__getitem__")[self.value(key)]
            case ast.Call(
                func=ast.Attribute(value=holder, attr="items" | "values" | "children" as name), args=[]
            ):
                return self.items_of(self.value(holder), name)
            case ast.Call(func=func, args=args, keywords=keywords) if any(
                self.value(func) is each for each in _ITERATORS
            ):
                options = {str(each.arg): _atom(self.value(each.value)) for each in keywords}
                return tuple(self.value(func)(*map(self.iterated, args), **options))
        return self.items_of(self.value(node))

    def items_of(self, value: Any, method: str = "__iter__") -> tuple[Any, ...]:
        if isinstance(value, nn.Module):
            kinds = (*_MODULE_SEQUENCES, nn.ModuleDict, nn.Module)
            if not _inherits(value, method, kinds):
                raise Unknowable
        elif type(value) not in (tuple, range):
            self._looked_into(value, *_MUTABLE, set)
        return tuple(value if method.startswith("__") else getattr(value, method)())

    def _values(self, nodes: Iterable[ast.expr]) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in nodes:
            values += (
                self.items_of(self.value(node.value)) if type(node) is ast.Starred else [self.value(node)]
            )
        return tuple(values)

    def _variable(self, name: str) -> Any:
        code = self._code
        if name in code.co_cellvars or name in code.co_freevars:
            self.holders.append(code)  # Stands for the cell, which a callback may write to.
        elif name not in code.co_varnames:
            if name not in self._globals:
                return getattr(builtins, name)
            self.holders.append(self._globals)
            return self._globals[name]
        return self.variables[name]

    def _attribute(self, holder: Any, name: str) -> Any:
        kind = type(holder)
        in_class = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        may_compute = hasattr(kind, "__getattr__") and not _inherits(holder, "__getattr__", (nn.Module,))
        if (
            hasattr(type(in_class), "__get__")
            or issubclass(kind, Output | torch.Tensor | type)
            or (may_compute and inspect.getattr_static(holder, name, ABSENT) is ABSENT)
        ):
            raise Unknowable
        value = getattr(holder, name)
        if not isinstance(value, nn.Module):
            self.holders.append(holder)
        return value

    def _item(self, holder: Any, key: Any) -> Any:
        if type(holder) in (tuple, Output):
            return holder[key if type(key) is slice else _atom(key)]
        if not _inherits(holder, "__getitem__", (*_MODULE_SEQUENCES, nn.ModuleDict)):
            self._looked_into(holder, *_MUTABLE)
        return holder[_atom(key)]

    def _looked_into(self, holder: Any, *kinds: type) -> Any:
        if type(holder) not in kinds:
            raise Unknowable
        self.holders.append(holder)
        return holder


def _atom(value: Any) -> Any:
    if type(value) not in ATOMS:
        raise Unknowable
    return value


def _inherits(value: Any, method: str, kinds: Iterable[type]) -> bool:
    own = getattr(type(value), method, ABSENT)
    return any(own is getattr(kind, method, None) for kind in kinds)
