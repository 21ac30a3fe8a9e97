"""Finds out whether a graph leads into other calls than those that its process has tied it to.

It does when a worker keeps a tensor or a ref from one call and uses it in another. No process then knows the
order of the calls' backwards, so the pass needs a plan; see `plans`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from aiorpc.autograd import sharing
from aiorpc.autograd.gradients import Root, node_of_edge, nodes_of

_MARK = "aiorpc.reach"

now = itertools.count(1).__next__  # Tells which of two things in this process was made first.

# The boundaries that could make a pass need a plan. While there are none, a root's graph is not searched.
loose_ends: weakref.WeakSet[Boundary] = weakref.WeakSet()


class Reach:
    """What lies under some roots."""

    __slots__ = ("has_arguments", "has_caller", "has_calls", "is_carried", "is_shared", "open_refs")

    def __init__(self) -> None:
        self.has_calls = False
        self.has_arguments = False  # Of another call than the one that is being recorded.
        self.has_caller = False  # Whom gradients for those can be sent to.
        self.is_shared = False  # Some of it is in another call's graph too, and must run only once.
        self.is_carried = False  # One of those two holds for a call under it.
        self.open_refs: frozenset[bytes] = frozenset()  # Their producers may not be in the graph.

    def include(self, other: Reach | None) -> None:
        if other is not None:
            self.is_carried |= other.is_carried
            self.open_refs |= other.open_refs


class Boundary:
    """Where a graph leaves this process or this call. Such a node has it as `boundary`."""

    __slots__ = ("__weakref__",)

    may_be_shared = False

    def add_to(self, reach: Reach) -> None:
        raise NotImplementedError


def boundary_of(node: Any) -> Boundary | None:
    boundary = getattr(node, "boundary", None)
    return boundary if isinstance(boundary, Boundary) else None


def of_node(node: Any) -> Reach | None:
    """That of the last call which had the node in its graph."""
    return node.metadata.get(_MARK)


def of_call(
    roots: Sequence[Root], own: Boundary | None, tied: Collection[bytes]
) -> tuple[Reach, list[Any] | None]:
    """Also returns the accumulators, if it saw all. The caller has the producers of the `tied` refs."""
    reach, accumulators = _search(roots, own, marks=True)
    reach.is_carried |= reach.has_arguments or reach.is_shared
    if tied:
        reach.open_refs = reach.open_refs.difference(tied)
    return reach, None if reach.is_carried else accumulators


def of_pass(roots: Sequence[Root]) -> tuple[Reach, list[Any]]:
    return _search(roots, None, marks=False)


def _search(roots: Sequence[Root], own: Boundary | None, *, marks: bool) -> tuple[Reach, list[Any]]:
    reach, accumulators = Reach(), []
    pending, seen = nodes_of(roots), {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            accumulators.append(node)
            continue
        boundary = boundary_of(node) if hasattr(node, "boundary") else None
        if boundary is not None and boundary is not own:
            boundary.add_to(reach)
        notes = node.metadata
        if (boundary is None or not boundary.may_be_shared) and sharing.MARK not in notes:
            if _MARK in notes:
                reach.is_shared = True
                if marks:
                    continue  # Or each step of a recurrence would search all the earlier ones.
            if marks:
                notes[_MARK] = reach
        pending += map(node_of_edge, node.next_functions)
    return reach, accumulators
