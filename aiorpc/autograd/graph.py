"""The callee's half of a recorded call."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch.ddp import data_parallel_parameters
from aiorpc.autograd import isolation, reach, sharing, successors
from aiorpc.autograd.gradients import (
    Root,
    accumulators_under,
    add,
    are_all_none,
    moved,
    nodes_above,
    nodes_under,
)
from aiorpc.autograd.ledgers import Ledger
from aiorpc.autograd.nodes import guard_shared_memory
from aiorpc.autograd.passes import ANCHOR, Grads, Pass, Run, mirrored, recording
from aiorpc.protocol.refs import RemoteRef

live_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()

# Those that may be part of a call that this process made.
_callbacks: weakref.WeakSet[Graph] = weakref.WeakSet()

_lenders: weakref.WeakSet[Inputs] = weakref.WeakSet()
_LENDER = "aiorpc.lender"
# By the id of a leaf, while its handler runs. `Module.to` may give it a new accumulator, which has no note.
_lent_now: dict[int, Inputs] = {}

# Copies of tensors that have a history at a caller, each with the first call that brought it. In a plan, the
# call that waits for a gradient has to be older than all uses of it.
_derived = WeakIdKeyDictionary()

_users_of_replicas = WeakIdKeyDictionary()  # By the first parameter of a DDP module, the graphs that use it.

_lock = threading.Lock()


class Inputs(reach.Boundary):
    """A call's differentiable arguments. Making this links them, in the list of `tensors`."""

    __slots__ = (
        "_are_gradients",
        "_pins",
        "_versions",
        "call",
        "history",
        "leaves",
        "linked",
        "linked_rows",
        "rows",
    )

    def __init__(
        self, tensors: list[Any], rows: list[int], linked_rows: list[int], kept: Sequence[Any] = ()
    ) -> None:
        """The `rows` that are not linked are the parameters of modules, which have to stay leaves.

        So do the tensors that are `kept` between calls. They count as further rows.
        """
        self.call = object()
        self.history: RemoteRef | None = None
        self._are_gradients = False
        self._pins: list[Any] | None = None
        self._versions: dict[int, int] = {}
        self.rows, self.linked_rows = rows, linked_rows
        self.leaves: Any = {tensors[row]: row for row in set(self.rows).difference(self.linked_rows)}
        if kept:
            self.rows = [*rows, *range(len(tensors), len(tensors) + len(kept))]
            self.leaves.update(
                (leaf, row)
                for row, leaf in enumerate(kept, len(tensors))
                if leaf.requires_grad and leaf.is_leaf
            )
        for leaf, row in self.leaves.items():
            successors.follow(leaf, functools.partial(_add_leaf, weakref.ref(self), row))
        if self.linked_rows:
            with recording():
                linked = _Arguments.apply(self, [tensors[row] for row in self.linked_rows], ANCHOR)
            self.linked = list(map(weakref.ref, linked))
            for row, tensor in zip(self.linked_rows, linked, strict=True):
                tensors[row] = tensor

    def lead_to(self, history: RemoteRef, derived: Sequence[int], *, are_gradients: bool) -> None:
        """The caller keeps that for as long as anything here is computed from the arguments.

        `derived` are the positions of those that are no leaves there.
        """
        self.history, self._are_gradients = history, are_gradients
        rows = {self.rows[at] for at in derived if at < len(self.rows)} if derived else ()
        for leaf, row in self.leaves.items() if rows else ():
            if row in rows:
                _derived.setdefault(leaf, self)
        reach.loose_ends.add(self)
        if self.leaves:
            _lenders.add(self)
            self._pins = []
            self._lend([leaf.requires_grad_() for leaf in self.leaves])  # The decoder would do so later.

    def add_leaf(self, leaf: torch.Tensor, row: int) -> None:
        self.leaves[leaf] = row
        self._lend([leaf])

    def _lend(self, leaves: list[torch.Tensor]) -> None:
        """A leaf's accumulator, and so this note, lasts only while a graph uses it."""
        if (pins := self._pins) is not None:
            for node in accumulators_under(_torch.pin_accumulators(leaves)):
                node.metadata[_LENDER] = self
                pins.append(node)
            _lent_now.update(dict.fromkeys(map(id, leaves), self))

    def end_call(self) -> None:
        """From here on, a module that the handler has kept is a plain copy."""
        self._pins = None
        for leaf in self.leaves:
            if _lent_now.get(id(leaf)) is self:
                _lent_now.pop(id(leaf), None)
        if self.leaves:  # They may keep this alive in turn, through `_derived` or a hook.
            self.leaves = WeakIdKeyDictionary(self.leaves)

    def is_trained_here(self, leaf: torch.Tensor) -> bool:
        """Whether the handler has changed the leaf since an earlier backward of its own."""
        version = _torch.version(leaf)
        return self._versions.setdefault(id(leaf), version) != version

    @property
    def has_caller(self) -> bool:
        return self.history is not None and not self.history.table.connection.closed

    def add_to(self, found: reach.Reach) -> None:
        found.has_arguments = True
        found.has_caller |= self.has_caller
        found.is_carried |= self._are_gradients

    def leading_here(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those of `tensors` that were computed from the arguments."""
        leaves = self.leaves

        def is_argument(node: Any) -> bool:
            return reach.boundary_of(node) is self or getattr(node, "variable", None) in leaves

        reached = nodes_above(tensors, is_argument)
        return [tensor for tensor in tensors if tensor.grad_fn in reached or is_argument(tensor.grad_fn)]


def _add_leaf(owner: weakref.ref[Inputs], row: int, leaf: torch.Tensor) -> None:
    if (inputs := owner()) is not None:
        inputs.add_leaf(leaf, row)


stands_for_history = _derived.__contains__


def lenders_of(accumulators: Sequence[Any]) -> dict[torch.Tensor, Inputs]:
    """The leaves that are copies of a caller's tensors.

    A copy of a leaf counts only if it has been in some graph ever since its call.
    """
    if not _lenders:
        return {}
    for node in accumulators if _lent_now else ():
        if (inputs := _lent_now.get(id(node.variable))) is not None:
            node.metadata.setdefault(_LENDER, inputs)
    found = {node.variable: node.metadata[_LENDER] for node in accumulators if _LENDER in node.metadata}
    if _derived:
        found |= {
            node.variable: _derived[node.variable] for node in accumulators if node.variable in _derived
        }
    replicated = set(data_parallel_parameters(list(found))) if found else ()  # DDP keeps the accumulators.
    return {leaf: each for leaf, each in found.items() if each.has_caller and leaf not in replicated}


class Graph:
    """What a call left behind for its backward. It keeps the outputs' history, not their data."""

    __slots__ = (
        "__weakref__",
        "_accumulators",
        "_call",
        "_parameters",
        "_passed_on",
        "_pins",
        "_ref_id",
        "_roots",
        "devices",
        "inputs",
        "made",
        "module",
        "reach",
    )

    def __init__(
        self,
        inputs: Inputs | None,
        outputs: Sequence[torch.Tensor],
        ref_id: bytes = b"",
        parameters: Sequence[torch.Tensor | None] = (),
        *,
        is_callback: bool = False,
        tied: Collection[bytes] = (),
    ) -> None:
        """`parameters` are those of the result's modules. The gradients of their copies come back here.

        None stands for one that takes none. The caller has the producers of the `tied` refs in its graph.
        """
        self._call = inputs.call if inputs else object()
        self.inputs = inputs if outputs else None
        self._ref_id = ref_id  # If the call made a ref, whose token is the one output.
        self.devices = [output.device for output in outputs]
        self.made = reach.now()
        # A copy does not keep its original alive, unless that is itself a copy and has to pass gradients on.
        self._parameters = [None if each is None else weakref.ref(each) for each in parameters]
        self.module: weakref.ref[torch.nn.Module] | None = None  # Whose they are, if it has been fetched.
        self._passed_on = [each for each in parameters if each is not None and each in mirrored]
        with recording():
            self._roots: list[Root] | None = [_root(output) for output in outputs] or None
        self.reach, self._accumulators = reach.of_call(self._roots or (), inputs, tied)
        if _lenders:
            self._pins = _torch.pin_accumulators(outputs)  # An output may be a lent leaf itself.
            lent = lenders_of([*(self._accumulators or ()), *accumulators_under(self._pins)])
            self.reach.is_carried |= any(inputs is None or leaf not in inputs.leaves for leaf in lent)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._note_data_parallel()
        with _lock:
            live_graphs.add(self)
            if is_callback:
                _callbacks.add(self)
        if self._roots is not None:
            isolation.watch(self, self._roots)
            sharing.add_user(self, self._call, self._roots)

    def _note_data_parallel(self) -> None:
        """DDP reduces once, so all calls that have used it need the one run of a planned pass."""
        leaves = [node.variable for node in self._accumulators or ()]
        if replicated := data_parallel_parameters(leaves):
            with _lock:
                users = _users_of_replicas.setdefault(replicated[0], weakref.WeakSet())
                self.reach.is_carried |= any(each.has_outputs for each in users)
                users.add(self)

    @property
    def has_parameters(self) -> bool:
        if not self._parameters:
            return False
        return self._live_module() is not None or any(each is not None for each in self._live_parameters())

    def _live_module(self) -> torch.nn.Module | None:
        return None if self.module is None else self.module()

    @property
    def has_outputs(self) -> bool:
        return self._roots is not None

    @property
    def is_spent(self) -> bool:
        return self._roots is None and not self.has_parameters

    def _live_parameters(self) -> list[torch.Tensor | None]:
        return [None if each is None else each() for each in self._parameters]

    def _seeds_for_outputs(self, seeds: Grads, ledger: Ledger) -> list[tuple[Root, torch.Tensor]]:
        if self._ref_id and self._ref_id not in ledger.deposits:
            return []
        if (roots := self._roots) is None:
            raise RuntimeError(SPENT)
        if len(seeds) != len(roots):
            raise ValueError(f"the call has {len(roots)} differentiable outputs, not {len(seeds)}")
        return [pair for pair in zip(roots, moved(seeds, self.devices), strict=True) if pair[1] is not None]

    def _seeds_for_parameters(self, seeds: Grads) -> dict[torch.Tensor, torch.Tensor]:
        due = [pair for pair in zip(self._live_parameters(), seeds, strict=True) if pair[1] is not None]
        has_module = self._live_module() is not None
        for parameter, seed in due:
            if has_module if parameter is None else parameter.shape != seed.shape:  # type: ignore[union-attr]
                raise RuntimeError(unlinked("a parameter has been resized, or replaced at the owner"))
        return {
            parameter: seed.to(parameter.device)  # type: ignore[union-attr]
            for parameter, seed in due
            if parameter is not None and parameter.requires_grad
        }

    def root(self, index: int) -> Root:
        if (roots := self._roots) is None:
            raise RuntimeError(SPENT)
        return roots[index]

    def use_up(self) -> None:
        """No later pass needs it."""
        self.inputs = self._roots = self._accumulators = None
        self._pins = []
        isolation.unwatch(self)
        sharing.remove_user(self)
        if not self._parameters:
            with _lock:
                live_graphs.discard(self)

    def backward(self, pass_: Pass, seeds: Grads) -> tuple[Grads, Run]:
        """Returns the gradients of the inputs, or an empty list if there are none."""
        inputs, run = self.inputs, Run(pass_, self._call)
        if not (due := self._seeds_for_outputs(seeds, run.ledger)):
            return [], run
        # Outputs that this pass left alone may still get a pass of their own, as they could locally.
        is_whole = len(due) == len(seeds)
        accumulators = self._accumulators if is_whole else None
        if is_whole and not pass_.retain_graph and not (self._ref_id and self._only_keeps_arguments()):
            self.inputs = self._roots = self._accumulators = None
        leaves = dict(inputs.leaves.items()) if inputs else {}
        with run.ledger.lock:
            run.ledger.of_calls.append(run)
        try:
            roots, used = zip(*due, strict=True)
            found = run.execute(roots, used, list(leaves), accumulators, is_partial=True)
        finally:
            with run.ledger.lock:
                run.ledger.of_calls.remove(run)
            if self._roots is None:
                self.use_up()
        if inputs is None:
            return [], run
        by_row = dict(zip(inputs.linked_rows, run.input_grads, strict=False))
        run.input_grads = ()
        for row, grad in zip(leaves.values(), found, strict=True):
            by_row[row] = add(by_row.get(row), grad)
        return [by_row.get(row) for row in inputs.rows], run

    def _only_keeps_arguments(self) -> bool:
        """Whether a ref's value has no history here. Any number of passes may then go through it."""
        edge: Any = self.root(0)
        sources = edge.node.next_functions[0][0].next_functions[1:]  # Of the token.
        return bool(sources) and all(getattr(node, "boundary", self) is self.inputs for node, _ in sources)

    def backward_to_parameters(self, pass_: Pass, seeds: Grads, create_graph: bool) -> tuple[Grads, Run]:
        """Adds what the copies of the result's parameters got. Any number of passes may."""
        run = Run(pass_, object(), create_graph=create_graph)
        if due := self._seeds_for_parameters(seeds):
            run.execute(list(due), list(due.values()), is_partial=True)
        return [], run


def reached_by_callbacks(roots: Sequence[Root], tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Those of `tensors` that a call under `roots` may have used by calling back into this process."""
    reached = _reached_by(_callbacks, tensors)
    calls = (node.finishes for node in nodes_under(roots) if hasattr(node, "finishes")) if reached else ()
    return reached if any(call.runs_code for call in calls) else []


def any_is_in_a_result(tensors: Sequence[Any]) -> bool:
    """Then a later call's arguments may have been computed from it."""
    return bool(_reached_by(live_graphs, tensors))


def _reached_by(among: weakref.WeakSet[Graph], tensors: Sequence[Any]) -> list[torch.Tensor]:
    if not among:
        return []
    with _lock:
        graphs = list(among)
    theirs = [root for graph in graphs for root in graph._roots or ()]
    theirs += [each for graph in graphs for each in graph._live_parameters() if each is not None]
    nodes = set(nodes_under(theirs))
    leaves = {getattr(node, "variable", None) for node in nodes} | {
        root for root in theirs if isinstance(root, torch.Tensor)
    }
    tensors = [each for each in dict.fromkeys(tensors) if isinstance(each, torch.Tensor)]
    return [each for each in tensors if each in leaves or each.grad_fn in nodes]


def unlinked(reason: str) -> str:
    return (
        f"the gradients of a fetched module cannot reach its original: {reason}. Fetch it again; or for a "
        "module on its own, fetch it under ref.with_options(grad=False), or use copy.deepcopy(module)."
    )


SPENT = (
    "Trying to backward through a call a second time, but the worker has freed its graph. "
    "Pass retain_graph=True to the first backward."
)
OUT_OF_REACH = (
    "backward reached the arguments of a call that it did not come through, and cannot go on from there: "
    "the pass is that of a reentrant checkpoint, a DataParallel "
    "or Pipeline.forward_backward. Detach what is kept from one call to the next, or pass it as an RRef."
)


def _root(output: torch.Tensor) -> Root:
    """An edge has a node of its own, at which a planned pass can wait."""
    return _torch.private_edge(output) if output.layout is torch.strided and output.grad_fn else output


class _Arguments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Inputs, tensors: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.boundary = inputs
        _torch.keep_alive(ctx, inputs)
        ctx.set_materialize_grads(False)
        return guard_shared_memory(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        inputs, run = ctx.boundary, Run.current()
        if run.call is None and run.pass_.accumulate and run.gradients is None:
            # The handler's own pass. In one process it could read these gradients from `.grad`.
            alive = ((ref(), grad) for ref, grad in zip(inputs.linked, grads, strict=True))
            run.accumulate({each: grad for each, grad in alive if each is not None and each.grad_fn is ctx})
        if run.plan is not None:
            run.plan.send_to_arguments(inputs, dict(zip(inputs.linked_rows, grads, strict=True)))
        if run.plan is not None or are_all_none(grads):
            return None, None, None
        with run.ledger.lock:
            # If this is a callback, the call's own run is waiting for it.
            own = next((each for each in (run, *run.ledger.of_calls) if each.call is inputs.call), None)
            if own is None:
                raise RuntimeError(OUT_OF_REACH)
            own.input_grads = list(map(add, own.input_grads, grads)) if own.input_grads else grads
        return None, None, None
