"""The caller's half of a recorded call.

A call is two nodes: inputs -> `_Finish` -> link -> `_Start` -> outputs. Going backward, `_Start` sends the
output gradients off and `_Finish` waits for the input gradients. Starts outrank every other node and
finishes rank lowest, so the engine sets everything it can in motion before it waits for anything.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc.autograd.gradients import moved, nodes_under
from aiorpc.autograd.passes import ANCHOR, RemoteGraph, Run, empty, recording
from aiorpc.codec import Reference
from aiorpc.future import Future

_START_PRIORITY = 1 << 62
_LEAST_ORDINARY_PRIORITY = 256

# Held while nodes that were put off are being built.
_building = threading.RLock()


class Token:
    """Ties the calls that use an RRef to the call that made it, as a tensor of size 0.

    Most creations turn out to have no graph, so the tensor is not built until something needs it.
    """

    __slots__ = ("_tape", "_tensor", "ref_id")

    def __init__(
        self, ref_id: bytes, *, tape: Tape | None = None, tensor: torch.Tensor | None = None
    ) -> None:
        self.ref_id = ref_id
        self._tape = tape
        self._tensor = tensor

    def __bool__(self) -> bool:
        return self._tape is not None or self._tensor is not None

    def clear(self) -> None:
        with _building:
            self._tape = self._tensor = None

    def tensor(self) -> torch.Tensor | None:
        with _building:
            # Without recursion, because a chain of creations can be very long.
            pending = [self]
            while pending:
                token, tape = pending[-1], pending[-1]._tape
                if tape is None:
                    pending.pop()
                elif waiting := [each for each in tape.tokens if each._tape is not None]:
                    pending += waiting
                else:
                    (token._tensor,) = tape.attach([empty()])
                    token._tape = None
            return self._tensor


class Linked(Reference):
    """A ref that may carry a token."""

    __slots__ = ("_token",)

    _token: Token | None

    def _with_token(self, token: Token) -> Linked:
        raise NotImplementedError


class Crossing:
    """What the two nodes share. It refers to neither, so that they form no cycle."""

    __slots__ = ("depth", "devices", "graph", "inputs", "refusal", "runs_code", "tied")

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices  # Of the inputs.
        self.inputs = len(devices)
        self.runs_code = True  # Unlike a fetch, and so may call back.
        self.tied: list[bytes] = []
        self.graph: Future[RemoteGraph | None] = Future()
        self.refusal: str | None = None
        self.depth: int | None = None


class Tape:
    __slots__ = ("_link", "crossing", "tokens")

    def __init__(self, inputs: Sequence[torch.Tensor], tokens: Sequence[Token]) -> None:
        self.crossing = Crossing([each.device for each in inputs])
        self.tokens = tokens
        # Now, because an in-place operation may give an input another history before the reply comes.
        self._link = self._make_link(inputs) if inputs else None

    def attach(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns `outputs`, which nobody else may have seen, as results of the call."""
        outrank_finishes()
        if self._link is None:
            self._link = self._make_link(())
        with recording():
            attached = _Start.apply(self.crossing, list(outputs), self._link)
        _torch.set_priority(attached[0].grad_fn, _START_PRIORITY)
        return attached

    def _make_link(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        tied = {token.ref_id: tensor for token in self.tokens if (tensor := token.tensor()) is not None}
        self.crossing.tied, self.tokens = list(tied), ()
        _pins = _torch.pin_accumulators(inputs)
        with recording():
            return _Finish.apply(self.crossing, ANCHOR, *inputs, *tied.values())


def outrank_finishes() -> None:
    """A thread numbers its nodes from 0, which is where the finishes rank. This skips the low numbers."""
    if _torch.next_priority() < _LEAST_ORDINARY_PRIORITY:
        with recording():
            for _ in range(_LEAST_ORDINARY_PRIORITY):
                ANCHOR.view(0)


def refusal(name: str) -> str:
    return f"no gradient flows through {name!r}, because it was not exposed with grad=True"


def guard_shared_memory(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Tensors that share memory become views, so that autograd refuses to change one in place."""
    if len(tensors) < 2:
        return tuple(tensors)
    storages = [id(each.untyped_storage()) if each.layout is torch.strided else id(each) for each in tensors]
    if len(set(storages)) == len(storages):
        return tuple(tensors)
    shared = {storage for storage in storages if storages.count(storage) > 1}
    return tuple(
        each.view_as(each) if at in shared else each for each, at in zip(tensors, storages, strict=True)
    )


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crossing: Crossing, outputs: list[torch.Tensor], _link: torch.Tensor) -> Any:
        ctx.crossing = crossing
        ctx.set_materialize_grads(False)
        return guard_shared_memory(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        crossing, run = ctx.crossing, Run.current()
        if all(grad is None for grad in grads):
            return None, None, None
        try:
            if crossing.refusal is not None:
                raise RuntimeError(crossing.refusal)
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "create_graph=True cannot cross a call. Take higher-order gradients inside one handler."
                )
            graph = crossing.graph.wait()
            run.check_not_stopped()
            if graph is not None:
                finish = ctx.next_functions[0][0]
                _torch.set_priority(finish, _depth(finish))
                run.start(crossing, graph.backward(run.pass_, grads))
        except BaseException:
            run.wait_for_started()
            raise
        if crossing.tied and not run.pass_.accumulate:
            # `grad()` rightly skips producers that do not lead to its inputs.
            producers = ctx.next_functions[0][0].next_functions[-len(crossing.tied) :]
            for ref_id, edge in zip(crossing.tied, producers, strict=True):
                if ref_id not in run.excused and not _torch.backward_pass_will_run(edge[0]):
                    above = (
                        node.finishes
                        for node in nodes_under([GradientEdge(*edge)])
                        if hasattr(node, "finishes")
                    )
                    run.excused.update([ref_id], *(each.tied for each in above))
        return None, None, empty()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crossing: Crossing, *_inputs: torch.Tensor) -> torch.Tensor:
        ctx.crossing = ctx.finishes = crossing
        ctx.set_materialize_grads(False)
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor | None) -> Any:
        crossing, run = ctx.crossing, Run.current()
        if crossing not in run.started:
            return (None,) * (2 + crossing.inputs + len(crossing.tied))
        grads = run.collect(run.result_of(crossing))
        grads = moved(grads, crossing.devices) if grads else [None] * crossing.inputs
        return None, None, *grads, *(empty() for _ in crossing.tied)


def _depth(finish: Any) -> int:
    """How many calls lie upstream of this one. Waiting for the deepest first keeps the others busy."""
    depths: dict[Any, int] = {None: 0}  # For each node: calls at or above it.
    pending = [finish]
    while pending:
        node = pending[-1]
        crossing = getattr(node, "finishes", None)
        if crossing is not None and crossing.depth is not None:
            depths[node] = crossing.depth + 1
        if node in depths:
            pending.pop()
            continue
        above = [edge[0] for edge in node.next_functions]
        if unknown := [each for each in above if each not in depths]:
            pending += unknown
            continue
        depths[node] = max((depths[each] for each in above), default=0)
        if crossing is not None:
            crossing.depth = depths[node]
    return finish.finishes.depth
