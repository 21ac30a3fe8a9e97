"""The request that runs a recorded call's backward, at both of its ends."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from aiorpc import codec
from aiorpc.autograd import passes, refs
from aiorpc.autograd.graphs import Grads
from aiorpc.autograd.passes import Pass, Returned, Run
from aiorpc.autograd.recording import SPENT, Graph
from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, reject, resolve
from aiorpc.concurrency.modes import GRAD, Modes
from aiorpc.errors import NotFound, ProtocolError, SerializationError
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.handlers import Bound, HandlerRequest, Outcome
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.v1 import exchange_pb2 as pb

NO_GRADIENTS = Returned((), {}, None)

_SEED_TYPES = {torch.Tensor, type(None)}
_NO_HIGHER_ORDER = (
    "create_graph=True cannot cross this call: the pass has started inside another, "
    "as that of a reentrant checkpoint does"
)


class RemoteGraph(NamedTuple):
    """The graph that a call has left at its callee."""

    hold: RemoteRef
    inputs: int
    name: str
    timeout: float | None = None

    def backward(self, pass_: Pass, grads: Grads) -> Future[Returned]:
        if torch.is_grad_enabled():
            raise RuntimeError(_NO_HIGHER_ORDER)
        self.hold.table.connection.loop.refuse_to_block()
        return Backward(self, pass_, grads).start(self.timeout)


def is_not_found(error: BaseException) -> bool:
    return isinstance(error, Failed) and error.failure.kind == pb.FAILURE_KIND_NOT_FOUND


class Backward(Call):
    kind = "backward"

    def __init__(self, graph: RemoteGraph, pass_: Pass, grads: Grads, **settings: Any) -> None:
        pass_id, accumulate, retain_graph, context = self._pass = pass_
        self.function, self._inputs = graph.name, graph.inputs
        self._only_tokens = not settings and not refs.has_data(grads)
        settings.update(pass_id=pass_id, accumulate=accumulate, retain_graph=retain_graph, context=context)
        fields = {"operation": pb.OPERATION_BACKWARD, "backward": settings}
        super().__init__(graph.hold.table.connection, fields, graph.hold)
        self.take(grads)

    def take(self, grads: Grads) -> None:
        encoded = codec.encode(list(grads), self.sending, "gradients")
        self.message = to_message(encoded)
        if encoded.differentiable and self.fields["backward"].get("create_graph"):
            self.grad = self.fields["grad"] = pb.GRAD_MODE_RECORD
            self.encoded, self.has_history = encoded, True

    def receive(self, message: IncomingMessage, reply: pb.Reply) -> None:
        if reply.target_released and self.target is not None:
            self.target.is_dropped = True
        if message.size or message.defect is not None:
            super().receive(message, reply)
        else:
            message.abandon()
            resolve(self.future, self._returned((), reply))

    def read(self, message: IncomingMessage, refs: ResolvedRefs | None, reply: pb.Reply | None) -> Returned:
        grads = message.decoder(self.connection.receiving).value(())
        if reply is None or type(grads) is not list or len(grads) != self._inputs:
            raise ProtocolError("the result of a backward pass has the wrong shape")
        return self._returned(grads, reply)

    def _returned(self, grads: Grads, reply: pb.Reply) -> Returned:
        if not reply.HasField("unsettled"):
            return Returned(grads, {}, self.graph)
        left, finish = reply.unsettled, None
        if left.hooks and self.graph is not None:
            finish = functools.partial(_finish, RemoteGraph(self.graph, 0, self.function), self._pass)
        return Returned(grads, dict(zip(left.ref_ids, left.counts, strict=False)), self.graph, finish)

    def fail(self, error: BaseException) -> None:
        if not is_not_found(error):
            super().fail(error)
        elif self._only_tokens:
            # The ref may have had no gradient this time. If it had one, the pass's balance will show it.
            resolve(self.future, NO_GRADIENTS)
        else:
            reject(self.future, RuntimeError(SPENT))


def _finish(run: RemoteGraph, pass_: Pass) -> Future[Returned]:
    return Backward(run, pass_, (), finishes=True).start()


class BackwardHandler(HandlerRequest):
    urgent = True
    is_guarded = False  # Only a call that middleware has let through leaves a graph.
    held: Any = None  # What the request's target stands for.
    _is_spent = False

    def find_subject(self) -> None:
        held = self.held = self.connection.refs.graphs.get(self.fields.target)
        settings = self.fields.backward
        if isinstance(held, Run) and settings.finishes:
            return
        if not isinstance(held, Graph):
            raise NotFound("the graph has been used or released")
        if not (held.originals if settings.parameters else held.roots):
            raise NotFound("the graph has been used, or its parameters are gone")

    def interrupt(self) -> None:
        super().interrupt()
        passes.stop(self.fields.backward.pass_id)

    def modes(self) -> Modes:
        return GRAD

    def pass_(self) -> Pass:
        settings = self.fields.backward
        return Pass(settings.pass_id, settings.accumulate, settings.retain_graph, settings.context)

    def read_payload(self) -> Any:
        message, self.message = self.message, None
        assert message is not None
        decoder = message.decoder(self.receiving)
        for hook in self.hooks:
            hook.on_arguments(self, decoder, [])
        return decoder.value(())

    def read_gradients(self) -> Grads:
        grads = self.read_payload()
        if type(grads) is not list or not _SEED_TYPES.issuperset(map(type, grads)):
            raise SerializationError("the gradients of a backward pass are not a list of tensors and None")
        return grads

    def decode(self) -> Bound:
        return self._backward, (self.held, self.read_gradients()), {}

    def _backward(self, held: Graph | Run, seeds: Grads) -> tuple[Grads, Run]:
        settings, grads = self.fields.backward, []
        if isinstance(held, Run):
            run = held
            run.balance.clear()  # Its first reply has told of that.
        elif settings.parameters:
            held.originals.backward(run := Run(self.pass_(), create_graph=settings.create_graph), seeds)
        else:
            grads = list(held.backward(run := Run(self.pass_()), seeds))
        # A client of the public protocol makes no second request for the hooks.
        if settings.finishes or not self.connection.refs.peer.revision:
            run.run_hooks()
        return grads, run

    def pack(self, result: Any, later: bool = False) -> Outcome:
        grads, run = result
        outcome = super().pack((grads or None) if self.connection.refs.peer.revision else (grads, {}))
        has_hooks = bool(run.for_hooks or run.unfinished)
        outcome.kept, outcome.reply = run if has_hooks or run.holds else None, {}
        if (balance := run.balance and run.unsettled()) or has_hooks:
            outcome.reply["unsettled"] = {"ref_ids": balance, "counts": balance.values(), "hooks": has_hooks}
        if isinstance(graph := self.held, Graph) and not graph.roots and not graph.originals:
            outcome.reply["target_released"] = self._is_spent = True
        return outcome

    def retire(self) -> None:
        self.held = None
        if self._is_spent:
            self.connection.refs.graphs.pop(self.fields.target, None)
        super().retire()
