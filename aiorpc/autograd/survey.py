"""One process's part of a planned pass: where gradients will come in, and where they will leave."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc.autograd import reach
from aiorpc.autograd.deposits import Cut
from aiorpc.autograd.gradients import Root
from aiorpc.autograd.graph import Graph, Inputs, lenders_of, stands_for_history
from aiorpc.autograd.nodes import CallLink
from aiorpc.autograd.passes import Run, empty
from aiorpc.protocol.refs import RemoteRef

Entrance = Graph | CallLink  # A call's results at its callee, or its arguments at its caller.
Exit = CallLink | Inputs  # The other ends of those.

_ABOVE_GATES = 1 << 41


class Survey:
    """Gates are the nodes that wait for a gradient. They must rank below all else, and the latest first.

    Every edge, in a process or between two, leads to something older. So the latest gate of the whole pass
    that is still shut has what it waits for on the way, and no process is waiting at an earlier one instead.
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
        self.sources: dict[Inputs, set[Any]] = {}  # The nodes and the leaves that make up an exit.
        self.prehooks: dict[Any, Callable[[Any], Any]] = {}  # For the length of the run.
        self._seen_outputs: set[tuple[CallLink, int]] = set()
        self._gates: dict[Any, int] = {}

    def enter_results(self, graph: Graph, indices: Sequence[int]) -> None:
        known = self.outputs.setdefault(graph, set())
        for index in set(indices) - known:
            known.add(index)
            root, receive = graph.root(index), functools.partial(self._receive, graph, index)
            if isinstance(root, GradientEdge):
                node, seed = root.node, _torch.zeros_for(root)
                self.prehooks[node] = functools.partial(_swap_seed, self._run, receive)
            else:
                _pins = _torch.pin_accumulators([root])
                root, seed = _Gate.apply(receive, root), empty()
                node = root.grad_fn
            self._gates[node] = graph.made
            self._add_root(root, seed)

    def enter_arguments(self, middle: torch.Tensor) -> None:
        self._add_root(middle, empty())

    def hold_back(self, leaf: torch.Tensor, receive: Callable[[], torch.Tensor | None]) -> None:
        """Makes the leaf wait for one more gradient, after all other gates."""
        _pins = _torch.pin_accumulators([leaf])
        self.roots.append(root := _Gate.apply(receive, leaf))
        self.seeds.append(empty())
        _torch.set_priority(root.grad_fn, 0)

    def _add_root(self, root: Root, seed: torch.Tensor) -> None:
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
        hold = getattr(start.graph, "for_plans", None)
        if hold is not None and (start.link, index) not in self._seen_outputs:
            self._seen_outputs.add((start.link, index))
            self.new_exits.setdefault(start.link, (hold, set()))[1].add(index)

    def _note(self, node: Any) -> list[Any]:
        """Returns the edges that the engine does not know of."""
        boundary = reach.boundary_of(node)
        if hasattr(node, "variable"):
            self.accumulators.append(node)
            if stands_for_history(node.variable) and (lender := lenders_of([node]).get(node.variable)):
                self._reach_arguments(lender, node.variable)
        elif isinstance(boundary, Inputs):
            self._reach_arguments(boundary, None)
        elif isinstance(boundary, CallLink):
            self._gates[node], boundary.is_gate = boundary.made, True
        elif isinstance(boundary, Cut):
            self._gates[boundary.token.grad_fn] = boundary.made
            self.roots.append(boundary.token)
            self.seeds.append(empty())
            return [(boundary.token.grad_fn, 0)]
        return []

    def _reach_arguments(self, inputs: Inputs, leaf: torch.Tensor | None) -> None:
        if inputs.history is not None:
            if inputs not in self.sources:
                self.new_exits[inputs] = inputs.history, set()
            self.sources.setdefault(inputs, set()).add(leaf)

    def rank_nodes(self) -> None:
        for node in self.nodes:
            if node in self._gates:
                _torch.set_priority(node, self._gates[node])
            elif (priority := _torch.priority_of(node)) < _ABOVE_GATES:
                _torch.set_priority(node, priority + _ABOVE_GATES)


def _swap_seed(run: Run, receive: Callable[[], torch.Tensor | None], _grads: Any) -> Any:
    if not run.is_current:
        return None
    grad = receive()
    return (None if grad is None else grad.to_dense(),)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, receive: Callable[[], torch.Tensor | None], _output: torch.Tensor) -> torch.Tensor:
        ctx.receive = receive
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor) -> Any:
        return None, ctx.receive()
