"""Holds back the gradients of many graphs, to add them to their leaves at once and times a factor.

A mean over a batch needs that, since its divisor is known only after the last microbatch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd.graphs import ANCHOR, Grads, accumulators_under, add
from aiorpc.autograd.leaves import Sum, add_to_leaf, bound_to_accumulators, guard_hooks, linked_parameters
from aiorpc.autograd.passes import Pass, Run
from aiorpc.autograd.recording import Graph
from aiorpc.autograd.roots import backward_through


class HeldGradients:
    def __init__(self, pass_: Pass, leaves: Iterable[torch.Tensor]) -> None:
        """More leaves are found in the graphs, but for those that only a reentrant checkpoint uses."""
        self._pass = pass_
        self._known: dict[int, torch.Tensor] = {id(ANCHOR): ANCHOR}
        self._sums: dict[int, dict[int, Sum]] = defaultdict(dict)  # By group and leaf.
        self._others = WeakIdKeyDictionary()  # Most such leaves are made by a forward, and end with it.
        self._waiting: list[Run] = []  # For their hooks.
        self.holds: list[object] = []  # They keep a context's gradients alive.
        self.has_let_some_go = False  # To other processes, or to DDP.
        self._add_leaves([each for each in dict.fromkeys(leaves) if each.requires_grad and each.is_leaf])

    def _add_leaves(self, leaves: list[torch.Tensor]) -> None:
        self._known.update((id(each), each) for each in leaves)
        sums = [Sum(each, awaits_hooks=True) for each in leaves]
        if bound := bound_to_accumulators([node for each in sums for node in each.accumulators]):
            self.has_let_some_go = True
        self._sums[0].update((id(each.leaf), each) for each in sums if each.leaf not in bound)
        for each in leaf_hooks.leaves_with_hooks(leaves, ()):
            guard_hooks(each)

    def backward(self, graph: Graph, seeds: Grads, group: int = 0) -> Grads:
        """Returns the gradients of the graph's arguments.

        Each `group`, from 0 up, has sums of its own, so the result depends only on the order of the graphs
        within one.
        """
        new = [each for each in graph.leaves() if id(each) not in self._known]
        if new:
            self._add_leaves([each for each in new if isinstance(each, torch.nn.Parameter)])
        sums, every = self._sums[group], self._sums[0]
        if len(sums) < len(every):
            sums |= {key: Sum(each.leaf, awaits_hooks=True) for key, each in every.items() if key not in sums}
        reach = graph.reach
        self.has_let_some_go |= reach.has_calls or reach.needs_plan or bool(reach.open_refs)
        others = {id(each): Sum(each, awaits_hooks=True) for each in new if id(each) not in self._known}
        grads, run = backward_through(graph, self._pass, seeds, sums=sums | others if others else sums)
        for each in others.values():
            self._others[each.leaf] = add(self._others.get(each.leaf), each.take_own())
        self.holds += run.holds
        if run.for_hooks or run.unfinished:
            self._waiting.append(run)
        if run.balance:
            run.check_balance()
        return grads

    def _reached(self) -> list[torch.Tensor]:
        found = (each.leaf for sums in self._sums.values() for each in sums.values() if each.grad is not None)
        return [*dict.fromkeys(found), *(each for each, grad in self._others.items() if grad is not None)]

    def take(self, leaves: Sequence[torch.Tensor], factor: float) -> list[torch.Tensor | None]:
        """Removes these leaves' gradients. Nothing else uses their memory."""
        taken = []
        for leaf in leaves:
            total = self._others.pop(leaf, None) if self._others else None
            for group in sorted(self._sums):
                if (held := self._sums[group].get(id(leaf))) is not None:
                    total = add(total, held.take_own())
            taken.append(total if total is None or factor == 1 else total.mul_(factor))
        return taken

    def deliver(self, factor: float) -> None:
        """Adds what has not been taken to `.grad`, or to the pass's context, and runs the hooks."""
        leaves = self._reached() if self._pass.accumulate else []
        through_engine = set(leaves if self._pass.context else leaf_hooks.leaves_with_hooks(leaves, ()))
        through_engine.update(filter(linked_parameters.__contains__, leaves) if linked_parameters else ())
        for leaf in leaves:
            if leaf not in through_engine:
                _add_to_grad(leaf, *self.take([leaf], factor))
        if due := [leaf for leaf in leaves if leaf in through_engine]:
            run = Run(self._pass)
            run.execute(due, self.take(due, factor), accumulators_under(pins := _torch.pin_accumulators(due)))
            self.holds += run.holds
            self._waiting.append(run)
            del pins
        while self._waiting:
            self._waiting.pop().finish()


def _add_to_grad(leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
    assert gradient is not None
    if (earlier := leaf.grad) is None or earlier.is_sparse or earlier.requires_grad:
        leaf.grad = add_to_leaf(leaf, earlier, gradient, may_keep=True)
    else:
        earlier.add_(gradient)  # In place, as backward does, for those who hold it.
