"""One process's part of a planned pass: where gradients will come in, and where they will leave."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc.autograd.caller import CallLink
from aiorpc.autograd.graphs import Graft, Root, boundary_of, empty
from aiorpc.autograd.leaves import this_thread
from aiorpc.autograd.passes import Run
from aiorpc.autograd.recording import Arguments, Graph, callers_leaves, with_history_at_caller
from aiorpc.autograd.refs import Cut
from aiorpc.autograd.requests import RemoteGraph
from aiorpc.protocol.refs import RemoteRef

Entrance = Graph | CallLink  # A call's results at its callee, or its arguments at its caller.
Exit = CallLink | Arguments  # The other ends of those.
Receive = Callable[[], torch.Tensor | None]

_ABOVE_WAITING = 1 << 41


class Subgraph:
    """The nodes that wait for another process must rank below all else, and the latest first.

    Every edge, in a process or between two, leads to something older. So the latest node of the whole pass
    that is still waiting has its gradient on the way, and no process is waiting at an earlier one instead.
    """

    def __init__(self, run: Run, receive: Callable[[Graph, int], torch.Tensor | None]) -> None:
        self._run, self._receive = run, receive
        self.roots: list[Root] = []
        self.seeds: list[torch.Tensor] = []
        self.nodes: set[Any] = set()
        self.only: set[Any] | None = None  # The nodes that the engine will run, if not all.
        self.accumulators: list[Any] = []
        self.outputs: dict[Graph, set[int]] = {}
        self.new_exits: dict[Exit, tuple[RemoteRef, set[int]]] = {}
        self.sources: dict[
            Arguments, set[Any]
        ] = {}  # The leaves that make up an exit, and None for its node.
        self.prehooks: dict[Any, Callable[[Any], Any]] = {}  # For the length of the run.
        self._seen_outputs: set[tuple[CallLink, int]] = set()
        self._waiting: dict[Any, int] = {}  # Each with its age.

    def enter_results(self, graph: Graph, indices: Sequence[int]) -> None:
        known = self.outputs.setdefault(graph, set())
        for index in set(indices) - known:
            known.add(index)
            root, receive = graph.root(index), functools.partial(self._receive, graph, index)
            if isinstance(root, GradientEdge):
                self.prehooks[root.node] = functools.partial(_swap_seed, self._run, receive)
                self._waiting[root.node] = graph.made
                self.add_root(root, _torch.zeros_for(root))
            else:
                self.walk([self.wait_for(root, receive, graph.made)])

    def wait_for(self, tensor: torch.Tensor, receive: Receive, age: int) -> torch.Tensor:
        """Adds a root that gives the tensor one more gradient."""
        _pins = _torch.pin_accumulators([tensor])
        (root,) = Graft.apply(lambda _: [receive()], [empty()], None, tensor)
        self._waiting[root.grad_fn] = age
        self.roots.append(root)
        self.seeds.append(empty())
        return root

    def add_root(self, root: Root, seed: torch.Tensor) -> None:
        self.roots.append(root)
        self.seeds.append(seed)
        self.walk([root])

    def walk(self, roots: Sequence[Root]) -> None:
        pending: list[Any] = [
            (root.grad_fn, root.output_nr) if isinstance(root, torch.Tensor) else root[:2] for root in roots
        ]
        while pending:
            node, index = pending.pop()
            if node is None or (self.only is not None and node not in self.only):
                continue
            if isinstance(getattr(node, "link", None), CallLink):
                self._reach_results(node, index)
            if node not in self.nodes:
                self.nodes.add(node)
                pending += node.next_functions
                pending += self._note(node)

    def _reach_results(self, start: Any, index: int) -> None:
        # A creation has no result but its token, and its producer is found from the value.
        if isinstance(start.remote, RemoteGraph) and (start.link, index) not in self._seen_outputs:
            self._seen_outputs.add((start.link, index))
            self.new_exits.setdefault(start.link, (start.remote.hold, set()))[1].add(index)

    def _note(self, node: Any) -> list[Any]:
        """Returns the edges that the engine does not know of."""
        boundary = boundary_of(node)
        if hasattr(node, "variable"):
            self.accumulators.append(node)
            if (leaf := node.variable) in with_history_at_caller and id(leaf) not in self._run.sums:
                self._reach_arguments(callers_leaves([node]).get(leaf), leaf)
        elif isinstance(boundary, Arguments):
            self._reach_arguments(boundary, None)
        elif isinstance(boundary, CallLink) and not hasattr(node, "remote"):
            self._waiting[node], boundary.is_ranked = boundary.made, True
        elif isinstance(boundary, Cut):
            self._waiting[boundary.token.grad_fn] = boundary.made
            self.roots.append(boundary.token)
            self.seeds.append(empty())
            return [(boundary.token.grad_fn, 0)]
        return []

    def _reach_arguments(self, arguments: Arguments | None, leaf: torch.Tensor | None) -> None:
        if arguments is not None and arguments.history is not None and arguments is not self._run.arguments:
            if arguments not in self.sources:
                self.new_exits[arguments] = arguments.history, set()
            self.sources.setdefault(arguments, set()).add(leaf)

    def rank_nodes(self) -> None:
        for node in self.nodes.difference(self._waiting):
            if (priority := _torch.priority_of(node)) < _ABOVE_WAITING:
                _torch.set_priority(node, priority + _ABOVE_WAITING)
        for node, age in self._waiting.items():
            _torch.set_priority(node, age)


def _swap_seed(run: Run, receive: Receive, _grads: Any) -> Any:
    if this_thread.run is not run:
        return None
    grad = receive()
    return (None if grad is None else grad.to_dense(),)
