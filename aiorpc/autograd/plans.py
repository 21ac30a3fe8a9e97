"""A backward pass through graphs that lead from one call into another, or with `create_graph=True`.

In an ordinary pass a call's backward is a request and its reply, in an order that the callers know. Here
nobody knows it, so the pass has stages. First each process announces to the next where it will send
gradients, until all have surveyed their parts. Then each runs its engine once, and delivers one message to
each place that it has announced. With `create_graph`, a delivery is a recorded call, which leads into the
next pass.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import ddp
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import gradients, ledgers, passes, reach
from aiorpc.autograd.gradients import Root
from aiorpc.autograd.graph import OUT_OF_REACH, Graph, Inputs, any_is_in_a_result, lenders_of, live_graphs
from aiorpc.autograd.nodes import CallLink
from aiorpc.autograd.passes import Grads, Pass, Run, mirrored
from aiorpc.autograd.requests import PlanStep
from aiorpc.autograd.survey import Entrance, Exit, Survey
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
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb

ByRow = dict[int, torch.Tensor | None]

_plans: weakref.WeakValueDictionary[bytes, Plan] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def is_needed(roots: Sequence[Root], wanted: Sequence[Any] | None, create_graph: bool) -> tuple[bool, bool]:
    """Whether a pass needs a plan, and whether a call may lead back to what is `wanted` unseen."""
    if not (create_graph or reach.loose_ends or live_graphs):
        return False, False
    found, accumulators = reach.of_pass(roots)
    is_hidden = found.is_carried or (found.is_shared and found.has_calls)
    if not wanted:
        is_hidden |= bool(found.open_refs) or found.has_arguments
        for leaf, inputs in lenders_of(accumulators).items():
            is_hidden |= not inputs.is_trained_here(leaf)
        is_hidden |= create_graph and any(each.variable in mirrored for each in accumulators)
    elif found.open_refs and current_request.get() is None:
        is_hidden = True
    elif found.has_caller or found.open_refs:
        is_hidden = is_hidden or any_is_in_a_result(wanted)
    if is_hidden or not found.has_calls:
        return is_hidden, is_hidden
    # A call may come back to a leaf of this graph, whose hooks have to wait for that.
    hooked = leaf_hooks.leaves_with_hooks(roots, accumulators) if live_graphs else ()
    return create_graph or bool(hooked and any_is_in_a_result(hooked)), False


def join(pass_: Pass, create_graph: bool, call: object = None) -> tuple[Plan, bool]:
    """This process's plan, and whether it is new. It lasts while whoever caused it keeps it."""
    with _lock:
        if (plan := _plans.get(pass_.id)) is not None:
            return plan, False
        plan = _plans[pass_.id] = Plan(pass_, create_graph, call)
        return plan, True


def find(pass_id: bytes) -> Plan:
    if (plan := _plans.get(pass_id)) is None:
        raise NotFound("the backward pass has not been announced, or is over")
    return plan


