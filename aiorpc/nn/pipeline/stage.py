"""The forwards and backwards of one stage in one step. A microbatch may visit a stage more than once."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from aiorpc import autograd
from aiorpc._torch import CPU, generators
from aiorpc.autograd import Grads, Graph
from aiorpc.concurrency import modes
from aiorpc.nn import batches, packets
from aiorpc.nn.pipeline import coupling, terms, weights
from aiorpc.nn.pipeline.feeds import Feed, Payload, payload_of
from aiorpc.nn.pipeline.probe import Probe, Sample
from aiorpc.nn.pipeline.terms import Term
from aiorpc.nn.splitting.seeds import of_microbatch
from aiorpc.utils import malloc

_ROUTERS = ("aux_loss", "z_loss")  # The ends of the names under which transformers returns router losses.

_ANY_STATE = generators.state_for(0, CPU)

Scalars = dict[int, list[Any]]  # By their rows in a payload, the terms of those that may go into the loss.


class Handover(NamedTuple):
    stage: int
    packet: packets.Packet


class Finish(NamedTuple):
    output: Any
    target: Any = None
    loss: Any = None


class Program(Protocol):
    """What a stage runs."""

    module: torch.nn.Module  # Whose lock it holds.
    parameters: list[torch.Tensor]
    callers_leaves: list[torch.Tensor]  # Their gradients are returned.
    has_loss_fn: bool
    target_depth: int | None  # The visit that gets the target, if that does not come with the microbatch.

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds forwards and backwards."""

    def visit(self, route: list[int], seed: int, given: Any, target: Any) -> Handover | Finish:
        """`route` has the stages that the microbatch has been to. `given` and `target` are packets."""

    def probe(self) -> Probe:
        """Of `loss_fn`."""

    def report(self) -> Any:
        """What else has changed, for the caller."""


class Onward(NamedTuple):
    stage: int
    payload: Payload
    scalars: Scalars


class Scored(NamedTuple):
    seeds: Grads
    share: float


