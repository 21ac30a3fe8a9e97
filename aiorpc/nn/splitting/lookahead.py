"""Reads ahead in a running forward, to find the calls that are certain to follow the one that it is making.

It steps through the function's syntax with the values of its variables, and an `Output` for each result. It
stops at the first thing that has an effect, looks at a result or could run other code. So between the calls
that it finds, the function changes nothing and learns nothing.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiorpc.nn.splitting import call_sites
from aiorpc.nn.splitting.expressions import Evaluator, Unknowable
from aiorpc.nn.splitting.outputs import Output, flat, steps_in
from aiorpc.utils.objects import ATOMS

_PATIENCE = 8  # How many calls in a row it follows that cannot end a chain.
_MAX_STATEMENTS = 1 << 14
_UNKNOWN: Any = object()


class ModuleCall(NamedTuple):
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def values(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()


class Chain(NamedTuple):
    """Calls of which only the last one's result is ever looked at."""

    calls: list[ModuleCall]
    outputs: list[Output]
    ends: list[int]  # The calls at which it could end as well. All of them, if it `reads_state`.
    reads_state: bool  # Whether the function looks into mutable objects between the calls.
    passes_on: bool = False  # Whether it does nothing with the result but give it to a call elsewhere.


MayFollow = Callable[[Sequence[ModuleCall], ModuleCall, Sequence[Any]], bool]
"""Is given the calls so far, the next, and the mutable objects that the function has read on the way."""


def chain_from(
    frame: types.FrameType | None,
    first: ModuleCall,
    may_follow: MayFollow,
    is_elsewhere: Callable[[ModuleCall], bool],
) -> Chain:
    """`may_follow` may admit one last call that `is_elsewhere`, which is left out of the chain."""
    if frame is None or (site := call_sites.of(frame)) is None:
        return Chain([first], [], [], False)
    return _Lookahead(frame, site, first, may_follow).chain(is_elsewhere)


def are_same(value: Any, other: Any) -> bool:
    if value is other or type(value) is not type(other):
        return value is other
    if type(value) is tuple:
        others = [pair for pair in zip(value, other, strict=False) if pair[0] is not pair[1]]
        return len(value) == len(other) and all(itertools.starmap(are_same, others))
    if type(value) is Output:
        return value.names_the_same_as(other)
    return (type(value) in ATOMS or type(value) is range) and value == other


