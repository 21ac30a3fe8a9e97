"""Takes the messages of a planned pass."""

from __future__ import annotations

from typing import Any

import torch

from aiorpc.autograd.graphs import Grads
from aiorpc.autograd.planned import plan
from aiorpc.autograd.recording import Graph
from aiorpc.autograd.requests import BackwardHandler
from aiorpc.errors import NotFound, SerializationError
from aiorpc.runtime.handlers import Bound, HandlerRequest, Outcome
from aiorpc.v1 import exchange_pb2 as pb


class _Stage(BackwardHandler):
    takes: Any = plan.Target

    def find_subject(self) -> None:
        held = self.held = self.connection.refs.graphs.get(self.fields.target)
        if not isinstance(held, self.takes) or (isinstance(held, Graph) and not held.roots):
            raise NotFound("the graph has been used or released")

    def read_gradients(self) -> Grads:
        grads = super().read_gradients()
        if len(grads) != len(plan.entrance_of(self.held).devices):
            raise SerializationError("a planned pass does not have one gradient for each tensor of a call")
        return grads

    def join(self) -> tuple[plan.Plan, bool]:
        return plan.join(self.pass_(), self.fields.backward.create_graph)


class _Quiet(_Stage):
    """It returns no gradients and no balance, but perhaps a hold."""

    def pack(self, result: Any, later: bool = False) -> Outcome:
        outcome = HandlerRequest.pack(self, None)
        outcome.kept = result
        return outcome


class _Announce(_Quiet):
    def decode(self) -> Bound:
        outputs, known = self.read_payload(), range(len(plan.entrance_of(self.held).devices))
        if type(outputs) is not list or not all(type(each) is int and each in known for each in outputs):
            raise SerializationError("an announcement is not a list of positions among a call's results")
        return self._announce, (self.held, outputs), {}

    def _announce(self, target: plan.Target, outputs: list[int]) -> plan.Plan | None:
        own, is_new = self.join()
        own.announce(target, outputs)
        return own if is_new else None


class _Execute(_Stage):
    takes = plan.Plan

    def decode(self) -> Bound:
        self.read_payload()
        return self.held.execute, (), {}


class _Deliver(_Quiet):
    def decode(self) -> Bound:
        return plan.find(self.fields.backward.pass_id).deliver, (self.held, self.read_gradients()), {}

    def interrupt(self) -> None:
        """Only a run's cancellation stops a process, so that the root hears of the cause first."""
        HandlerRequest.interrupt(self)


class _Late(_Stage):
    takes = torch.Tensor

    def decode(self) -> Bound:
        return self.join()[0].add_late, (self.held, self.read_gradients()), {}

    interrupt = _Deliver.interrupt


HANDLERS = {
    pb.STAGE_ANNOUNCE: _Announce,
    pb.STAGE_RUN: _Execute,
    pb.STAGE_DELIVER: _Deliver,
    pb.STAGE_LATE: _Late,
}
