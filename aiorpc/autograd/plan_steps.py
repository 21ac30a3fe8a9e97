"""Takes the messages of a planned pass; see `plans`."""

from __future__ import annotations

from typing import Any

import torch

from aiorpc.autograd import plans
from aiorpc.autograd.graph import Graph
from aiorpc.autograd.requests import BackwardHandler, check_seeds
from aiorpc.errors import NotFound, SerializationError
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handlers import Bound, HandlerRequest, Outcome
from aiorpc.v1 import exchange_pb2 as pb


class _Step(BackwardHandler):
    takes: Any = Graph | torch.Tensor  # The tensor is the history of a call's arguments.

    def find_subject(self) -> None:
        target = self._graph = self.connection.refs.graphs.get(self.fields.target)
        if not isinstance(target, self.takes) or (isinstance(target, Graph) and not target.has_outputs):
            raise NotFound("the graph has been used or released")

    def read_gradients(self) -> Any:
        check_seeds(grads := self.read_payload())
        if len(grads) != len(plans.entrance_of(self._graph).devices):
            raise SerializationError("a planned pass does not have one gradient for each tensor of a call")
        return grads


class _Quiet(_Step):
    """It returns no gradients and no balance, but perhaps a hold."""

    def pack(self, result: Any, later: bool = False) -> Outcome:
        outcome = HandlerRequest.pack(self, ([], {}))
        outcome.kept = result
        return outcome


class _Announce(_Quiet):
    def decode(self) -> Bound:
        outputs, known = self.read_payload(), range(len(plans.entrance_of(self._graph).devices))
        if type(outputs) is not list or not all(type(each) is int and each in known for each in outputs):
            raise SerializationError("an announcement is not a list of positions among a call's results")
        return self._announce, (self._graph, outputs), {}

    def _announce(self, target: Any, outputs: list[int]) -> plans.Plan | None:
        plan, is_new = plans.join(self.pass_(), self.fields.backward.create_graph, object())
        plan.announce(target, outputs)
        return plan if is_new else None


class _Run(_Step):
    takes = plans.Plan

    def decode(self) -> Bound:
        self.read_payload()
        return self._graph.execute, (), {}


class _Deliver(_Quiet):
    def decode(self) -> Bound:
        return plans.find(self.fields.backward.pass_id).deliver, (self._graph, self.read_gradients()), {}

    def interrupt(self) -> None:
        """Only a run's cancellation stops a process, so that the root hears of the cause first."""
        HandlerRequest.interrupt(self)


class _Late(_Step):
    takes = torch.Tensor

    def decode(self) -> Bound:
        plan, _ = plans.join(self.pass_(), self.fields.backward.create_graph, object())
        return plan.add_late, (self._graph, self.read_gradients()), {}

    interrupt = _Deliver.interrupt


_HANDLERS = {
    pb.STAGE_ANNOUNCE: _Announce,
    pb.STAGE_RUN: _Run,
    pb.STAGE_DELIVER: _Deliver,
    pb.STAGE_LATE: _Late,
}


def handler_for(connection: Connection, envelope: pb.Envelope, fields: pb.Request) -> BackwardHandler:
    return _HANDLERS.get(fields.backward.stage, BackwardHandler)(connection, envelope, fields)
