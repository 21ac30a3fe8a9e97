"""The caller's half of a recorded call.

A call is two nodes: inputs -> `_Finish` -> an empty tensor -> `_Start` -> outputs. Going backward, `_Start`
sends the output gradients off and `_Finish` waits for the input gradients. Starts outrank every other node
and finishes rank lowest, so the engine sets everything it can in motion before it waits for anything.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd.gradients import are_all_none, moved, node_of_edge, nodes_under
from aiorpc.autograd.passes import ANCHOR, Grads, RemoteGraph, Run, empty, recording
from aiorpc.autograd.reach import Boundary, Reach, loose_ends, now
from aiorpc.autograd.steering import guard_hooks, this_thread
from aiorpc.concurrency import device_streams
from aiorpc.concurrency.future import Future

_START_PRIORITY = 1 << 62
_LEAST_ORDINARY_PRIORITY = 256
_NO_HIGHER_ORDER = (
    "create_graph=True cannot cross this call: the pass has started inside another, "
    "as that of a reentrant checkpoint does"
)
_OUTDATED = (
    "a worker has kept an argument, and computed with it after it was changed here, as by an optimizer. Pass "
    "the tensor to each call that uses it, or let the worker own it."
)

# Held while nodes that were put off are being built.
_building = threading.RLock()

_numbering = threading.local()
is_thread_new: Callable[[], bool] = functools.partial(getattr, _numbering, "is_new", True)
_device_of = operator.attrgetter("device")


class Token:
    """Ties the calls that use an RRef to the call that made it, as a tensor of size 0.

    Most creations turn out to have no graph, so the tensor is not built until something needs it.
    """

    __slots__ = ("_recorded", "_tensor", "ref_id")

    def __init__(
        self, ref_id: bytes, *, recorded: RecordedCall | None = None, tensor: torch.Tensor | None = None
    ) -> None:
        self.ref_id = ref_id
        self._recorded = recorded
        self._tensor = tensor

    def __bool__(self) -> bool:
        return self._recorded is not None or self._tensor is not None

    def clear(self) -> None:
        with _building:
            self._recorded = self._tensor = None

    def tensor(self) -> torch.Tensor | None:
        with _building:
            # Without recursion, because a chain of creations can be very long.
            pending = [self]
            while pending:
                token, recorded = pending[-1], pending[-1]._recorded
                if recorded is None:
                    pending.pop()
                elif waiting := [each for each in recorded.tokens if each._recorded is not None]:
                    pending += waiting
                else:
                    with recording():
                        (token._tensor,) = recorded.attach([], tokens=1)
                    token._recorded = None
            return self._tensor


class CallLink(Boundary):
    """What the two nodes share. It refers to neither, nor to the callee, which may hold on to `_Finish`."""

    __slots__ = (
        "depth",
        "devices",
        "fingerprints",
        "inputs",
        "is_gate",
        "is_stream",
        "made",
        "may_be_kept",
        "reach",
        "refusal",
        "runs_code",
        "tied",
    )

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices  # Of the inputs.
        self.inputs = len(devices)
        self.made = now()
        self.is_gate = False  # Then a plan has ranked its `_Finish`, and may be running.
        self.is_stream = False
        self.runs_code = True  # Unlike a fetch, and so may call back.
        self.tied: list[bytes] = []
        self.reach: Reach | None = None
        self.refusal: str | None = None
        self.depth: int | None = None
        self.may_be_kept = False  # Its arguments, by the callee.
        self.fingerprints: dict[int, torch.Tensor] = {}  # By position, of the leaves that a pass has reached.

    def check_unchanged(self, edges: Sequence[Any], grads: Grads) -> None:
        """Raises if a leaf that gets a gradient has changed since it got an earlier one."""
        for at, ((node, _), grad) in enumerate(zip(edges, grads, strict=False)):
            if grad is not None and hasattr(node, "variable"):
                now = _fingerprint(node.variable.detach())
                if (first := self.fingerprints.setdefault(at, now)) is not now and not first.equal(now):
                    raise RuntimeError(_OUTDATED)

    def set_reach(self, is_carried: bool, open_refs: Sequence[bytes]) -> None:
        reach = Reach()
        reach.is_carried, reach.open_refs = is_carried, frozenset(open_refs)
        self.reach = reach
        loose_ends.add(self)

    def add_to(self, reach: Reach) -> None:
        reach.has_calls = True
        reach.include(self.reach)


class RecordedCall:
    __slots__ = ("graph", "link", "middle", "tokens")

    def __init__(self, inputs: Sequence[torch.Tensor], tokens: Sequence[Token]) -> None:
        self.link = CallLink(list(map(_device_of, inputs)))
        self.tokens = tokens
        self.graph: RemoteGraph | Future[RemoteGraph | None] | None = None  # A future for a creation.
        # Now, because an in-place operation may give an input another history before the reply comes.
        self.middle: torch.Tensor | None = None
        if inputs:
            with recording():
                self.middle = self._make_middle(inputs)

    def attach(self, outputs: list[torch.Tensor], *, tokens: int) -> Sequence[torch.Tensor]:
        """Returns `outputs`, which nobody else may have seen, as results of the call, and then tokens.

        Call it while `recording`.
        """
        if is_thread_new():
            outrank_finishes()
        for _ in range(tokens):
            outputs.append(empty())
        if self.middle is None:
            self.middle = self._make_middle(())
        attached = _Start.apply(self, outputs, self.middle)
        _torch.set_priority(attached[0].grad_fn, _START_PRIORITY)
        return attached

    def _make_middle(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        tied = {}
        for token in self.tokens:
            if (tensor := token.tensor()) is not None:
                tied[token.ref_id] = tensor
        self.link.tied, self.tokens = list(tied), ()
        _pins = _torch.pin_accumulators(inputs) if inputs else ()
        return _Finish.apply(self.link, ANCHOR, *inputs, *tied.values())


def outrank_finishes(_: object = None) -> None:
    """A thread numbers its nodes from 0, which is where the finishes rank. This skips the low numbers."""
    _numbering.is_new = False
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
    def forward(ctx: Any, call: RecordedCall, outputs: list[torch.Tensor], _middle: torch.Tensor) -> Any:
        ctx.link, ctx.graph = call.link, call.graph
        _torch.keep_alive(ctx, (call.link, call.graph))
        ctx.set_materialize_grads(False)
        return guard_shared_memory(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        link, run = ctx.link, this_thread.run or Run.current()
        if run.plan is not None and run.plan.send_to_results(link, grads):
            return None, None, None
        if are_all_none(grads):
            return None, None, None
        try:
            if link.refusal is not None:
                raise RuntimeError(link.refusal)
            graph = ctx.graph.wait() if isinstance(ctx.graph, Future) else ctx.graph
            run.check_not_stopped()
            finish = ctx.next_functions[0][0]
            is_planned = run.plan is not None and run.plan.has(finish)
            if is_planned and graph is not ctx.graph and getattr(graph, "for_plans", None):
                return None, None, None  # A creation, whose producer is in the plan if the value is.
            if graph is not None:
                if torch.is_grad_enabled():
                    raise RuntimeError(_NO_HIGHER_ORDER)
                if not link.is_gate:
                    _torch.set_priority(finish, _depth(finish))
                run.start(link, graph.backward(run.pass_, grads))
        except BaseException:
            run.wait_for_started()
            raise
        if link.tied and not run.pass_.accumulate:
            # `grad()` rightly skips producers that do not lead to its inputs.
            producers = ctx.next_functions[0][0].next_functions[-len(link.tied) :]
            for ref_id, edge in zip(link.tied, producers, strict=True):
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
    def forward(ctx: Any, link: CallLink, *_inputs: torch.Tensor) -> torch.Tensor:
        ctx.finishes = ctx.boundary = link
        ctx.set_materialize_grads(False)
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor | None) -> Any:
        link, run = ctx.finishes, this_thread.run or Run.current()
        if link in run.started:
            grads = run.collect(run.result_of(link))
        elif run.plan is not None:
            grads, link.may_be_kept = run.plan.receive(link), True
        else:
            return (None,) * (2 + link.inputs + len(link.tied))
        grads = moved(grads, link.devices) if grads else [None] * link.inputs
        if link.may_be_kept and not run.pass_.retain_graph:
            link.check_unchanged(ctx.next_functions[1:], grads)
        if types.NoneType in map(type, grads):
            edges = zip(ctx.next_functions[1:], grads, strict=False)
            _pass_none_on([node for (node, _), grad in edges if grad is None])
        device_streams.keep_for_this_stream(grads)  # The engine takes this node's stream for their maker.
        return None, None, *grads, *[empty()] * len(link.tied)


def _fingerprint(leaf: torch.Tensor) -> torch.Tensor:
    """Fused optimizers and writes to `.data` leave the version as it is. A sum of integers has no order."""
    if type(leaf) is not torch.Tensor or leaf.layout is not torch.strided or leaf.is_nested:
        return torch.tensor(_torch.version(leaf))
    kind = torch.int32 if leaf.itemsize >= 4 else torch.int16 if leaf.itemsize == 2 else torch.int8
    return leaf.resolve_conj().resolve_neg().contiguous().view(-1).view(kind).sum(dtype=kind)


def _pass_none_on(pending: list[Any]) -> None:
    """For the history of arguments that a call has not used, which one process would not run at all.

    torch gives a custom function zeros in place of None, and to an optimizer the two are not alike.
    """
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            guard_hooks(node.variable)
        elif node is not None and _pass_none_on not in node.metadata:
            node.metadata[_pass_none_on] = True
            if leaf_hooks.is_users_function(node):
                node.register_hook(_none_for_none)
            pending += map(node_of_edge, node.next_functions)


def _none_for_none(made: Grads, given: Grads) -> Grads | None:
    return (None,) * len(made) if are_all_none(given) else None


def _depth(finish: Any) -> int:
    """How many calls lie upstream of this one. Waiting for the deepest first keeps the others busy."""
    depths: dict[Any, int] = {None: 0}  # For each node: calls at or above it.
    pending = [finish]
    while pending:
        node = pending[-1]
        link = getattr(node, "finishes", None)
        if link is not None and link.depth is not None:
            depths[node] = link.depth + 1
        if node in depths:
            pending.pop()
            continue
        above = list(map(node_of_edge, node.next_functions))
        if unknown := list(itertools.filterfalse(depths.__contains__, above)):
            pending += unknown
            continue
        depths[node] = max(map(depths.__getitem__, above), default=0)
        if link is not None:
            link.depth = depths[node]
    return finish.finishes.depth
