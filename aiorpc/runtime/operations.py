"""The requests that are not calls of a handler."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from aiorpc import codec
from aiorpc.autograd import passes
from aiorpc.autograd.graph import Graph
from aiorpc.autograd.passes import Pass
from aiorpc.codec.failures import Failed
from aiorpc.errors import NotFound, ProtocolError, RefLost, SerializationError, Unauthorized
from aiorpc.modes import Modes
from aiorpc.refs import Entry
from aiorpc.runtime import actors
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.execution import Bound, Execution, Outcome
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.message import Message, owned
from aiorpc.v1 import exchange_pb2 as pb

_COPIED_ON_THE_LOOP = 64 << 10
_DATA = (torch.Tensor, np.ndarray, Mapping, list, tuple, set, frozenset, str, bytes, int, float)


def _entry_by_id(invocation: Invocation) -> Entry:
    invocation.connection.offered_service(while_draining=True)
    entry = owned.find(invocation.request.ref_id)
    if entry is None:
        raise RefLost("the worker has no value with that id")
    return entry


class Fetching(Execution):
    """Sends a value. It takes a turn, so that it sees the methods sent before it, and none half done."""

    __slots__ = ()

    def find_subject(self) -> None:
        number = self.request.target
        self.target = self.connection.find_entry(number) if number else _entry_by_id(self)

    def check_access(self, target: Entry) -> None:
        self.exposed = self.connection.endpoint.service._policy_of(self.subject)
        if self.exposed is not None and not self.trusted and not isinstance(self.subject, _DATA):
            raise Unauthorized(f"{self.exposed.name!r} is exposed for its methods; it cannot be fetched")
        if not target.grad:
            self.grad = 0

    def dispatch(self) -> None:
        value = self.subject
        is_small = type(value) is torch.Tensor and value.is_cpu and value.numel() < _COPIED_ON_THE_LOOP // 8
        if is_small and not actors.is_busy(value):
            self._finish(self.pack(value))
        else:
            super().dispatch()

    def call_handler(self, bound: Bound | None = None) -> Any:
        return self.subject

    def links(self, parameter: Any) -> bool:
        return True

    def continues_on_loop(self, result: Any) -> bool:
        return False


class Backpropagation(Execution):
    __slots__ = ("graph",)

    graph: Graph | None
    urgent = True

    def find_subject(self) -> None:
        self.graph = self.connection.route.graphs.get(self.request.target)
        if not isinstance(self.graph, Graph):
            raise NotFound("the graph has been used or released")
        wants_parameters = self.request.backward.parameters
        if not (self.graph.has_parameters if wants_parameters else self.graph.has_outputs):
            raise NotFound("the graph has been used, or its parameters are gone")

    def interrupt(self) -> None:
        super().interrupt()
        passes.stop(self.request.backward.pass_id)

    def modes(self) -> Modes:
        return Modes(True)

    def call_handler(self, bound: Bound | None = None) -> Any:
        arrival, graph, settings = self.arrival, self.graph, self.request.backward
        assert arrival is not None and graph is not None
        self.arrival = None
        seeds = arrival.decoder(self.receiving).value(())
        if type(seeds) is not list or not all(seed is None or type(seed) is torch.Tensor for seed in seeds):
            raise SerializationError("the gradients of a backward pass are not a list of tensors and None")
        pass_ = Pass(settings.pass_id, settings.accumulate, settings.retain_graph, settings.context)
        backward = graph.backward_to_parameters if settings.parameters else graph.backward
        return self.run_handler(backward, (pass_, seeds), {})

    def pack(self, result: Any, later: bool = False) -> Outcome:
        grads, run = result
        message = Message.of(codec.encode((grads, run.unsettled()), self.sending, "gradients"))
        return Outcome(message, run if run.has_state_to_keep else None)

    def retire(self) -> None:
        graph, self.graph = getattr(self, "graph", None), None
        if isinstance(graph, Graph) and graph.is_spent:
            self.connection.route.graphs.pop(self.request.target, None)
        super().retire()


class Lookup(Invocation):
    __slots__ = ()

    def proceed(self) -> None:
        if self.entry is None:
            raise ProtocolError("a lookup needs a hold")
        exposed = self.connection.offered_service()._find_object(self.request.name)
        self.entry.grad = exposed.grad
        self.entry.resolve(exposed.target)
        self.succeed()


class Acquisition(Invocation):
    __slots__ = ()

    def reserve_hold(self) -> None:
        self.connection.route.keep_ref(self.request.hold, _entry_by_id(self))

    def proceed(self) -> None:
        if not self.request.hold:
            raise ProtocolError("acquiring needs a hold")
        self.succeed()


class Confirmation(Invocation):
    __slots__ = ()

    def proceed(self) -> None:
        self.connection.find_entry(self.request.target)
        self.succeed()


class Awaiting(Invocation):
    __slots__ = ("target",)

    def prepare(self, arrival: Arrival) -> Hashable:
        self.target: Entry | None = self.connection.find_entry(self.request.target)
        arrival.wait_for(self.target.settled)
        return None

    def proceed(self) -> None:
        assert self.target is not None
        if self.target.failure is not None:
            raise Failed(self.target.failure)
        self.succeed()

    def retire(self) -> None:
        self.target = None
        super().retire()


class Report(Invocation):
    __slots__ = ()

    def proceed(self) -> None:
        connection = self.connection
        service = connection.offered_service(while_draining=True)
        if self.request.operation == pb.OPERATION_DESCRIBE:
            report: Any = service._describe()
        else:
            report = connection.endpoint.stats()
            report["calls_in_flight"] -= 1  # This one.
        self.succeed(Message.of(codec.encode(report, connection.sending)))


class Unknown(Invocation):
    __slots__ = ()

    def proceed(self) -> None:
        raise ProtocolError(f"operation {self.request.operation} is unknown here, or takes no hold")
