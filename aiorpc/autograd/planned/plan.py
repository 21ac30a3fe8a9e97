"""One process's part in a planned pass."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc._torch.ddp import data_parallel_parameters
from aiorpc.autograd import graphs, passes
from aiorpc.autograd.caller import CallLink
from aiorpc.autograd.graphs import Grads, Root, add, are_all_none
from aiorpc.autograd.leaves import this_thread
from aiorpc.autograd.passes import Pass, Returned, Run
from aiorpc.autograd.planned.subgraph import Entrance, Exit, Subgraph
from aiorpc.autograd.recording import OUT_OF_REACH, Arguments, Graph, callers_leaves
from aiorpc.autograd.requests import Backward, RemoteGraph, is_not_found
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    end_of,
    has_failed,
    ignore_failure,
    resolve,
)
from aiorpc.concurrency.gathering import all_done
from aiorpc.errors import NotFound
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.outgoing import Call
from aiorpc.v1 import exchange_pb2 as pb

ByRow = dict[int, torch.Tensor | None]
Target = Graph | torch.Tensor  # The tensor is the history of a call's arguments.

_TOO_LATE = (
    "a reentrant checkpoint in a handler has used an argument of the call without taking it as an input, and "
    "its gradient comes too late for this pass. Pass it to the checkpoint, or use use_reentrant=False."
)
_USED_UP = Returned((), {}, None)

_plans: weakref.WeakValueDictionary[bytes, Plan] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def join(pass_: Pass, create_graph: bool) -> tuple[Plan, bool]:
    """This process's plan, and whether it is new. It lasts while whoever caused it keeps it."""
    with _lock:
        if (plan := _plans.get(pass_.id)) is not None:
            return plan, False
        plan = _plans[pass_.id] = Plan(Run(pass_, create_graph=create_graph), leads=False)
        return plan, True


def find(pass_id: bytes) -> Plan:
    if (plan := _plans.get(pass_id)) is None:
        raise NotFound("the backward pass has not been announced, or is over")
    return plan


def lead(run: Run, roots: Sequence[Root], seeds: Any, pruned_to: Sequence[Root] | None = None) -> None:
    """Runs a pass that starts here. Calls that do not plainly lead to `pruned_to` are left out."""
    with _lock:
        plan = _plans[run.pass_.id] = Plan(run, leads=True)
    graphs.with_grad(plan.lead, roots, seeds, pruned_to)


def lead_inside(outer: Run, roots: Sequence[Root], seeds: Any, retain_graph: bool) -> None:
    """Runs a part of a pass as a planned pass of its own. It ends at the arguments of an ordinary run."""
    pass_ = outer.pass_._replace(id=outer.key + os.urandom(8), retain_graph=retain_graph)
    run = Run(pass_, is_root=outer.is_root, create_graph=outer.create_graph)
    if outer.plan is None:
        run.arguments, run.argument_grads, run.sums = outer.arguments, outer.argument_grads, outer.sums
    lead(run, roots, seeds)
    outer.take_over(Returned((), run.unsettled(), run.holds))
    outer.for_hooks += run.for_hooks
    outer.unfinished += run.unfinished


class _Message(Backward):
    def __init__(self, hold: RemoteRef, run: Run, stage: int, payload: Any) -> None:
        hold.table.connection.loop.refuse_to_block()
        graph, self._stage = RemoteGraph(hold, 0, "plan"), stage
        super().__init__(graph, run.pass_, payload, stage=stage, create_graph=run.create_graph)

    def send(self) -> Future[Any]:
        if self._stage == pb.STAGE_DELIVER:  # A run waits for it, and may have taken the last credit.
            self.scope["depth"] = self.scope.get("depth", 0) + 1
            self.rank += 2
        return super().send()

    def fail(self, error: BaseException) -> None:
        if self._stage == pb.STAGE_ANNOUNCE and is_not_found(error):
            resolve(self.future, _USED_UP)
        else:
            Call.fail(self, error)