class Plan:
    def __init__(self, pass_: Pass, create_graph: bool, call: object) -> None:
        # Only the root knows what `grad()` asks for, so the rest runs more than one process would free.
        self._pass = pass_ if pass_.accumulate else pass_._replace(retain_graph=True)
        self.run = Run(self._pass, call, create_graph=create_graph)
        self._lock = threading.Lock()
        self._inbox: dict[Any, Future[Any]] = {}
        self._sent: dict[Any, Future[Any]] = {}
        self.run.ledger.started += self._inbox, self._sent
        self._survey: Survey | None = Survey(self.run, functools.partial(_gradient_of_output, self._inbox))
        self._announced: list[tuple[Graph | torch.Tensor, Sequence[int]]] = []
        self._is_surveying = call is None
        self._own_roots: Sequence[Root] = ()
        self._exits: dict[Exit, RemoteRef] = {}
        self._children: list[RemoteRef] = []  # The plans that this one has caused.
        self._lent: dict[torch.Tensor, Inputs] = {}
        self._for_arguments: dict[Inputs, ByRow] = defaultdict(dict)
        self._held_back: dict[torch.Tensor, torch.Tensor | None] = {}
        self._nodes: set[Any] = set()
        self._sources: dict[Inputs, set[Any]] = {}

    def lead(self, roots: Sequence[Root], seeds: Any, wanted: list[Any] | None, prunes: bool) -> None:
        """At the root. If it `prunes`, calls that do not plainly lead to `wanted` are left out."""
        assert self._survey is not None
        self.run.ledger.wanted, self._own_roots = list(wanted or ()), roots
        if prunes:
            self._survey.only = gradients.nodes_leading_to(roots, wanted or ())
        self._survey.walk(roots)
        self._complete(self._survey)
        self._hold_back_hooked_leaves(self._survey, [*roots, *self._survey.roots])
        self.execute(roots, [seeds] if isinstance(seeds, torch.Tensor) else seeds or [None] * len(roots))

    def _hold_back_hooked_leaves(self, survey: Survey, roots: list[Root]) -> None:
        """So that their hooks see late gradients too. Only the root can tell when no more will come."""
        leaves = gradients.leaves_of(roots, gradients.accumulators_under(roots))
        hooked = [*filter(_torch.tensor_hooks, leaves), *ddp.data_parallel_parameters(leaves)]
        self._held_back = dict.fromkeys(set(leaves).intersection(hooked).difference(*survey.sources.values()))
        for leaf in self._held_back:
            survey.hold_back(leaf, functools.partial(self._take_late, leaf))

    def _take_late(self, leaf: torch.Tensor) -> torch.Tensor | None:
        self._wait_for_replies()
        with self._lock:
            return self._held_back.pop(leaf)

    # Announcing.

    def announce(self, target: Graph | torch.Tensor, outputs: Sequence[int]) -> None:
        """Returns at once if another thread is surveying. So the stage ends when the root's has."""
        with self._lock:
            if (survey := self._survey) is None:
                raise NotFound("the backward pass has begun")
            self._announced.append((target, outputs))
            is_first, self._is_surveying = not self._is_surveying, True
        if is_first:
            self._complete(survey)

    def _complete(self, survey: Survey) -> None:
        while True:
            self._announce_exits(survey)
            with self._lock:
                due, self._announced = self._announced, []
                if not due:
                    self._is_surveying = False
                    return
            for target, outputs in due:
                self._enter(survey, target, outputs)

    def _enter(self, survey: Survey, target: Graph | torch.Tensor, outputs: Sequence[int]) -> None:
        if survey.only is not None and getattr(target, "grad_fn", None) not in survey.only:
            survey.only = None
            survey.nodes.clear()
            survey.walk([*self._own_roots, *survey.roots])
        if is_new := (entrance := entrance_of(target)) not in self._inbox:
            ignore_failure(self._inbox.setdefault(entrance, Future()))
        if isinstance(target, Graph):
            self._lent |= dict.fromkeys(target.inputs.leaves.keys(), target.inputs) if target.inputs else {}
            survey.enter_results(target, outputs)
        elif is_new:
            survey.enter_arguments(target)

    def _announce_exits(self, survey: Survey) -> None:
        due, survey.new_exits, run = survey.new_exits, {}, self.run
        try:
            for exit_, (hold, outputs) in due.items():
                run.check_not_stopped()
                run.start(exit_, self._step(hold, pb.STAGE_ANNOUNCE, sorted(outputs)))
            for exit_, (hold, _) in due.items():
                # A graph that has been used is an error only if a gradient comes for it.
                if (returned := run.result_of(exit_)) is not None:
                    self._exits[exit_] = hold
                    self._children += [returned.hold] if returned.hold else []
                    run.collect(returned)
        finally:
            run.wait_for_started()

    def _step(self, hold: RemoteRef, stage: int, payload: Sequence[Any]) -> Future[Any]:
        hold.table.connection.loop.refuse_to_block()
        return PlanStep(hold, self._pass, stage, payload, self.run.create_graph).start()

    # Running.

    def execute(self, roots: Sequence[Root] = (), seeds: Grads = ()) -> tuple[Grads, Run]:
        with self._lock:
            survey, self._survey = self._survey, None
        if survey is None:
            raise NotFound("the backward pass has begun")
        try:
            for child in self._children:
                self._send(child, pb.STAGE_RUN, ())
            self._run_engine(survey, [*roots, *survey.roots], [*seeds, *survey.seeds])
            self._wait_for_replies()
            for future in self._sent:
                self.run.collect(future.value())
        except BaseException:
            # Only the root tells everybody, or it might hear of a cancellation before the cause.
            (passes.give_up if self.run.call is None else ledgers.stop)(self._pass.id)
            raise
        finally:
            self.run.plan, self._own_roots, self._nodes, self._held_back = None, (), set(), {}
            for each in self._inbox, self._sent, self._exits, self._sources, self._for_arguments:
                each.clear()
        return [], self.run

    def _wait_for_replies(self) -> None:
        """Like a gate, it fails as soon as any request does."""
        end = self._inbox[None] = Future()
        for future in filter(has_failed, self._sent):
            copy_outcome(future, end)
        add_listener(all_done([end_of(each) for each in self._sent]), lambda _: resolve(end))
        end.wait()

    def _run_engine(self, survey: Survey, roots: list[Root], seeds: Grads) -> None:
        self.run.plan, self._nodes, self._sources = self, survey.nodes, survey.sources
        survey.rank_nodes()
        delivered = {leaf: inputs for inputs, own in self._sources.items() for leaf in own - {None}}
        lent = {} if survey.only is not None else lenders_of(survey.accumulators) | self._lent | delivered
        if survey.only is None and any(map(_torch.is_reentrant_checkpoint, survey.nodes)):
            # Its parameters are not in the graph.
            lent = {leaf: inputs for inputs in self._sources for leaf in inputs.leaves} | lent
        with contextlib.ExitStack() as stack:
            for node, hook in survey.prehooks.items():
                stack.enter_context(node.register_prehook(hook))
            for leaf, inputs in delivered.items():
                stack.enter_context(leaf.register_hook(functools.partial(self._on_lent, inputs, leaf)))
            if not self._pass.retain_graph:
                for graph, outputs in survey.outputs.items():
                    if len(outputs) == len(graph.devices):
                        stack.callback(graph.use_up)
            late = self._execute_lending(self.run, roots, seeds, lent, prunes=survey.only is not None)
        for leaf in delivered:
            late.pop(leaf, None)
        for inputs, grads in _by_lender(late, lent, self._for_arguments).items():
            self._send(inputs.history, pb.STAGE_LATE, grads)

    def _execute_lending(
        self, run: Run, roots: Any, seeds: Grads, lent: Mapping[torch.Tensor, Inputs], *, prunes: bool = False
    ) -> dict[torch.Tensor, torch.Tensor]:
        """Returns the gradients of the leaves that stand for a caller's tensors."""
        wanted = set(run.ledger.wanted) if self.run.call is None else set()
        borrowed = [leaf for leaf in lent if leaf not in wanted]
        found = run.execute(roots, seeds, borrowed, prunes=prunes, is_planned=True, is_partial=True)
        late = {leaf: grad for leaf, grad in zip(borrowed, found, strict=True) if grad is not None}
        if self._pass.accumulate:  # The worker may be training what it has kept as its own.
            own = [leaf for leaf in late if leaf not in self._lent]
            run.accumulate({leaf: leaf_hooks.run_copies(leaf, late[leaf]) for leaf in own})
        return late

    def _send(self, hold: Any, stage: int, payload: Sequence[Any]) -> None:
        self.run.check_not_stopped()
        future = self._step(hold, stage, payload)
        self._sent[future] = future
        ignore_failure(future)
        add_listener(future, functools.partial(_spread_failure, self._inbox))

    def deliver(self, target: Graph | torch.Tensor, grads: Grads) -> None:
        # After a failure the inbox is empty, and the sender is about to be stopped.
        if (future := self._inbox.get(entrance_of(target))) is not None:
            resolve(future, list(grads))

    def add_late(self, middle: torch.Tensor, grads: Grads) -> tuple[Grads, Run]:
        """For arguments that are leaves, which need not get their gradients all at once."""
        link, run = middle.grad_fn, Run(self._pass, object(), create_graph=self.run.create_graph)
        assert link is not None
        call: CallLink = link.finishes  # type: ignore[attr-defined]
        edges, grads = link.next_functions[1:], gradients.moved(grads, call.devices)
        due: Any = [(edge[0], grad) for edge, grad in zip(edges, grads, strict=False) if grad is not None]
        if not all(hasattr(node, "variable") for node, _ in due):
            raise RuntimeError(_TOO_LATE)
        if call.is_stream:  # A generator keeps its arguments.
            call.check_unchanged(edges, grads)
        with self._lock:
            for node, grad in due:
                if node.variable in self._held_back:
                    self._held_back[node.variable] = gradients.add(self._held_back[node.variable], grad)
            due = [(node, grad) for node, grad in due if node.variable not in self._held_back]
        if due:
            lent = lenders_of([node for node, _ in due])
            late = self._execute_lending(run, [each.variable for each, _ in due], [g for _, g in due], lent)
            for inputs, onward in _by_lender(late, lent, defaultdict(dict)).items():
                run.collect(self._step(inputs.history, pb.STAGE_LATE, onward).wait())  # type: ignore[arg-type]
        return [], run

    # For the nodes, inside the engine.

    def has(self, node: Any) -> bool:
        return node in self._nodes

    def send_to_results(self, link: CallLink, grads: Grads) -> bool:
        """False if they have to go the ordinary way."""
        hold = None if self.run.is_nested else self._exits.get(link)
        if hold is not None:
            self._send(hold, pb.STAGE_DELIVER, grads)
        return hold is not None

    def send_to_arguments(self, inputs: Inputs, by_row: ByRow, source: torch.Tensor | None = None) -> None:
        if inputs.history is None and not gradients.are_all_none(list(by_row.values())):
            raise RuntimeError(OUT_OF_REACH)
        _add_rows(self._for_arguments[inputs], by_row)
        if self.run.is_nested or (awaited := self._sources.get(inputs)) is None:
            return
        awaited.discard(source)
        if not awaited:
            sums = self._for_arguments.pop(inputs)
            self._send(inputs.history, pb.STAGE_DELIVER, list(map(sums.get, inputs.rows)))

    def _on_lent(self, inputs: Inputs, leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        if self.run.is_current:
            self.send_to_arguments(inputs, {inputs.leaves[leaf]: grad}, leaf)

    def receive(self, link: CallLink) -> Grads:
        if self.run.is_nested or link not in self._inbox:
            return ()
        grads = self._inbox[link].wait()
        del self._inbox[link]
        return grads


def entrance_of(target: Graph | torch.Tensor) -> Entrance:
    return target if isinstance(target, Graph) else target.grad_fn.finishes  # type: ignore[union-attr]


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
        sums[row] = gradients.add(sums.get(row), grad)


def _by_lender(
    late: dict[torch.Tensor, torch.Tensor], lent: Mapping[torch.Tensor, Inputs], sums: dict[Inputs, ByRow]
) -> dict[Inputs, Grads]:
    for leaf, grad in late.items():
        _add_rows(sums[lent[leaf]], {lent[leaf].leaves[leaf]: grad})
    due = {inputs: list(map(by_row.get, inputs.rows)) for inputs, by_row in sums.items()}
    return {inputs: grads for inputs, grads in due.items() if not gradients.are_all_none(grads)}


_TOO_LATE = (
    "a reentrant checkpoint in a handler has used an argument of the call without taking it as an input, and "
    "its gradient comes too late for this pass. Pass it to the checkpoint, or use use_reentrant=False."
)
