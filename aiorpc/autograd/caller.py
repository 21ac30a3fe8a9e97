"""Ties a call's arguments and results into the caller's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.autograd import deposits, mirrors, plain, streams
from aiorpc.autograd.gradients import ambient_context
from aiorpc.autograd.nodes import CallLink, RecordedCall, Token, refusal
from aiorpc.autograd.passes import recording
from aiorpc.autograd.requests import CalleeGraph, LostGraph, RemoteParameters
from aiorpc.codec import Decoder
from aiorpc.concurrency.future import Future, add_listener, failure_of, resolve
from aiorpc.errors import Disconnected, RefLost
from aiorpc.order import fence
from aiorpc.runtime.creation import Creation
from aiorpc.runtime.handles import Handle, Ref
from aiorpc.runtime.hooks import CallHook
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.stream import StreamCall
from aiorpc.v1 import exchange_pb2 as pb


def enter_context(call: Call) -> None:
    call.scope["context"] = ambient_context.get()


def on_history(call: Call) -> None:
    encoded = call.encoded
    inputs: Sequence[torch.Tensor] = ()
    tokens = [call.handle.token] if call.handle is not None and call.handle.token else []
    if encoded is not None:
        encoded.check_gradients()
        inputs = encoded.differentiable
        if encoded.definitions or encoded.module_parameters:
            call.fields["derived"] = [at for at, each in enumerate(inputs) if each.grad_fn]
        for ref in (*encoded.refs, *encoded.kept_refs):
            if ref.__handle__.token:
                tokens.append(ref.__handle__.token)
    if tokens:
        call.fields["tied"] = [token.ref_id for token in tokens]
    if isinstance(call, Creation):
        _tie_to_ref(call, recorded := RecordedCall(inputs, tokens))
    elif inputs or tokens:
        call.hooks = (*call.hooks, _Results(recorded := RecordedCall(inputs, tokens), tokens))
    else:
        return
    call.arguments, recorded.link.is_stream = recorded.middle, isinstance(call, StreamCall)


def on_recorded(call: Call) -> None:
    """The callee may have parameters, and so a graph, though the call had nothing to differentiate."""
    if call.grad == pb.GRAD_MODE_RECORD and _Results not in map(type, call.hooks):
        call.hooks = (*call.hooks, _Results(RecordedCall((), ()), ()))


def on_share(handle: Handle, value: Any) -> Any:
    ref_id = handle.peek().id
    shared, token = deposits.cut(ref_id, value)
    if token is not None:
        handle.original, handle.token = value, Token(ref_id, tensor=token)
    return shared


class _Results(CallHook):
    def __init__(self, recorded: RecordedCall, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._recorded = recorded

    def ahead_of_item(self) -> list[Future[Any]]:
        return fence.ahead_of(ambient_context.get())

    def read(self, call: Call, message: IncomingMessage, refs: list[Any], reply: pb.Reply | None) -> Any:
        link, options = self._recorded.link, call.connection.receiving
        if refs and self._tokens:
            self._pass_tokens_on(refs)
        if reply is None:
            streams.take_history(decoder := message.decoder(options), message.refs, refs)
            return decoder.value(refs)
        if call.graph is None and not reply.grad_refused:
            return NotImplemented
        with recording():
            decoder = message.decoder(options)
            if reply.grad_refused:
                link.refusal = refusal(call.name)
            else:
                self._recorded.graph = _graph_of(call, link)
            self._attach(
                decoder,
                [ref for ref, row in zip(refs, message.refs, strict=True) if row.token] if refs else [],
            )
            if reply.parameters_linked and call.graph is not None:
                mirrors.link(decoder.module_parameters(), RemoteParameters(call))
            return decoder.value(refs)

    def _pass_tokens_on(self, refs: list[Any]) -> None:
        """A ref that a handler merely returned is still tied to the call that made it."""
        by_id = {token.ref_id: token for token in self._tokens}
        for ref in refs:
            if isinstance(ref, Ref):
                ref.__handle__.token = by_id.get(ref.__handle__.use().id)

    def _attach(self, decoder: Decoder, tied: list[Any]) -> None:
        """Makes the reply's tensors, and the tokens of its `tied` refs, outputs of the call."""
        tensors = decoder.table.tensors
        if self._recorded.link.refusal is None:
            rows = decoder.differentiable_rows(module_parameters=False)
        else:
            rows = [
                row
                for row, tensor in enumerate(tensors)
                if isinstance(tensor, torch.Tensor) and deposits.is_inexact(tensor)
            ]
            rows = [row for row in rows if not decoder.is_module_parameter(row)]
        if not rows and not tied:
            return
        outputs = self._recorded.attach(list(map(tensors.__getitem__, rows)), tokens=len(tied))
        for row, output in zip(rows, outputs, strict=False):
            tensors[row] = output
        for ref, output in zip(tied, outputs[len(rows) :], strict=True):
            if isinstance(ref, Ref):
                ref.__handle__.token = Token(ref.__handle__.use().id, tensor=output)


def _tie_to_ref(creation: Creation, recorded: RecordedCall) -> None:
    link = recorded.link
    link.may_be_kept = True
    pending: Future[Any] = Future(creation.connection.loop)
    recorded.graph = pending
    token = creation.result.token = Token(creation.new_ref.id, recorded=recorded)

    def on_created(done: Future[None]) -> None:
        error = failure_of(done)
        # Only the reply may be lost, while other workers have the value and send gradients to it.
        is_lost = isinstance(error, Disconnected | RefLost) and error.maybe_ran
        graph = LostGraph(str(error)) if is_lost else _graph_of(creation, link)
        resolve(pending, graph)
        if graph is None:
            token.clear()

    add_listener(creation.future, on_created)


def _graph_of(call: Call, link: CallLink) -> CalleeGraph | None:
    plain.watch_passes()
    link.runs_code = call.function is not None
    if (reach := call.reach) is not None and (reach.carried or reach.open_refs):
        link.set_reach(reach.carried, reach.open_refs)
    if call.graph is None:
        return None
    timeout = None if call.target is None else call.timeout  # A module's holds for its backward too.
    return CalleeGraph(call.graph, link.inputs, call.name, reach is not None, timeout)