class _Lookahead(Evaluator):
    def __init__(
        self, frame: types.FrameType, site: call_sites.CallSite, first: ModuleCall, may_follow: MayFollow
    ) -> None:
        super().__init__(frame)
        self._site, self._first, self._may_follow = site, first, may_follow
        self._way_in = list(site.statements)  # What is left of the way to the first call.
        self._private = set(frame.f_code.co_varnames) - set(frame.f_code.co_cellvars)
        self._calls: list[ModuleCall] = []
        self._outputs: list[Output] = []
        self._can_end: list[bool] = []
        self._has_read: list[bool] = []  # Before each call.
        self._assigned: set[str] = set()
        self._unclaimed: set[int] = set()  # Results of this statement that no call has taken.
        self._line = self._loop_line = math.inf  # No earlier line runs again.
        self._budget = _MAX_STATEMENTS

    def chain(self, is_elsewhere: Callable[[ModuleCall], bool]) -> Chain:
        with contextlib.suppress(Exception):  # The function will meet any error itself.
            self._block(self._site.body)
            self._line = math.inf
        self._note_end()
        ends = [at for at, can_end in enumerate(self._can_end) if can_end]
        elsewhere = ends.pop() if ends and is_elsewhere(self._calls[ends[-1]]) else None
        last = max(
            (end for count, end in enumerate(ends) if end == count or not self._has_read[end]), default=0
        )
        calls, reads_state = self._calls[: last + 1] or [self._first], last > 0 and self._has_read[last]
        earlier_ends = [end for end in ends if end < last]
        return Chain(calls, self._outputs, earlier_ends, reads_state, elsewhere == last + 1)

    def _note_end(self) -> None:
        """Notes whether the chain can end at its last call, as it can if no earlier result is used later."""
        if len(self._can_end) < len(self._calls):
            live = [name for name in self._assigned if self._site.last_reads.get(name, 0) >= self._line]
            used = steps_in(map(self.variables.get, live)) | self._unclaimed
            self._can_end.append(used <= {len(self._calls) - 1})

    def _block(self, body: list[ast.stmt]) -> None:
        for node in body[body.index(self._way_in[0]) if self._way_in else 0 :]:
            self._line = min(node.lineno, self._loop_line)
            self._budget -= 1
            if self._budget < 0:
                raise Unknowable
            if len(self._way_in) > 1:
                self._resume(self._way_in.pop(0))
            else:
                self._way_in.clear()
                self._statement(node)
                self._unclaimed.clear()

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=[target], value=value):
                self._assign(target, self.value(value))
            case ast.AugAssign(target=ast.Name() as target, op=op, value=value):
                self._assign(target, self.apply(op, self.value(target), self.value(value)))
            case ast.Expr(value=value):
                self.value(value)
            case ast.If(test=test, body=body, orelse=orelse):
                self._block(body if self.is_true(self.value(test)) else orelse)
            case ast.For(iter=items, orelse=[]):
                self._loop(node, lambda: self.iterated(items))
            case ast.Return(value=ast.expr() as value):
                returned = self.value(value)
                self._unclaimed, self._line = steps_in([returned]), math.inf
                raise Unknowable
            case _:
                raise Unknowable

    def _resume(self, node: Any) -> None:
        """Enters a block that the function is in the middle of."""
        in_body = self._way_in[0] in node.body
        if isinstance(node, ast.If):
            self._block(node.body if in_body else node.orelse)
        elif isinstance(node, ast.For) and not node.orelse:
            self._loop(node, lambda: self._remaining(node))
        else:
            if not isinstance(node, ast.With):
                self._loop_line = self._line
            self._block(node.body if in_body else node.orelse)
            raise Unknowable

    def _loop(self, node: ast.For, items: Callable[[], Sequence[Any]]) -> None:
        outer, self._loop_line = self._loop_line, self._line
        if self._way_in:
            self._block(node.body)
        for item in items():
            self._assign(node.target, item)
            self._block(node.body)
        self._loop_line = outer

    def _remaining(self, node: ast.For) -> Sequence[Any]:
        """The items that a running loop has left. Its iterator is out of reach, so its variables tell."""
        count, items, current = len(self.holders), self.iterated(node.iter), self.value(node.target)
        read = self.holders[count:]
        if _may_change_its_header(node, reads_state=bool(read)):
            raise Unknowable
        # The function read the others before the first call, but it walks through a list as it goes.
        self.holders[count:] = lists = [each for each in read if isinstance(each, list | dict | set)]
        if lists and any(
            isinstance(each, ast.Slice) or getattr(each, "id", "") == "len" for each in ast.walk(node.iter)
        ):
            raise Unknowable
        (at,) = [at for at, item in enumerate(items) if are_same(item, current)]
        return items[at + 1 :]

    def _assign(self, target: ast.expr, value: Any) -> None:
        bound = dict(self._bindings(target, value))
        self.variables.update(bound)
        self._assigned.update(bound)

    def _bindings(self, target: ast.expr, value: Any) -> list[tuple[str, Any]]:
        if isinstance(target, ast.Name) and target.id in self._private:
            return [(target.id, value)]
        if not isinstance(target, ast.Tuple | ast.List):
            raise Unknowable
        if type(value) is Output:
            value.will_unpack_into(len(target.elts))
        items = value if type(value) is Output else self.items_of(value)
        return [pair for each in zip(target.elts, items, strict=True) for pair in self._bindings(*each)]

    def value(self, node: ast.AST) -> Any:
        if self._calls:
            is_local = type(node) is ast.Name and node.id in self._private
            return self.variables[node.id] if is_local else super().value(node)  # type: ignore[attr-defined]
        if node is self._site.expressions[-1]:
            # It may have been made by way of C code, such as `map`.
            if Evaluator.value(self, node.func) is not self._first.module:  # type: ignore[attr-defined]
                raise Unknowable
            self.holders.clear()
            return self._add(self._first)
        if node in self._site.expressions:
            return super().value(node)
        try:  # An operand that the function has worked out already.
            return super().value(node)
        except Exception:
            return _UNKNOWN

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._calls or function is len or function is range:
            return super().call(function, args, kwargs)
        call = ModuleCall(function, args, kwargs)
        self._note_end()
        is_hopeless = len(self._can_end) >= _PATIENCE and not any(self._can_end[-_PATIENCE:])
        is_known = id(_UNKNOWN) not in map(id, flat(call.values))
        if is_hopeless or not is_known or not self._may_follow(self._calls, call, self.holders):
            raise Unknowable
        self._unclaimed -= steps_in(call.values)
        return self._add(call)

    def apply(self, op: ast.AST, *operands: Any) -> Any:
        if any(each is _UNKNOWN for each in operands):
            raise Unknowable
        return super().apply(op, *operands)

    def _add(self, call: ModuleCall) -> Output:
        self._unclaimed.add(len(self._calls))
        self._outputs.append(Output(len(self._calls)))
        self._calls.append(call)
        self._has_read.append(bool(self.holders))
        return self._outputs[-1]


@functools.lru_cache(maxsize=1024)
def _may_change_its_header(loop: ast.For, *, reads_state: bool) -> bool:
    """Whether the earlier turns may have changed what the header gives."""
    body = [each for statement in loop.body for each in ast.walk(statement)]
    stores = [each for each in body if isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)]
    header = {
        each.id for node in (loop.target, loop.iter) for each in ast.walk(node) if isinstance(each, ast.Name)
    }
    if any(isinstance(each, ast.Name) and each.id in header for each in stores):
        return True
    has_other_calls = sum(isinstance(each, ast.Call) for each in body) > 1
    return reads_state and (
        has_other_calls or any(isinstance(each, ast.Attribute | ast.Subscript) for each in stores)
    )
