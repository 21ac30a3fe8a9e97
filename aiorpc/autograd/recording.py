"""The graph that a computation leaves for a backward request: from its results down to its arguments."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch.ddp import data_parallel_parameters
from aiorpc.autograd import graphs, isolation, refs
from aiorpc.autograd.graphs import ANCHOR, Grads, Graft, Root, accumulators_under, with_grad
from aiorpc.autograd.leaves import follow_replacements
from aiorpc.autograd.passes import Run, watch_plain_passes
from aiorpc.protocol.refs import RemoteRef

SPENT = (
    "Trying to backward through a call a second time, but the worker has freed its graph. "
    "Pass retain_graph=True to the first backward."
)
OUT_OF_REACH = (
    "backward reached the arguments of a call that it did not come through, and cannot go on from there. "
    "That call is a DataParallel's or a microbatch of Pipeline.forward_backward, or the pass is a reentrant "
    "checkpoint's. Detach what is kept from one call to the next, or pass it as an RRef."
)

live_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
_lock = threading.Lock()

_users_of_replicas = WeakIdKeyDictionary()  # By the first parameter of a DDP module, the graphs that use it.

# A module's parameters and a script's global tensors stay leaves here, though they stand for the caller's.
_ARGUMENTS = "aiorpc.arguments"  # The note on such a leaf's accumulator.
_with_leaves: weakref.WeakSet[Arguments] = weakref.WeakSet()
# By the id of such a leaf, while its handler runs. `Module.to` may give it a new accumulator, without the
# note.
_in_use: dict[int, Arguments] = {}
# Those whose originals have a history, each with the first call that brought it. In a plan, the call that
# waits for a gradient has to be older than all uses of it.
with_history_at_caller = WeakIdKeyDictionary()


class Arguments(graphs.Boundary):
    """A call's differentiable arguments, by their rows in its table of tensors."""

    leaves: Any = {}  # noqa: RUF012 - The row of each that stays a leaf. It is replaced, never changed.
    history: RemoteRef | None = None  # The caller keeps it while anything here is computed from them.
    are_gradients = False
    _pins: list[Any] | None = None

    def __init__(self, tensors: list[Any], rows: list[int], grafted: list[int], kept: Sequence[Any]) -> None:
        """Gives the `grafted` rows their history, in the list of `tensors`. The other `rows` stay leaves.

        So do the tensors that are `kept` between calls, which count as further rows.
        """
        self.rows, self.grafted = rows, grafted
        if kept or len(rows) > len(grafted):
            self.rows = [*rows, *range(len(tensors), len(tensors) + len(kept))]
            self.leaves = {tensors[row]: row for row in set(rows).difference(grafted)}
            more = enumerate(kept, len(tensors))
            self.leaves |= {leaf: row for row, leaf in more if leaf.requires_grad and leaf.is_leaf}
            self._versions: dict[int, int] = {}
            for leaf, row in self.leaves.items():
                follow_replacements(leaf, functools.partial(_add_leaf, weakref.ref(self), row))
        if grafted:
            outputs = with_grad(Graft.apply, self.backward, list(map(tensors.__getitem__, grafted)), ANCHOR)
            self._outputs = list(map(weakref.ref, outputs))
            for row, tensor in zip(grafted, outputs, strict=True):
                tensors[row] = tensor

    def lead_to(self, history: RemoteRef, derived: Sequence[int]) -> None:
        """`derived` are the positions of the arguments that are no leaves at the caller."""
        self.history = history
        graphs.loose_ends.add(self)
        if not self.leaves:
            return
        rows = {self.rows[at] for at in derived if at < len(self.rows)}
        for leaf, row in self.leaves.items():
            if row in rows:
                with_history_at_caller.setdefault(leaf, self)
        _with_leaves.add(self)
        self._pins = []
        self._note([leaf.requires_grad_() for leaf in self.leaves])  # The decoder would do so later.

    def add_leaf(self, leaf: torch.Tensor, row: int) -> None:
        self.leaves[leaf] = row
        self._note([leaf])

    def _note(self, leaves: list[torch.Tensor]) -> None:
        """A leaf's accumulator, and so this note, lasts only while a graph uses it."""
        if (pins := self._pins) is not None:
            for node in accumulators_under(_torch.pin_accumulators(leaves)):
                node.metadata[_ARGUMENTS] = self
                pins.append(node)
            _in_use.update(dict.fromkeys(map(id, leaves), self))

    def end_call(self) -> None:
        """From here on, a module that the handler has kept is a plain copy."""
        self._pins = None
        for leaf in self.leaves:
            if _in_use.get(id(leaf)) is self:
                _in_use.pop(id(leaf), None)
        self.leaves = WeakIdKeyDictionary(self.leaves)  # They may keep this alive in turn.

    def is_trained_here(self, leaf: torch.Tensor) -> bool:
        """Whether the handler has changed the leaf since an earlier backward of its own."""
        version = _torch.version(leaf)
        return self._versions.setdefault(id(leaf), version) != version

    @property
    def has_caller(self) -> bool:
        return self.history is not None and not self.history.table.connection.closed

    def add_to(self, reach: graphs.Reach) -> None:
        reach.has_arguments = True
        reach.has_caller |= self.has_caller
        reach.needs_plan |= self.are_gradients

    def backward(self, grads: Grads) -> None:
        run = Run.current()
        if run.arguments is self:
            run.add_to_arguments(zip(self.grafted, grads, strict=True))
            return
        if run.is_root and run.pass_.accumulate and run.gradients is None:
            # The handler's own pass. In one process it could read these gradients from `.grad`.
            alive = ((output(), grad) for output, grad in zip(self._outputs, grads, strict=True))
            run.accumulate(
                {
                    each: grad
                    for each, grad in alive
                    if each is not None and graphs.boundary_of(each.grad_fn) is self
                }
            )
        if run.plan is not None:
            run.plan.send_to_arguments(self, dict(zip(self.grafted, grads, strict=True)))
        elif not graphs.are_all_none(grads):
            raise RuntimeError(OUT_OF_REACH)


