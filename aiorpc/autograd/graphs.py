"""Builds and walks torch's autograd graphs, and finds out where one leads beyond its own call."""

from __future__ import annotations

import functools
import itertools
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch

T = TypeVar("T")
Root = torch.Tensor | GradientEdge
Grads = Sequence[torch.Tensor | None]

# An input of all our nodes. It makes a result differentiable when only the worker has parameters, and
# asking for its gradient makes the engine run those nodes.
with torch.inference_mode(False), torch.enable_grad():
    ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    _ANCHOR_PIN = _torch.pin_accumulators([ANCHOR])

# A link between two nodes, or its gradient. On the CPU, so that no device thread waits for a call.
empty = functools.partial(torch.empty, 0, dtype=torch.float32, device=_torch.CPU)

node_of_edge = operator.itemgetter(0)

_ONLY_NONE = {types.NoneType}


def with_grad(function: Callable[..., T], *args: Any) -> T:
    """Calls a function that builds nodes, whatever mode this thread is in."""
    if torch.is_grad_enabled():
        return function(*args)
    with torch.inference_mode(False):  # That turns gradients on too.
        return function(*args)


def guard_shared_memory(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """For a node's outputs. Those that share memory become views, which autograd refuses to change."""
    storages = [id(each.untyped_storage()) if each.layout is torch.strided else id(each) for each in tensors]
    if len(set(storages)) == len(storages):
        return tuple(tensors)
    shared = {storage for storage in storages if storages.count(storage) > 1}
    return tuple(
        each.view_as(each) if at in shared else each for each, at in zip(tensors, storages, strict=True)
    )


class Graft(torch.autograd.Function):
    """`apply(backward, values, ANCHOR, *sources)` gives a history to values that nobody else has seen.

    `backward(grads)` returns a gradient for each source. If it is a `Boundary`'s method, the node is that.
    """

    @staticmethod
    def forward(ctx: Any, backward: Any, values: list[torch.Tensor], *_anchor_and_sources: Any) -> Any:
        ctx.run, ctx.boundary = backward, getattr(backward, "__self__", None)
        _torch.keep_alive(ctx, backward)
        ctx.set_materialize_grads(False)
        return tuple(values) if len(values) == 1 else guard_shared_memory(values)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, None, *(ctx.run(grads) or ())


# Gradients.


def add(one: torch.Tensor | None, other: torch.Tensor | None) -> Any:
    if one is None or other is None:
        return other if one is None else one
    other = other.to(one.device)
    return other + one if one.layout is not torch.strided else one + other


def moved(grads: Grads, devices: Sequence[torch.device]) -> list[Any]:
    """Each gradient on the device of its tensor, whichever it arrived on."""
    arrived = list(grads)
    for index, (grad, device) in enumerate(zip(grads, devices, strict=True)):
        if grad is not None and grad.device != device:
            arrived[index] = grad.to(device)
    return arrived


def are_all_none(grads: Grads) -> bool:
    return _ONLY_NONE.issuperset(map(type, grads))


# Walking.


def nodes_under(roots: Sequence[Root]) -> list[Any]:
    pending: list[Any] = []
    for root in roots:
        pending.append(root.node if type(root) is GradientEdge else root.grad_fn)  # type: ignore[union-attr]
    seen: dict[Any, None] = {None: None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending += map(node_of_edge, node.next_functions)
    return list(seen)[1:]


def node_of(root: Root) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def nodes_leading_to(roots: Sequence[Root], wanted: Sequence[Root]) -> set[Any]:
    """The nodes that `torch.autograd.grad` runs."""
    goals, leaves = set(map(node_of, wanted)), {each for each in wanted if isinstance(each, torch.Tensor)}
    users, pending, found = defaultdict(list), [], set()
    for node in nodes_under(roots):
        if node in goals or getattr(node, "variable", None) in leaves:
            pending.append(node)
        for source, _ in node.next_functions:
            users[source].append(node)
    while pending:
        new = users.pop(pending.pop(), [])
        found.update(new)
        pending += new
    return found


def accumulators_under(roots: Sequence[Root]) -> list[Any]:
    return [node for node in nodes_under(roots) if hasattr(node, "variable")]


def leaves_under(roots: Sequence[Root], accumulators: list[Any] | None = None) -> list[torch.Tensor]:
    """The `accumulators` under `roots` may be given, if they are known."""
    if accumulators is None:
        accumulators = accumulators_under(roots)
    leaves = [root for root in roots if isinstance(root, torch.Tensor) and root.grad_fn is None]
    leaves += [node.variable for node in accumulators]
    return list(dict.fromkeys(leaves))


# Reach. Calls form a tree as long as each one's graph ends at its own arguments and at leaves. A tensor or a
# ref that a worker keeps for a later call breaks that, and the pass then needs a plan.

_REACH = "aiorpc.reach"

now = itertools.count(1).__next__  # Tells which of two things in this process was made first.

# The boundaries that could make a pass need a plan. While there are none, a root's graph is not searched.
loose_ends: weakref.WeakSet[Boundary] = weakref.WeakSet()


class Reach:
    """What lies under some roots."""

    has_calls = False
    has_arguments = False  # Of another call than the one that is being recorded.
    has_caller = False  # A process that gradients for those arguments can be sent to.
    is_shared = False  # Some of its nodes are in another call's graph too, and must run only once.
    needs_plan = False  # The graph of a call under the roots has other arguments or shared nodes.
    open_refs: frozenset[bytes] = frozenset()  # Refs whose producers may not be in the graph.

    def include(self, other: Reach | None) -> None:
        if other is not None:
            self.needs_plan |= other.needs_plan
            self.open_refs |= other.open_refs


class Boundary:
    """Where a graph leaves this process or this call. Such a node has it as `boundary`."""

    may_be_shared = False

    def add_to(self, reach: Reach) -> None:
        raise NotImplementedError


def boundary_of(node: Any) -> Boundary | None:
    boundary = getattr(node, "boundary", None)
    return boundary if isinstance(boundary, Boundary) else None


def reach_at(node: Any) -> Reach | None:
    """The reach of the call that has the node in its graph."""
    return node.metadata.get(_REACH)


def search(roots: Sequence[Root], own: object = None, *, marks: bool = False) -> tuple[Reach, list[Any]]:
    """Returns the reach of `roots` but for their `own` boundary, and the accumulators that it came across.

    A call `marks` its nodes, and does not search on under those of another.
    """
    reach, accumulators = Reach(), []
    pending, seen = list(map(node_of, roots)), {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            accumulators.append(node)
            continue
        boundary = getattr(node, "boundary", None)
        if not isinstance(boundary, Boundary):
            boundary = None
        elif boundary is not own:
            boundary.add_to(reach)
        if boundary is None or not boundary.may_be_shared:
            notes = node.metadata
            if _REACH in notes:
                reach.is_shared = True
                if marks:
                    continue  # Or each step of a recurrence would search all the earlier ones.
            elif marks:
                notes[_REACH] = reach
        pending += map(node_of_edge, node.next_functions)
    return reach, accumulators
