"""The callee's half of a recorded call."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from aiorpc.autograd import stash
from aiorpc.autograd.gradients import Root, add
from aiorpc.autograd.passes import ANCHOR, Grads, Pass, Run, recording
from aiorpc.autograd.tape import guard_shared_memory
from aiorpc.codec import Decoder

live_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()


class Inputs:
    """A call's differentiable arguments. Making this links them, in the decoder's table."""

    __slots__ = ("call", "leaves", "linked_rows", "rows")

    def __init__(self, decoder: Decoder) -> None:
        tensors = decoder.table.tensors
        self.call = object()
        self.rows = decoder.differentiable_rows(module_parameters=True)
        self.linked_rows = decoder.differentiable_rows(module_parameters=False)
        self.leaves = {row: tensors[row] for row in set(self.rows).difference(self.linked_rows)}
        if self.linked_rows:
            with recording():
                linked = _Arguments.apply(self.call, [tensors[row] for row in self.linked_rows], ANCHOR)
            for row, tensor in zip(self.linked_rows, linked, strict=True):
                tensors[row] = tensor


class Graph:
    """What a call left behind for its backward. It keeps the outputs' history, not their data."""

    __slots__ = ("__weakref__", "_inputs", "_ref_id", "_roots")

    def __init__(self, inputs: Inputs | None, outputs: Sequence[torch.Tensor], ref_id: bytes = b"") -> None:
        self._inputs = inputs
        self._ref_id = ref_id  # If the call made a ref, whose token is the one output.
        with recording():
            self._roots: list[Root] | None = [_root(output) for output in outputs]
        live_graphs.add(self)
        stash.watch(self, self._roots)

    @property
    def is_spent(self) -> bool:
        return self._roots is None

    def backward(self, pass_: Pass, seeds: Grads) -> tuple[Grads, Run]:
        """Returns the gradients of the inputs, or an empty list if there are none."""
        inputs, roots = self._inputs, self._roots
        run = Run(pass_, inputs.call if inputs else object())
        if self._ref_id and self._ref_id not in run.ledger.deposits:
            return [], run
        if roots is None:
            raise RuntimeError(SPENT)
        if len(seeds) != len(roots):
            raise ValueError(f"the call has {len(roots)} differentiable outputs, not {len(seeds)}")
        used = [index for index, seed in enumerate(seeds) if seed is not None]
        if not used:
            return [], run
        # Outputs that this pass left alone may still get a pass of their own, as they could locally.
        if not pass_.retain_graph and len(used) == len(roots):
            self._inputs = self._roots = None
            live_graphs.discard(self)
        leaves = inputs.leaves if inputs else {}
        try:
            found = run.execute([roots[at] for at in used], [seeds[at] for at in used], list(leaves.values()))
        finally:
            if self.is_spent:
                stash.unwatch(self)
        if inputs is None:
            return [], run
        by_row = dict(zip(leaves, found, strict=True))
        by_row.update(zip(inputs.linked_rows, run.input_grads or (), strict=False))
        run.input_grads = None
        return [by_row.get(row) for row in inputs.rows], run


SPENT = (
    "Trying to backward through a call a second time, but the worker has freed its graph. "
    "Pass retain_graph=True to the first backward."
)


def _root(output: torch.Tensor) -> Root:
    return get_gradient_edge(output) if output.layout is torch.strided and output.grad_fn else output


class _Arguments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: object, tensors: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return guard_shared_memory(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        run = Run.current()
        if run.call is ctx.call:
            earlier = run.input_grads or [None] * len(grads)
            run.input_grads = list(map(add, earlier, grads))
        elif any(grad is not None for grad in grads):
            raise RuntimeError(
                "backward reached the arguments of a call that it did not come through. State that carries "
                "a graph from one call to the next must travel as an RRef. If the arguments need no "
                "gradient, detach them or send them with with_options(grad=False)."
            )
        return None, None, None