class Plan:
    def __init__(self, run: Run, *, leads: bool) -> None:
        if not run.pass_.accumulate:
            # Only the root knows what `grad()` asks for, so the rest runs more than one process would free.
            run.pass_ = run.pass_._replace(retain_graph=True)
        self.run, self._leads = run, leads
        self._wanted = set(run.sums)  # The ids of the leaves whose gradients the leader takes itself.
        self._lock = threading.Lock()
        self._inbox: dict[Any, Future[Any]] = {}
        self._sent: dict[Any, Future[Any]] = {}
        run.awaited = self._inbox, self._sent
        self._subgraph: Subgraph | None = Subgraph(run, functools.partial(_gradient_of_output, self._inbox))
        self._announced: list[tuple[Target, Sequence[int]]] = []
        self._is_walking = leads
        self._own_roots: Sequence[Root] = ()
        self._exits: dict[Exit, RemoteRef] = {}
        self._children: list[Any] = []  # Holds on the plans that this one has caused.
        self._of_entered: dict[torch.Tensor, Arguments] = {}  # The callers' leaves of the calls in it.
        self._for_arguments: dict[Arguments, ByRow] = defaultdict(dict)
        self._held_back: dict[torch.Tensor, torch.Tensor | None] = {}
        self._nodes: set[Any] = set()
        self._sources: dict[Arguments, set[Any]] = {}

    def lead(self, roots: Sequence[Root], seeds: Any, pruned_to: Sequence[Root] | None) -> None:
        subgraph, self._own_roots = self._subgraph, roots
        assert subgraph is not None
        if pruned_to is not None:
            subgraph.only = graphs.nodes_leading_to(roots, pruned_to)
        subgraph.walk(roots)
        self._complete(subgraph)
        # Hooks have to see late gradients too, and only here is it known when no more will come.
        leaves = graphs.leaves_under([*roots, *subgraph.roots])
        hooked = [*filter(_torch.tensor_hooks, leaves), *data_parallel_parameters(leaves)]
        self._held_back = dict.fromkeys(
            set(leaves).intersection(hooked).difference(*subgraph.sources.values())
        )
        for leaf in self._held_back:
            subgraph.wait_for(leaf, functools.partial(self._take_late, leaf), 0)
        self.execute(roots, seeds or [None] * len(roots))

    def _take_late(self, leaf: torch.Tensor) -> torch.Tensor | None:
        self._wait_for_replies()
        with self._lock:
            return self._held_back.pop(leaf)

    # Announcing.

    def announce(self, target: Target, outputs: Sequence[int]) -> None:
        """Returns at once if another thread is walking. So the stage ends when the root's has."""
        with self._lock:
            if (subgraph := self._subgraph) is None:
                raise NotFound("the backward pass has begun")
            self._announced.append((target, outputs))
            is_first, self._is_walking = not self._is_walking, True
        if is_first:
            self._complete(subgraph)

    def _complete(self, subgraph: Subgraph) -> None:
        while True:
            self._announce_exits(subgraph)
            with self._lock:
                due, self._announced = self._announced, []
                if not due:
                    self._is_walking = False
                    return
            for target, outputs in due:
                self._enter(subgraph, target, outputs)

    def _enter(self, subgraph: Subgraph, target: Target, outputs: Sequence[int]) -> None:
        if subgraph.only is not None and getattr(target, "grad_fn", None) not in subgraph.only:
            subgraph.only = None
            subgraph.nodes.clear()
            subgraph.walk([*self._own_roots, *subgraph.roots])
        if is_new := (entrance := entrance_of(target)) not in self._inbox:
            ignore_failure(self._inbox.setdefault(entrance, Future()))
        if isinstance(target, Graph):
            if (arguments := target.arguments) is not None:
                self._of_entered |= dict.fromkeys(arguments.leaves.keys(), arguments)
            subgraph.enter_results(target, outputs)
        elif is_new:
            subgraph.add_root(target, graphs.empty())

    def _announce_exits(self, subgraph: Subgraph) -> None:
        due, subgraph.new_exits, run = subgraph.new_exits, {}, self.run
        try:
            for exit_, (hold, outputs) in due.items():
                run.check_not_stopped()
                run.start(exit_, _Message(hold, run, pb.STAGE_ANNOUNCE, sorted(outputs)).start())
            for exit_, (hold, _) in due.items():
                # A graph that has been used is an error only if a gradient comes for it.
                if (returned := run.collect(exit_)) is not _USED_UP:
                    self._exits[exit_] = hold
                    self._children += [returned.hold] if returned.hold else []
        finally:
            run.wait_for_started()

    # Running.

    def execute(self, roots: Sequence[Root] = (), seeds: Grads = ()) -> tuple[Grads, Run]:
        with self._lock:
            subgraph, self._subgraph = self._subgraph, None
        if subgraph is None:
            raise NotFound("the backward pass has begun")
        try:
            for child in self._children:
                self._send(child, pb.STAGE_RUN, ())
            self._run_engine(subgraph, [*roots, *subgraph.roots], [*seeds, *subgraph.seeds])
            self._wait_for_replies()
            for future in self._sent:
                self.run.take_over(future.value())
        except BaseException:
            # Only the leader tells everybody, or it might hear of a cancellation before the cause.
            (passes.give_up if self._leads else passes.stop)(self.run.pass_.id)
            raise
        finally:
            self.run.plan, self._own_roots, self._nodes, self._held_back = None, (), set(), {}
            for each in self._inbox, self._sent, self._exits, self._sources, self._for_arguments:
                each.clear()
        return [], self.run

    def _wait_for_replies(self) -> None:
        """Like a node that waits, it fails as soon as any request does."""
        end = self._inbox[None] = Future()
        for future in filter(has_failed, self._sent):
            copy_outcome(future, end)
        add_listener(all_done([end_of(each) for each in self._sent]), lambda _: resolve(end))
        end.wait()

    def _run_engine(self, subgraph: Subgraph, roots: list[Root], seeds: Grads) -> None:
        self.run.plan, self._nodes, self._sources = self, subgraph.nodes, subgraph.sources
        subgraph.rank_nodes()
        delivered = {leaf: arguments for arguments, own in self._sources.items() for leaf in own - {None}}
        callers: dict[torch.Tensor, Arguments] = {}
        if subgraph.only is None:
            if any(map(_torch.is_reentrant_checkpoint, subgraph.nodes)):  # Its leaves are not in the graph.
                callers = {leaf: arguments for arguments in self._sources for leaf in arguments.leaves}
            callers |= callers_leaves(subgraph.accumulators) | self._of_entered | delivered
        with contextlib.ExitStack() as stack:
            for node, hook in subgraph.prehooks.items():
                stack.enter_context(node.register_prehook(hook))
            for leaf, arguments in delivered.items():
                stack.enter_context(
                    leaf.register_hook(functools.partial(self._deliver_leaf, arguments, leaf))
                )
            for graph, outputs in () if self.run.pass_.retain_graph else subgraph.outputs.items():
                if len(outputs) == len(graph.devices):
                    stack.callback(graph.use_up)
            late = self._execute(self.run, roots, seeds, callers, prunes=subgraph.only is not None)
        for leaf in delivered:
            late.pop(leaf, None)
        for arguments, grads in _by_caller(late, callers, self._for_arguments).items():
            self._send(arguments.history, pb.STAGE_LATE, grads)

    def _execute(
        self,
        run: Run,
        roots: Any,
        seeds: Grads,
        callers: Mapping[torch.Tensor, Arguments],
        prunes: bool = False,
    ) -> dict[torch.Tensor, torch.Tensor]:
        """Returns the gradients of the leaves that stand for a caller's, unless the leader wants them."""
        earlier = run.sums
        sums = run.divert([leaf for leaf in callers if id(leaf) not in self._wanted], are_callers=True)
        try:
            run.execute(roots, seeds, prunes=prunes, is_partial=True)
        finally:
            run.sums = earlier
        late = {each.leaf: grad for each in sums if (grad := each.take()) is not None}
        if run.pass_.accumulate:  # The worker may be training what it has kept as its own.
            own = [leaf for leaf in late if leaf not in self._of_entered]
            run.accumulate({leaf: leaf_hooks.run_copies(leaf, late[leaf]) for leaf in own})
        return late

    def _send(self, hold: Any, stage: int, payload: Sequence[Any]) -> None:
        self.run.check_not_stopped()
        future = _Message(hold, self.run, stage, payload).start()
        self._sent[future] = future
        ignore_failure(future)
        add_listener(future, functools.partial(_spread_failure, self._inbox))

    def deliver(self, target: Target, grads: Grads) -> None:
        # After a failure the inbox is empty, and the sender is about to be stopped.
        if (future := self._inbox.get(entrance_of(target))) is not None:
            resolve(future, list(grads))

    def add_late(self, middle: Any, grads: Grads) -> tuple[Grads, Run]:
        """For arguments that are leaves, which need not get their gradients all at once."""
        link, run = middle.grad_fn.boundary, Run(self.run.pass_, create_graph=self.run.create_graph)
        edges, grads = middle.grad_fn.next_functions[1:], graphs.moved(grads, link.devices)
        due: Any = [(edge[0], grad) for edge, grad in zip(edges, grads, strict=False) if grad is not None]
        if not all(hasattr(node, "variable") for node, _ in due):
            raise RuntimeError(_TOO_LATE)
        if link.is_stream:  # A generator keeps its arguments.
            link.check_unchanged(edges, grads)
        with self._lock:
            for node, grad in due:
                if node.variable in self._held_back:
                    self._held_back[node.variable] = add(self._held_back[node.variable], grad)
            due = [(node, grad) for node, grad in due if node.variable not in self._held_back]
        if due:
            callers = callers_leaves([node for node, _ in due])
            late = self._execute(run, [each.variable for each, _ in due], [grad for _, grad in due], callers)
            for arguments, onward in _by_caller(late, callers, defaultdict(dict)).items():
                assert arguments.history is not None
                run.take_over(_Message(arguments.history, run, pb.STAGE_LATE, onward).start().wait())
        return [], run

    # For the nodes, inside the engine. A reentrant checkpoint's go the ordinary way.

    def has(self, node: Any) -> bool:
        return node in self._nodes

    def send_to_results(self, link: CallLink, grads: Grads) -> bool:
        """False if they have to go the ordinary way."""
        hold = None if self.run.engines > 1 else self._exits.get(link)
        if hold is not None:
            self._send(hold, pb.STAGE_DELIVER, grads)
        return hold is not None

    def send_to_arguments(
        self, arguments: Arguments, by_row: ByRow, source: torch.Tensor | None = None
    ) -> None:
        if arguments.history is None and not are_all_none(list(by_row.values())):
            raise RuntimeError(OUT_OF_REACH)
        _add_rows(self._for_arguments[arguments], by_row)
        if self.run.engines > 1 or (awaited := self._sources.get(arguments)) is None:
            return
        awaited.discard(source)
        if not awaited:
            sums = self._for_arguments.pop(arguments)
            self._send(arguments.history, pb.STAGE_DELIVER, list(map(sums.get, arguments.rows)))

    def _deliver_leaf(self, arguments: Arguments, leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        if this_thread.run is self.run:
            self.send_to_arguments(arguments, {arguments.leaves[leaf]: grad}, leaf)

    def receive(self, link: CallLink) -> Grads:
        if self.run.engines > 1 or link not in self._inbox:
            return ()
        grads = self._inbox[link].wait()
        del self._inbox[link]
        return grads


def entrance_of(target: Any) -> Entrance:
    return target if isinstance(target, Graph) else target.grad_fn.boundary


def _gradient_of_output(inbox: dict[Any, Future[Any]], graph: Graph, index: int) -> torch.Tensor | None:
    grads = inbox[graph].wait()
    grad, grads[index] = grads[index], None
    return None if grad is None else grad.to(graph.devices[index])


def _spread_failure(inbox: dict[Any, Future[Any]], done: Future[Any]) -> None:
    if has_failed(done):
        for waiting in inbox.copy().values():
            copy_outcome(done, waiting)


def _add_rows(sums: ByRow, more: ByRow) -> None:
    for row, grad in more.items():
        sums[row] = add(sums.get(row), grad)


def _by_caller(
    late: dict[torch.Tensor, torch.Tensor],
    callers: Mapping[torch.Tensor, Arguments],
    sums: dict[Arguments, ByRow],
) -> dict[Arguments, Grads]:
    for leaf, grad in late.items():
        _add_rows(sums[callers[leaf]], {callers[leaf].leaves[leaf]: grad})
    due = {arguments: list(map(by_row.get, arguments.rows)) for arguments, by_row in sums.items()}
    return {arguments: grads for arguments, grads in due.items() if not are_all_none(grads)}