class Stage:
    def __init__(
        self, program: Program, seed: int, targets: Feed | None, is_training: bool, records: bool
    ) -> None:
        self.program, self._seed, self._targets, self._is_training = program, seed, targets, is_training
        self.weigher: weights.Weigher | None = None
        self.rows: list[int] = []
        self._modes = modes.current()._replace(grad=records)
        if self._modes == modes.GRAD:
            self._modes = modes.GRAD  # That one is quicker to impose.
        # By microbatch and the length of its route until then. The number is that of the incoming arguments.
        self.graphs: dict[tuple[int, int], tuple[Graph, int]] = {}
        self.held: autograd.HeldGradients | None = None
        self.outputs: dict[int, tuple[list[int], Payload]] = {}
        self._losses: list[tuple[torch.Tensor, float]] = []  # Each with its seed.
        self._input_grads: dict[str, dict[int, Grads]] = {"arguments": {}, "target": {}}
        self._constants = 0
        self.has_drawn = False

    def hold_gradients(self, pass_: autograd.Pass) -> None:
        self.held = autograd.HeldGradients(pass_, [*self.program.parameters, *self.program.callers_leaves])

    def work(self, take_turns: Callable[[], bool]) -> bool:
        """Surrounds forwards and backwards. Their random numbers are apart from the process's."""
        with malloc.keeping_freed_memory(), self.program.running():
            return generators.run_from(_ANY_STATE, CPU, take_turns)[0]

    def forward(
        self, index: int, route: list[int], given: Payload, scalars: Scalars
    ) -> Onward | Scored | None:
        depth, program = len(route), self.program
        target = self._targets.take() if self._targets and depth == program.target_depth else (b"", [], [])
        leaves, split = [*given[1], *target[1]], len(given[1])
        rows = [*given[2], *(split + row for row in target[2])]
        self._modes.impose()
        with autograd.forward(program.module) if self._modes.grad else contextlib.nullcontext():
            graph = autograd.record(leaves, rows if self._modes.grad else [])
            earlier = {
                (leaves[row].grad_fn, leaves[row].output_nr): [Term(*each) for each in own]
                for row, own in scalars.items()
            }
            seed = of_microbatch(self._seed, index)
            start = generators.seed(seed + depth, returns_state=not self.has_drawn)
            outcome = program.visit(route, seed, (given[0], leaves[:split]), (target[0], leaves[split:]))
            self.has_drawn = self.has_drawn or generators.has_left(start)
            result, outputs = self._conclude(index, route, outcome, earlier)
        if self._modes.grad:
            graph.end(outputs)
            self.graphs[index, depth] = graph, len(given[2])
        return result

    def _conclude(
        self, index: int, route: list[int], outcome: Handover | Finish, earlier: dict[Any, list[Term]]
    ) -> tuple[Onward | Scored | None, list[torch.Tensor]]:
        if isinstance(outcome, Handover):
            payload, outputs = payload_of(outcome.packet)
            scalars = {
                row: list(map(tuple, terms.terms_of(each, self.rows[index], earlier)))
                for row, each in zip(payload[2], outputs, strict=True)
                if self._is_training and each.numel() == 1
            }
            return Onward(outcome.stage, payload, scalars), outputs
        if not self._is_training:
            payload, outputs = payload_of(packets.pack(outcome.output))
            self.outputs[index] = route, payload
            return None, outputs
        loss = self._loss_in(outcome)
        if not loss.requires_grad:
            # A guard may give a plain 0 for a microbatch that has nothing to count.
            self._constants += 1
            if loss or self._constants == len(self.rows):
                raise RuntimeError(
                    "the loss does not require gradients: it is detached, or every parameter is frozen"
                )
        return self._score(index, outcome, loss, earlier), [loss] * loss.requires_grad

    def _loss_in(self, outcome: Finish) -> torch.Tensor:
        if self.program.has_loss_fn:
            return weights.checked(outcome.loss, True)
        output = outcome.output
        if isinstance(output, Mapping) and "loss" not in output:
            raise TypeError("the model's output has no loss; pass the labels, or a loss_fn")
        if not isinstance(output, torch.Tensor):
            output = output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
        return weights.checked(output, False)

    def _score(self, index: int, outcome: Finish, loss: torch.Tensor, earlier: Any) -> Scored:
        assert self.weigher is not None
        seed = share = 1.0
        is_defined = True
        if len(self.rows) > 1:
            fields = outcome.output.items() if isinstance(outcome.output, Mapping) else ()
            named = (each for name, each in fields if str(name).endswith(_ROUTERS) and each is not loss)
            routers = [each.grad_fn for each in named if isinstance(each, torch.Tensor)]
            found = terms.terms_of(loss, self.rows[index], earlier, routers)
            sample, is_doubtful = None, False
            if self.program.has_loss_fn:
                sample = functools.partial(Sample.of, outcome.output, outcome.target, self.rows[index])
                outputs = [each.grad_fn for each in batches.tensors_of(outcome.output)]
                is_doubtful = coupling.is_weighted(loss.grad_fn, outputs)
            seed, share = self.weigher.weigh(index, found, loss, sample, is_doubtful=is_doubtful)
            is_defined = all(each.divisor != 0 for each in found)
        self._losses.append((loss.detach(), seed))
        return Scored([torch.full_like(loss, seed) if is_defined and loss.requires_grad else None], share)

    def backward(self, index: int, depth: int, seeds: Grads, keeps_graph: bool) -> Grads:
        """Returns the gradients for the stage before."""
        assert self.held is not None
        graph, given = self.graphs[index, depth] if keeps_graph else self.graphs.pop((index, depth))
        modes.GRAD.impose()  # Autocast is for the forward alone.
        grads = self.held.backward(graph, seeds, depth) if any(each is not None for each in seeds) else []
        if len(grads) > given:
            self._input_grads["target"][index] = grads[given:]
        if not depth and grads[:given]:
            self._input_grads["arguments"][index] = grads[:given]
        return grads[:given] or [None] * given

    def deliver(self, divisor: float) -> dict[str, Any]:
        """Adds the gradients, over `divisor`. Returns the loss, and those of the caller's tensors."""
        held, self.held = self.held, None
        assert held is not None
        factor = 1.0 if not divisor or math.isclose(divisor, 1, rel_tol=1e-7) else 1 / divisor
        if factor != 1 and held.has_let_some_go:
            raise RuntimeError(
                "a stage has passed gradients on, to a call or to DDP, before the divisor of this loss was "
                "known, so they are wrong. Clear them, and pass the padded labels as `target`, or sum the "
                "loss."
            )
        modes.GRAD.impose()
        result: dict[str, Any] = {"changes": self.program.report()}
        result["leaves"] = held.take(self.program.callers_leaves, factor)
        for name, by_microbatch in self._input_grads.items():
            result[name] = {
                index: [None if each is None else each * factor for each in grads]
                for index, grads in by_microbatch.items()
            }
            by_microbatch.clear()
        held.deliver(factor)
        if self._losses:
            result["loss"] = _weighted_sum(self._losses, factor)
        result["holds"] = held.holds
        return result


def _weighted_sum(losses: list[tuple[torch.Tensor, float]], factor: float) -> torch.Tensor:
    """One that counts for nothing is left out, since a mean of nothing is NaN, unless all do."""
    counted = [each for each in losses if each[1]] or [(value, 1 / len(losses)) for value, _ in losses]
    values, seeds = zip(*counted, strict=True)
    if len(values) == 1 and seeds[0] * factor == 1:
        return values[0].reshape(())
    wide = torch.stack(values).flatten().to(torch.promote_types(values[0].dtype, torch.float32))
    return (wide @ wide.new_tensor([each * factor for each in seeds])).to(values[0].dtype)
