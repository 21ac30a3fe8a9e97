"""The callee's half of a call: it records what the handler does, for the backward request that may follow."""

from __future__ import annotations

from typing import Any

import torch

from aiorpc import trees
from aiorpc.autograd import contexts, isolation, linked, refs
from aiorpc.autograd.passes import watch_plain_passes
from aiorpc.autograd.recording import Arguments, Graph
from aiorpc.codec import Decoder, Encoded
from aiorpc.protocol.message import Message
from aiorpc.protocol.refs import RemoteRef
from aiorpc.protocol.releases import REVISION
from aiorpc.runtime.handlers import HandlerRequest, Outcome
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.incoming import NO_SCOPE, IncomingRequest
from aiorpc.runtime.inputs import Inflow
from aiorpc.v1 import exchange_pb2 as pb


def on_request(request: IncomingRequest) -> None:
    if not request.runs_code:
        return
    if (scope := request.scope) is not NO_SCOPE and scope.context:
        request.hooks = (*request.hooks, contexts.InContext(scope.context))
    fields = request.fields
    if linked.delivered and fields.operation != pb.OPERATION_BACKWARD:
        request.hooks = (*request.hooks, linked.CheckResults())
    if fields.grad == pb.GRAD_MODE_RECORD:
        request.hooks = (*request.hooks, _Recorder())
    elif fields.grad or fields.operation == pb.OPERATION_BACKWARD:
        return
    if locks := isolation.update_locks:  # A method of the module whose lock they all take needs no more.
        subject = getattr(request.connection.refs.values.get(fields.target), "value", request)
        if None in locks or id(subject) not in locks:
            request.hooks = (*request.hooks, isolation.KeepUpdatesAway())


class _Recorder(HandlerHook):
    _arguments: Arguments | None = None
    _holds_arguments = False
    _is_refused = False  # Its arguments need gradients, and it was not exposed for them.

    def on_arguments(self, request: HandlerRequest, decoder: Decoder, values: list[Any]) -> None:
        for each in values:
            if type(each) is Inflow:
                each.admit = (lambda item: item) if request.allows_grad else self._without_history
        if not (decoder.table.marked or decoder.linked or values):
            return
        rows = decoder.differentiable_rows(module_parameters=True)
        if not request.allows_grad:
            by_value = (each.requires_grad for each in trees.leaves(values, torch.Tensor))
            self._is_refused = bool(rows or decoder.linked) or any(by_value)
        elif rows or decoder.linked:
            watch_plain_passes()
            grafted = decoder.differentiable_rows(module_parameters=False)
            self._arguments = arguments = Arguments(decoder.table.tensors, rows, grafted, decoder.linked)
            table, fields = request.connection.refs, request.fields
            if table.peer.revision == REVISION:
                arguments.are_gradients = fields.operation == pb.OPERATION_BACKWARD
                arguments.lead_to(RemoteRef(table, request.number), fields.derived)
                self._holds_arguments = True

    def _without_history(self, item: Any) -> Any:
        detached = trees.replace(
            item, lambda each: each.detach() if each.requires_grad else each, torch.Tensor
        )
        self._is_refused |= detached is not item
        return detached

    def on_yield(self, request: HandlerRequest, item: Any) -> Any:
        return refs.refuse(item, request.fields.name) if self._is_refused else item

    def on_encoded_item(self, request: HandlerRequest, encoded: Encoded, message: Message) -> None:
        if encoded.differentiable and (request.allows_grad or self._is_refused):
            refs.offer_history(encoded, message)

    def on_outcome(self, request: HandlerRequest, outcome: Outcome, encoded: Encoded | None) -> None:
        kept, graph = request.result_ref, Graph()
        reply: dict[str, Any] = {}
        outputs: list[Any] = []
        if self._is_refused and kept is not None:
            outcome.value, outcome.allows_grad = refs.refuse(outcome.value, request.fields.name), True
        elif self._is_refused:
            reply["grad_refused"] = True
        elif not request.allows_grad or not request.grad:
            pass
        elif kept is not None:
            outcome.value, token = refs.cut(kept.id, outcome.value, is_result=True)
            graph.ref_id, outputs = kept.id, [] if token is None else [token]
        elif encoded is not None and (encoded.differentiable or encoded.refs):
            encoded.check_gradients()
            outputs = encoded.differentiable
            if encoded.module_parameters:
                of_modules = set(map(id, encoded.module_parameters))
                outputs = [each for each in outputs if id(each) not in of_modules]
                graph.originals = linked.Originals.of(request, encoded.module_parameters)
            if encoded.refs:
                outputs = outputs + _tokens_in(outcome.message, encoded)
        if graph.originals is not None:
            reply["parameters_linked"] = True
        if outputs or graph.originals is not None:
            graph.arguments, outcome.kept = self._arguments, graph
            graph.end(outputs, request.fields.tied)
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                graph.note_data_parallel()
            if graph.reach.needs_plan or graph.reach.open_refs:
                reply["reach"] = {"carried": graph.reach.needs_plan, "open_refs": graph.reach.open_refs}
        if reply:
            outcome.reply = reply | (outcome.reply or {})
        if self._arguments is not None:
            self.close()

    def on_reply(self, reply: dict[str, Any]) -> None:
        if self._holds_arguments:
            reply["arguments_held"] = True

    def close(self) -> None:
        arguments, self._arguments = self._arguments, None
        if arguments is not None and arguments.leaves:
            arguments.end_call()


def _tokens_in(message: Message, encoded: Encoded) -> list[torch.Tensor]:
    """The tokens of a result's refs. This marks their rows."""
    message.refs, tokens = list(message.refs), []
    for index, ref in enumerate(encoded.refs):
        handle = ref.__handle__
        if handle.token and not handle.by_value and (token := handle.token.tensor()) is not None:
            message.refs[index] = message.refs[index]._replace(token=True)
            tokens.append(token)
    return tokens
