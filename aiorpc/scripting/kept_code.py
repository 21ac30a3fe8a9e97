"""The script's code that an object on a worker may hold. Each use brings its variables up to date.

A method's name carries no code, so a ref remembers what the calls that made and fed its value could reach.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from aiorpc.codec import bytecode, definitions
from aiorpc.errors import LimitExceeded
from aiorpc.lazy import torch
from aiorpc.scripting.bundles import CodeSnapshot
from aiorpc.scripting.object_graph import ObjectGraph, ObjectNode
from aiorpc.scripting.shortcuts import Shortcut
from aiorpc.utils.objects import everything_in

_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")
_PARTS_OF_A_SUBJECT = 100_000
_MAX_HELD = 2_000  # Each use of the ref looks at them all.

_stand_ins: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class KeptCode:
    """The functions and classes that a worker's object may hold. It keeps no captured data alive."""

    def __init__(self, held: dict[int, Any], watched: dict[Hashable, weakref.ref[Any]]) -> None:
        """`held` are classes, and functions that capture nothing. `watched` are closures and their leaves."""
        self._held, self._watched = held, watched
        self._shortcut: Shortcut | None = None

    def roots(self) -> list[Any]:
        alive = [each for weak in self._watched.values() if (each := weak()) is not None]
        return [*self._held.values(), *alive]

    def snapshot_with(self, own: Sequence[Any]) -> CodeSnapshot:
        """A snapshot of this code, and of the `own` functions and classes that a call's message names."""
        roots = [*own, *self.roots()]
        if (known := self._shortcut) is not None and known.holds_for(roots):
            return known.snapshot
        snapshot = CodeSnapshot(roots)
        is_held = len(roots) == len(own) + len(self._held) and all(id(each) in self._held for each in own)
        self._shortcut = Shortcut.of(snapshot) if is_held else None
        return snapshot

    def classes(self) -> KeptCode | None:
        found = {key: each for key, each in self._held.items() if isinstance(each, type)}
        return KeptCode(found, {}) if found else None

    def joined_to(self, other: KeptCode | None) -> KeptCode:
        if other is None or other is self:
            return self
        if other._covers(self):
            return other
        if self._covers(other):
            return self
        watched = {key: weak for key, weak in (other._watched | self._watched).items() if weak() is not None}
        return KeptCode(other._held | self._held, watched)

    def added_to(self, other: KeptCode | None) -> KeptCode:
        """Like `joined_to`, for a call that gives code to an object, and that can still be refused."""
        joined = self.joined_to(other)
        if other is not None and len(joined._held) > max(_MAX_HELD, len(other._held)):
            raise LimitExceeded(
                f"one ref has been given over {_MAX_HELD} different functions and classes; define them once"
            )
        return joined

    def _covers(self, other: KeptCode) -> bool:
        return other._held.keys() <= self._held.keys() and all(
            self._watched.get(key) is weak for key, weak in other._watched.items()
        )


def kept_code_of(snapshot: CodeSnapshot, named: int, is_called: bool) -> KeptCode | None:
    """The code that a call may leave behind on its worker. Its message names the first `named` roots.

    With `is_called`, the first root is the function that runs, which is over once the call is.
    """
    memo = {} if snapshot.kept_code is None else snapshot.kept_code
    if is_called not in memo:
        roots = snapshot.graph.roots[:named]  # Not the message's own, since one lambda may stand for another.
        memo[is_called] = _left_behind(snapshot.graph, roots, roots[0] if is_called else None)
    held, watched = memo[is_called]
    return KeptCode(held, watched) if held or watched else None


def _left_behind(
    graph: ObjectGraph, named: Sequence[Any], called: Any
) -> tuple[dict[int, Any], dict[Hashable, Any]]:
    """Returns the arguments of a `KeptCode`."""
    nodes = graph.nodes
    held: list[Any] = [
        each.target for each in nodes.values() if type(each) is ObjectNode and isinstance(each.target, type)
    ]
    watched: list[Any] = []
    leaves = {each.key for each in graph.differentiable if each.target.is_leaf}
    pending: list[tuple[Hashable, bool]] = [(id(each), False) for each in named]
    seen = set(pending)
    for key, is_captured in pending:
        node = nodes[key]
        target, following = node.target, node.children
        if type(node) is not ObjectNode:
            pass
        elif type(target) is types.FunctionType and not definitions.is_wrapper(target):
            if target is called:
                held += (inner := [_stand_in(code, target) for code in _code_made_by(target.__code__)])
                names = ((following[0], name) for name in bytecode.global_names(target.__code__))
                following, is_captured = [*following, *filter(nodes.__contains__, names)], bool(inner)
            else:
                is_captured = bool(target.__closure__ or target.__defaults__ or target.__kwdefaults__)
                is_passing = is_captured or "<" in target.__qualname__  # A loop's lambdas would pile up.
                held.append(_stand_in(target.__code__, target) if is_passing else target)
                watched += [target] if is_captured or (is_passing and vars(target)) else []
        elif key in leaves and (is_captured or not isinstance(target, torch.nn.Parameter)):
            watched.append(target)
        pending += (new := {(each, is_captured) for each in following} - seen)
        seen |= new
    return {id(each): each for each in held}, {id(each): weakref.ref(each) for each in watched}


def without_own_parameters(subject: Any, leaves: list[Any]) -> list[Any]:
    """Detaches those of the caller's `leaves` that `subject`, an object on this worker, holds as parameters.

    An object trains its own parameters, even those that it took from a global, and the caller does not.
    """
    if not any(isinstance(each, torch.nn.Parameter) for each in leaves):
        return leaves
    if isinstance(subject, torch.nn.Module):
        held: Any = subject.parameters()
    else:
        held = everything_in(subject, (torch.Tensor, types.FunctionType), limit=_PARTS_OF_A_SUBJECT)
    own = {id(each) for each in held if isinstance(each, torch.nn.Parameter)}
    return [each.detach() if id(each) in own else each for each in leaves]


def _code_made_by(code: types.CodeType) -> list[types.CodeType]:
    """The code objects of the functions and classes that `code` defines."""
    inner = [each for each in code.co_consts if type(each) is types.CodeType]
    return [
        made for each in inner for made in (_code_made_by(each) if each.co_name in _RUN_AT_ONCE else [each])
    ]


def _stand_in(code: types.CodeType, within: Any) -> Any:
    """A function that mentions the same globals, and captures nothing."""
    cells = tuple(types.CellType() for _ in code.co_freevars)
    fresh = types.FunctionType(code, within.__globals__, None, None, cells)
    return _stand_ins.setdefault((id(code), id(within.__globals__)), fresh)
