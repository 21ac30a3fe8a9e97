"""A backward pass through graphs that lead from one call into another, or with `create_graph=True`.

An ordinary pass runs each call's backward once, in an order that the callers know. Here nobody knows it, so
gradients travel one way, in waves. A process runs its engine from all that has reached it, sends on what
comes out at the ends of its graphs, and repeats until nothing is left. Gradients are linear, so runs add up.

Each process has at most one `Runner` for a pass. A wave that finds one at work is added to its next run and
answered at once; any other is answered when its own runner is through. So the pass ends with the root's.
With `create_graph`, a wave is itself a recorded call, whose arguments lead into the next pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.autograd import gradients, reach, sharing
from aiorpc.autograd.gradients import Root
from aiorpc.autograd.graph import Graph, Inputs, lenders_of, live_graphs
from aiorpc.autograd.nodes import CallLink
from aiorpc.autograd.passes import Grads, Pass, Run, empty, mirrored
from aiorpc.autograd.requests import BackwardHandler, Wave, check_seeds
from aiorpc.errors import NotFound, SerializationError
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.handlers import Bound
from aiorpc.runtime.scope import current_request

_SPENT = "aiorpc.spent"

Target = Graph | torch.Tensor | RemoteRef
"""A call's results, the tensor that leads to a call's arguments, or either of them beyond this relay."""

Key = tuple[Target, bool]  # True for the parameters of a graph's modules.


def are_needed(roots: Sequence[Root], *, has_inputs: bool, create_graph: bool) -> tuple[bool, bool]:
    """Whether a pass has to go in waves, and whether a call may lead back to its inputs unseen."""
    if not (create_graph or reach.loose_ends or live_graphs):
        return False, False
    found, accumulators = reach.of_pass(roots)
    is_hidden = found.is_carried or (found.is_shared and found.has_calls)
    # A handler's `grad` ends at its arguments and at the refs that it was given.
    if not has_inputs or current_request.get() is None:
        is_hidden |= bool(found.open_refs)
    if not has_inputs:
        is_hidden |= found.has_arguments or (
            create_graph and any(each.variable in mirrored for each in accumulators)
        )
    return is_hidden or (create_graph and found.has_calls), is_hidden


class Runner:
    """One process's work for a pass, until it has none left."""

    def __init__(self, pass_: Pass, create_graph: bool, call: object = None) -> None:
        self._pass = pass_
        # A later wave may need what this one runs through, so a graph lasts until it is dropped.
        self.run = Run(pass_._replace(retain_graph=True), call, create_graph=create_graph)
        self._ledger = self.run.ledger
        self._outgoing: dict[Key, Grads] = {}
        self._expected: set[object] = set()
        self._claims: dict[bytes, torch.Tensor] = {}
        self._nodes: set[Any] = set()
        self._wanted: set[Any] = set()

    def start(
        self, roots: Sequence[Root], seeds: Any, wanted: list[Any] | None = None, prunes: bool = False
    ) -> None:
        """At the root. If it `prunes`, calls that do not plainly lead to `wanted` are left out."""
        self._ledger.has_runner = True
        self._ledger.wanted, self._wanted = list(wanted or ()), set(wanted or ())
        with self._working():
            self._execute(roots, seeds, [], prunes)
            self._drain()

    def receive(self, arrived: Sequence[tuple[Key, Grads]]) -> tuple[Grads, Run]:
        ledger = self._ledger
        with ledger.lock:
            for (target, is_for_parameters), grads in arrived:
                place = _link_of(target) if isinstance(target, torch.Tensor) else (target, is_for_parameters)
                earlier = ledger.arrived.get(place)
                ledger.arrived[place] = target, _sum(earlier and earlier[1], grads)
            is_first, ledger.has_runner = not ledger.has_runner, True
        if is_first:
            with self._working():
                self._drain()
        return [], self.run

    # For the nodes, inside the engine.

    def has(self, node: Any) -> bool:
        """False inside a reentrant checkpoint, whose own engine cannot take gradients that come late."""
        return node in self._nodes

    def post(self, hold: RemoteRef, grads: Grads, is_for_parameters: bool = False) -> None:
        if not gradients.are_all_none(grads):
            key = hold, is_for_parameters
            self._outgoing[key] = _sum(self._outgoing.get(key), grads)

    def claim_later(self, ref_id: bytes, token: torch.Tensor) -> None:
        self._claims[ref_id] = token

    def expect(self, link: object) -> None:
        """What has just been posted may lead to the arguments of this call."""
        self._expected.add(link)

    def take(self, link: object) -> Grads:
        """What there is by now for the arguments of a call."""
        # No sooner than needed, since the receiver runs once for each wave.
        if link in self._expected or link not in self._ledger.arrived:
            self._send()
        with self._ledger.lock:
            return self._ledger.arrived.pop(link, (None, ()))[1]

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self.run.waves = self
        try:
            yield
        except BaseException:
            self.run.wait_for_started()
            with self._ledger.lock:
                self._ledger.has_runner = False
                self._ledger.arrived.clear()
            raise
        finally:
            self.run.waves = None

    def _send(self) -> None:
        due, self._outgoing = self._outgoing, {}
        self._expected.clear()
        by_table = defaultdict(list)
        for (hold, is_for_parameters), grads in due.items():
            by_table[hold.table].append((hold, is_for_parameters, grads))  # type: ignore[union-attr]
        for table, entries in by_table.items():
            table.connection.loop.refuse_to_block()
            self.run.check_not_stopped()
            self.run.start(table, Wave(entries, self._pass, self.run.create_graph).start())
        for table in by_table:
            self.run.collect(self.run.result_of(table))

    def _drain(self) -> None:
        ledger = self._ledger
        while True:
            self._send()
            claims, self._claims = self._claims, {}
            tokens = [token for ref_id, token in claims.items() if ref_id in ledger.deposits]
            with ledger.lock:
                if not ledger.arrived and not tokens:
                    ledger.has_runner = False
                    return
                # Those for a call's arguments stay until its node takes them, with any that come meanwhile.
                arrived = dict(ledger.arrived)
                ledger.arrived = {at: each for at, each in arrived.items() if isinstance(at, CallLink)}
            self._work_on(arrived, tokens)

    def _work_on(self, arrived: dict[Any, tuple[Target, Grads]], tokens: list[torch.Tensor]) -> None:
        due: list[tuple[Root, torch.Tensor]] = [(token, empty()) for token in tokens]
        seeded: list[Inputs] = []
        for place, (target, grads) in arrived.items():
            if isinstance(target, torch.Tensor):
                due.append((target, empty()))
            elif isinstance(target, RemoteRef):
                self.post(target, grads, place[1])
            elif place[1]:
                due += target.seeds_for_parameters(grads).items()
            elif own := target.seeds_for_outputs(grads, self._ledger):
                due += own
                seeded += [target.inputs] if target.inputs else []
                if not self._pass.retain_graph:
                    target.stop_watching()
        if due:
            self._execute([root for root, _ in due], [seed for _, seed in due], seeded)

    def _execute(self, roots: Sequence[Root], seeds: Any, seeded: list[Inputs], prunes: bool = False) -> None:
        self._nodes = set(gradients.nodes_under(roots))
        if self._pass.accumulate and not self._pass.retain_graph:
            _allow_only(self._pass.id, self._nodes)
        lent = {leaf: inputs for inputs in seeded for leaf in inputs.leaves}
        accumulators = [node for node in self._nodes if hasattr(node, "variable")]
        borrowed = {} if prunes else lenders_of(accumulators) | lent
        borrowed = {leaf: inputs for leaf, inputs in borrowed.items() if leaf not in self._wanted}
        found = self.run.execute(roots, seeds, list(borrowed), accumulators, prunes=prunes)
        self._nodes = set()
        for (leaf, inputs), grad in zip(borrowed.items(), found, strict=True):
            if grad is not None:
                inputs.send(self, {inputs.leaves[leaf]: grad})
                if leaf not in lent and self._pass.accumulate:  # The worker may be training it as its own.
                    self.run.accumulate({leaf: grad})