def _add_leaf(owner: weakref.ref[Arguments], row: int, leaf: torch.Tensor) -> None:
    if (arguments := owner()) is not None:
        arguments.add_leaf(leaf, row)


def callers_leaves(accumulators: Sequence[Any]) -> dict[torch.Tensor, Arguments]:
    """The leaves that are copies of a caller's tensors, each with the arguments that brought it.

    A copy of a leaf counts only if it has been in some graph ever since its call.
    """
    if not _with_leaves:
        return {}
    found = {}
    for node in accumulators:
        leaf, notes = node.variable, node.metadata
        if id(leaf) in _in_use:
            notes.setdefault(_ARGUMENTS, _in_use.get(id(leaf)))
        if (arguments := with_history_at_caller.get(leaf) or notes.get(_ARGUMENTS)) is not None:
            found[leaf] = arguments
    replicated = set(data_parallel_parameters(list(found))) if found else ()  # DDP keeps the accumulators.
    return {leaf: each for leaf, each in found.items() if each.has_caller and leaf not in replicated}


class Graph:
    """What a call leaves for its backward. It keeps the outputs' history, not their data."""

    arguments: Arguments | None = None
    roots: list[Root] | None = None  # Until it is spent.
    pending_roots: list[Root] | None = None  # The same for updates, but until its last backward has ended.
    ref_id = b""  # If the call made a ref, whose token is the one output.
    originals: Any = None  # The parameters of the modules in a fetched value; see `linked`.
    _accumulators: list[Any] | None = None

    def end(self, outputs: Sequence[torch.Tensor], tied: Collection[bytes] = ()) -> None:
        """Takes the call's results. The caller has the producers of the `tied` refs in its graph."""
        watch_plain_passes()
        self.made, self.devices, self._shapes, roots = graphs.now(), [], [], []
        for output in outputs:
            self.devices.append(output.device)
            self._shapes.append(output.shape if output.layout is torch.strided else None)
            # An edge has a node of its own, at which a planned pass can wait.
            has_edge = output.layout is torch.strided and output.grad_fn
            roots.append(with_grad(_torch.private_edge, output) if has_edge else output)
        reach, accumulators = graphs.search(roots, self.arguments, marks=True)
        reach.needs_plan |= reach.has_arguments or reach.is_shared
        if reach.open_refs:
            reach.open_refs = reach.open_refs.difference(tied)
        self.reach, self._accumulators = reach, None if reach.needs_plan else accumulators
        if _with_leaves:
            self._pins = _torch.pin_accumulators(outputs)  # An output may be a caller's leaf itself.
            found = callers_leaves([*accumulators, *accumulators_under(self._pins)])
            reach.needs_plan |= any(
                self.arguments is None or leaf not in self.arguments.leaves for leaf in found
            )
        self.roots = self.pending_roots = roots or None
        if not roots:
            self.arguments = None
        with _lock:
            live_graphs.add(self)
        isolation.add_graph(self)

    def note_data_parallel(self) -> None:
        """DDP reduces once, so all calls that have used it need the one run of a planned pass."""
        if replicated := data_parallel_parameters([node.variable for node in self._accumulators or ()]):
            with _lock:
                users = _users_of_replicas.setdefault(replicated[0], weakref.WeakSet())
                self.reach.needs_plan |= any(each.roots is not None for each in users)
                users.add(self)

    def leaves(self) -> list[torch.Tensor]:
        return graphs.leaves_under(self.roots or (), self._accumulators)

    def root(self, index: int) -> Root:
        if (roots := self.roots) is None:
            raise RuntimeError(SPENT)
        return roots[index]

    def use_up(self) -> None:
        """No later pass needs it."""
        self.arguments = self.roots = self.pending_roots = self._accumulators = None
        self._pins = []
        isolation.discard_graph(self)
        if self.originals is None:
            with _lock:
                live_graphs.discard(self)

    def backward(self, run: Run, seeds: Grads, execute: Callable[..., None] = Run.execute) -> Grads:
        """Returns the gradient of each argument, or nothing if there are none."""
        if self.ref_id and (run.pass_.id, self.ref_id) not in refs.pending:
            return []
        arguments, roots = self.arguments, self.roots
        if roots is None:
            raise RuntimeError(SPENT)
        if len(seeds) != len(roots):
            raise ValueError(f"the call has {len(roots)} differentiable outputs, not {len(seeds)}")
        for seed, shape in zip(seeds, self._shapes, strict=True):
            if seed is not None and shape is not None and seed.shape != shape:  # The engine would sum it up.
                raise ValueError(f"an output of shape {list(shape)} has a gradient of {list(seed.shape)}")
        seeds, accumulators = graphs.moved(seeds, self.devices), self._accumulators
        # Outputs that this pass leaves alone may still get a pass of their own, as they could locally.
        if is_partial := type(None) in map(type, seeds):
            roots = [root for root, seed in zip(roots, seeds, strict=True) if seed is not None]
            seeds, accumulators = [seed for seed in seeds if seed is not None], None
            if not seeds:
                return []
        is_last = not (is_partial or run.pass_.retain_graph or (self.ref_id and self._only_keeps_arguments()))
        if is_last:
            self.roots = None
        run.arguments, run.argument_grads = arguments, {}
        leaves = dict(arguments.leaves.items()) if arguments and arguments.leaves else {}
        sums = run.divert(leaves, are_callers=True) if leaves else ()
        try:
            execute(run, roots, seeds, accumulators, is_partial=True)
            if sums:
                run.add_to_arguments(zip(leaves.values(), [each.take() for each in sums], strict=True))
            return list(map(run.argument_grads.get, arguments.rows)) if arguments else []
        finally:
            run.arguments, run.argument_grads, run.sums = None, {}, {}
            if is_last:
                self.use_up()

    def _only_keeps_arguments(self) -> bool:
        """Whether a ref's value has no history here. Any number of passes may then go through it."""
        edge: Any = self.root(0)
        sources = edge.node.next_functions[0][0].next_functions[1:]  # Of the token.
        return all(getattr(node, "boundary", None) is (self.arguments or self) for node, _ in sources)


def record(tensors: list[Any], rows: list[int], kept: Sequence[torch.Tensor] = ()) -> Graph:
    """Begins the graph of a computation. The `rows` of `tensors` are replaced by its arguments.

    `kept` are leaves whose gradients are returned after theirs. Call the graph's `end` with the results.
    """
    graph = Graph()
    for row in rows:
        tensors[row] = tensors[row].detach()
    graph.arguments = Arguments(tensors, rows, rows, kept)
    return graph


def any_is_in_a_result(tensors: Sequence[Any]) -> bool:
    """Whether the graph of a call to this process has one of `tensors`, so that a pass may return to it."""
    with _lock:
        live = list(live_graphs)
    roots = [root for graph in live for root in graph.roots or ()]
    roots += [
        each for graph in live if graph.originals for each in graph.originals.alive() if each is not None
    ]
    nodes = set(graphs.nodes_under(roots))
    leaves = set(graphs.leaves_under(roots, [node for node in nodes if hasattr(node, "variable")]))
    return any(
        isinstance(each, torch.Tensor) and (each in leaves or each.grad_fn in nodes) for each in tensors
    )
