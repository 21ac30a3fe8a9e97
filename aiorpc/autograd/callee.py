"""Records what a handler does, for the backward request that may follow."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.autograd import (
    deposits,
    plain,
    pushes,
    sharing,
    streams,
)
from aiorpc.autograd.gradients import FIRST_NATIVE_CONTEXT, ambient_context
from aiorpc.autograd.graph import Graph, Inputs
from aiorpc.autograd.nodes import Token, refusal
from aiorpc.autograd.passes import mirrored
from aiorpc.codec import Decoder, Encoded
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import OwnedValue
from aiorpc.protocol.refs import RemoteRef
from aiorpc.protocol.releases import REVISION
from aiorpc.runtime.handlers import HandlerRequest, Outcome
from aiorpc.runtime.handles import Handle
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.incoming import NO_SCOPE, IncomingRequest
from aiorpc.runtime.inputs import Inflow
from aiorpc.runtime.operations import Fetching
from aiorpc.v1 import exchange_pb2 as pb


def on_request(request: IncomingRequest) -> None:
    if not request.runs_code:
        return
    if (scope := request.scope) is not NO_SCOPE and scope.context:
        request.hooks = (*request.hooks, _InContext(scope.context))
    fields = request.fields
    if pushes.delivered and fields.operation != pb.OPERATION_BACKWARD:
        request.hooks = (*request.hooks, pushes.Watch())
    if fields.grad == pb.GRAD_MODE_RECORD:
        request.hooks = (*request.hooks, _Recording())


class _InContext(HandlerHook):
    def __init__(self, context: int) -> None:
        self._context = context
        if context >= FIRST_NATIVE_CONTEXT:
            plain.watch_contexts()

    def enter(self) -> None:
        ambient_context.set(self._context)


class _Recording(HandlerHook):
    _inputs: Inputs | None = None
    _holds_arguments = False
    _is_refused = False  # Its arguments need gradients, and it was not exposed for them.

    def on_arguments(self, request: HandlerRequest, decoder: Decoder, refs: list[Any]) -> None:
        for each in refs:
            if type(each) is Inflow:
                each.admit = (lambda item: item) if request.allows_grad else self._without_history
        if request.allows_grad and (decoder.table.marked or decoder.linked):
            rows = decoder.differentiable_rows(module_parameters=True)
            linked = decoder.differentiable_rows(module_parameters=False)
            self._inputs = Inputs(decoder.table.tensors, rows, linked, decoder.linked)
            if self._inputs.rows and request.connection.refs.peer.revision == REVISION:
                plain.watch_passes()
                hold = RemoteRef(request.connection.refs, request.number)
                self._inputs.lead_to(
                    hold,
                    request.fields.derived,
                    are_gradients=request.fields.operation == pb.OPERATION_BACKWARD,
                )
                self._holds_arguments = True
        elif not request.allows_grad and (decoder.table.marked or decoder.linked or refs):
            rows = decoder.differentiable_rows(module_parameters=True)
            self._is_refused = bool(rows or decoder.linked) or deposits.requires_grad(refs)

    def _without_history(self, item: Any) -> Any:
        detached = deposits.detach(item)
        self._is_refused |= detached is not item
        return detached

    def on_yield(self, request: HandlerRequest, item: Any) -> Any:
        if self._is_refused:
            return deposits.refuse(item, refusal(request.fields.name))
        return item

    def on_encoded_item(self, request: HandlerRequest, encoded: Encoded, message: Message) -> None:
        if encoded.differentiable and (request.allows_grad or self._is_refused):
            streams.offer_history(encoded, message)

    def on_outcome(self, request: HandlerRequest, outcome: Outcome, encoded: Encoded | None) -> None:
        kept = request.result_ref
        if self._is_refused and kept is not None:
            outcome.value, outcome.allows_grad = (
                deposits.refuse(outcome.value, refusal(request.fields.name)),
                True,
            )
        elif self._is_refused:
            outcome.reply = {"grad_refused": True}
        elif not request.allows_grad or not request.grad:
            pass
        elif kept is not None:
            outcome.value, token = deposits.cut(kept.id, outcome.value, self._inputs, is_result=True)
            outcome.kept = None if token is None else self._graph(request, [token], kept.id)
        elif encoded is not None and (encoded.differentiable or encoded.refs):
            self._record_result(request, outcome, encoded)
        self.close()
        if isinstance(graph := outcome.kept, Graph):
            reach = {"carried": graph.reach.is_carried, "open_refs": graph.reach.open_refs}
            outcome.reply = {"reach": reach, **(outcome.reply or {})}

    def on_reply(self, reply: dict[str, Any]) -> None:
        if self._holds_arguments:
            reply["arguments_held"] = True

    def close(self) -> None:
        if (inputs := self._inputs) is not None:
            self._inputs = None
            inputs.end_call()

    def _record_result(self, request: HandlerRequest, outcome: Outcome, encoded: Encoded) -> None:
        encoded.check_gradients()
        outputs = encoded.differentiable
        parameters: list[Any] = []
        if encoded.module_parameters:
            of_modules = set(map(id, encoded.module_parameters))
            outputs = [each for each in outputs if id(each) not in of_modules]
            # The gradients of a module that a handler returns stay away, unless it is itself a fetched one.
            # A parameter server that hands its model out, and is then sent gradients, would get them twice.
            is_fetch = isinstance(request, Fetching)
            parameters = [
                each if is_fetch or each in mirrored else None for each in encoded.module_parameters
            ]
            if any(each is not None for each in parameters):
                outcome.reply = {"parameters_linked": True}
        if encoded.refs:
            outcome.message.refs = rows = list(outcome.message.refs)
            for index, ref in enumerate(encoded.refs):
                tied = ref.__handle__.token or self._cut_object_of(ref.__handle__)
                if tied and not ref.__handle__.by_value and (token := tied.tensor()) is not None:
                    rows[index] = rows[index]._replace(token=True)
                    outputs.append(token)
        if outputs or outcome.reply:
            outcome.kept = self._graph(request, outputs, b"", parameters)

    def _cut_object_of(self, handle: Handle) -> Token | None:
        """An object that the handler put behind an `RRef` becomes a result only now."""
        own = handle.use()
        if not sharing.any_is_marked() or not isinstance(own, OwnedValue) or not own.is_given:
            return None
        own.value, token = deposits.cut(own.id, own.value, self._inputs, is_result=True)
        return None if token is None else Token(own.id, tensor=token)

    def _graph(
        self, request: HandlerRequest, outputs: list[Any], ref_id: bytes, parameters: Sequence[Any] = ()
    ) -> Graph:
        plain.watch_passes()
        target = request.target
        is_callback = (
            request.depth > 0 or request.connection.is_client or (target is not None and target.is_given)
        )
        graph = Graph(
            self._inputs, outputs, ref_id, parameters, is_callback=is_callback, tied=request.fields.tied
        )
        if parameters and isinstance(request, Fetching) and isinstance(request.subject, torch.nn.Module):
            graph.module = weakref.ref(request.subject)
        return graph