def _link_of(middle: torch.Tensor) -> CallLink:
    return middle.grad_fn.finishes  # type: ignore[union-attr]


def _sum(earlier: Grads | None, grads: Grads) -> Grads:
    return [gradients.add(*pair) for pair in zip(earlier, grads, strict=True)] if earlier else grads


def _allow_only(pass_id: bytes, nodes: set[Any]) -> None:
    """Makes a later pass raise where one process would have freed the saved tensors."""
    for node in nodes:
        if _torch.has_saved(node) and node.metadata.keys().isdisjoint((_SPENT, sharing.MARK)):
            node.metadata[_SPENT] = node.register_prehook(functools.partial(_refuse_unless_in, pass_id))


def _refuse_unless_in(pass_id: bytes, _grads: object) -> None:
    if not Run.is_running() or Run.current().pass_.id != pass_id:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass retain_graph=True to the first "
            "backward, or detach the state that is kept from one step to the next."
        )


class WaveHandler(BackwardHandler):
    _targets: Sequence[Any] = ()

    def find_subject(self) -> None:
        self._targets = list(map(self.connection.refs.graphs.get, self.fields.backward.holds))

    def decode(self) -> Bound:
        entries, targets, self._targets = self.read_payload(), self._targets, ()
        if type(entries) is not list or len(entries) != len(targets):
            raise SerializationError("a wave does not have one entry for each of its holds")
        arrived = [_checked(*pair) for pair in zip(targets, entries, strict=True)]
        runner = Runner(self.pass_(), self.fields.backward.create_graph, object())
        return runner.receive, ([each for each in arrived if each is not None],), {}


def _checked(target: Any, entry: Any) -> tuple[Key, Grads] | None:
    match entry:
        case (bool(is_for_parameters), grads):
            check_seeds(grads)
        case _:
            raise SerializationError("an entry of a wave is not a flag and a list of gradients")
    if is_for_parameters and not isinstance(target, Graph | RemoteRef):
        return None  # A copy does not keep its original alive.
    if not isinstance(target, Graph | RemoteRef | torch.Tensor):
        raise NotFound("the graph has been used or released")
    if isinstance(target, torch.Tensor) and len(grads) != _link_of(target).inputs:
        raise SerializationError("a wave does not have one gradient for each argument of a call")
    return (target, is_for_parameters), grads
