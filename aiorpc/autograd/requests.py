"""The request that runs a recorded call's backward, at both of its ends."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from aiorpc import codec
from aiorpc.autograd import deposits, gradients, ledgers, pushes
from aiorpc.autograd.graph import SPENT, Graph, unlinked
from aiorpc.autograd.passes import Grads, Pass, Returned, Run
from aiorpc.codec.failures import Failed
from aiorpc.concurrency import device_streams
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    end_of,
    finished,
    ignore_failure,
    reject,
    resolve,
)
from aiorpc.concurrency.gathering import all_done
from aiorpc.concurrency.modes import GRAD, Modes
from aiorpc.errors import NotFound, ProtocolError, RefLost, SerializationError
from aiorpc.order import fence
from aiorpc.protocol.message import Message
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.connection import dialled
from aiorpc.runtime.handlers import Bound, HandlerRequest, Outcome
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb

_NO_GRADIENTS = Returned((), {}, None)
_SEED_TYPES = {torch.Tensor, type(None)}


class CalleeGraph(NamedTuple):
    """The graph that a call left at its callee."""

    ref: RemoteRef
    inputs: int
    name: str
    takes_plans: bool = False
    timeout: float | None = None

    @property
    def for_plans(self) -> RemoteRef | None:
        return self.ref if self.takes_plans else None

    def backward(self, pass_: Pass, grads: Grads) -> Future[Returned]:
        self.ref.table.connection.loop.refuse_to_block()
        return Backward(self, pass_, grads).start(self.timeout)


class LostGraph(NamedTuple):
    reason: str

    def backward(self, pass_: Pass, grads: Grads) -> NoReturn:
        raise RefLost(f"backward cannot reach the call that made a ref: {self.reason}", maybe_ran=True)


class RemoteParameters:
    """The parameters, at their owner, of the modules in a call's result."""

    def __init__(self, call: Call) -> None:
        assert call.graph is not None
        self.graph = CalleeGraph(call.graph, 0, call.name, call.reach is not None)
        self.are_gone = False
        self.unawaited: Callable[[], Any] = lambda: None  # The last request that a loop did not wait for.
        self.copies: dict[int, weakref.ref[torch.Tensor]] = {}
        self._delivered: pushes.Delivered | None = None
        self._connection = call.graph.table.connection
        self._is_our_own = call.target is not None and call.target.created is not None

    def check_link(self) -> None:
        connection = self._connection
        if not connection.closed and not connection.loop.forked:
            return
        # A value that this client has made ends when the client closes.
        self.are_gone = self._is_our_own and connection.says_goodbye
        if not self.are_gone:
            reason = str(connection.reason) if connection.closed else "this process has been forked"
            raise RefLost(unlinked(reason))

    def add(self, run: Run, grads: Grads) -> Future[Returned]:
        if run.pass_.accumulate:
            self._note_delivery(run)
        if run.pass_.context:  # Only the reply can keep its gradients alive.
            self._connection.loop.refuse_to_block()
        if self._connection.loop.would_block_itself():
            return UnawaitedBackward(self, run.pass_, grads, False).start_after(run.ahead)
        fence.wait_for(run.ahead)
        return BackwardToParameters(
            self, run.pass_, grads, run.create_graph and self.graph.takes_plans
        ).start()

    def _note_delivery(self, run: Run) -> None:
        copies = [copy for ref in self.copies.values() if (copy := ref()) is not None]
        stored = [copy.grad if run.gradients is None else run.gradients.get(copy) for copy in copies]
        earlier, self._delivered = (
            self._delivered,
            pushes.Delivered([grad for grad in stored if grad is not None]),
        )
        request = current_request.get()
        if isinstance(request, HandlerRequest) and not isinstance(request, BackwardHandler):
            # The copy may be gone by the time that the handler's result is sent.
            others = [hook for hook in request.hooks if hook is not earlier]
            request.hooks = (self._delivered, *others)


def announce_stop(pass_id: bytes) -> None:
    """To every worker, since one that the pass reaches only through another could hear of it too late."""
    for connection in dialled.copy():
        connection.loop.post(connection.outbox.put, {"cancel": {"pass_id": pass_id}})


def _is_not_found(error: BaseException) -> bool:
    return isinstance(error, Failed) and error.failure.kind == pb.FAILURE_KIND_NOT_FOUND


def check_seeds(seeds: object) -> None:
    if type(seeds) is not list or not _SEED_TYPES.issuperset(map(type, seeds)):
        raise SerializationError("the gradients of a backward pass are not a list of tensors and None")


class Backward(Call):
    kind = "backward"

    def __init__(self, graph: CalleeGraph, pass_: Pass, grads: Grads, **settings: Any) -> None:
        of_pass = dict(zip(("pass_id", "accumulate", "retain_graph", "context"), pass_, strict=True))
        fields = {"operation": pb.OPERATION_BACKWARD, "backward": of_pass | settings}
        super().__init__(graph.ref.table.connection, fields, graph.ref)
        self.function, self._inputs, self._pass = graph.name, graph.inputs, pass_
        self._only_tokens = not settings and not deposits.has_data(grads)
        self.take(grads)

    def take(self, grads: Grads) -> None:
        encoded = codec.encode(list(grads), self.sending, "gradients")
        self.message = to_message(encoded)
        if encoded.differentiable and self.fields["backward"].get("create_graph"):
            self.grad = self.fields["grad"] = pb.GRAD_MODE_RECORD
            self.encoded, self.has_history = encoded, True

    def read(self, message: IncomingMessage, refs: ResolvedRefs | None, reply: pb.Reply | None) -> Returned:
        match message.decoder(self.connection.receiving).value(()):
            case (list(grads), dict(balance)) if len(grads) in (0, self._inputs):
                return Returned(grads, balance, self.graph)
            case (list(grads), dict(balance), True) if len(grads) in (0, self._inputs) and self.graph:
                finish = functools.partial(_finish, CalleeGraph(self.graph, 0, self.function), self._pass)
                return Returned(grads, balance, self.graph, finish)
        raise ProtocolError("the result of a backward pass has the wrong shape")

    def fail(self, error: BaseException) -> None:
        if not _is_not_found(error):
            super().fail(error)
        elif self._only_tokens:
            # The ref may have had no gradient this time. If it had one, the pass's balance will show it.
            resolve(self.future, _NO_GRADIENTS)
        else:
            reject(self.future, RuntimeError(SPENT))


def _finish(run: CalleeGraph, pass_: Pass) -> Future[Returned]:
    return Backward(run, pass_, (), finishes=True).start()


class PlanStep(Backward):
    """A message of a planned pass; see `plans`."""

    def __init__(self, hold: RemoteRef, pass_: Pass, stage: int, payload: Any, create_graph: bool) -> None:
        super().__init__(CalleeGraph(hold, 0, "plan"), pass_, payload, stage=stage, create_graph=create_graph)
        self._stage = stage

    def send(self) -> Future[Any]:
        if self._stage == pb.STAGE_DELIVER:  # A run waits for it, and may have taken the last credit.
            self.scope["depth"] = self.scope.get("depth", 0) + 1
            self.rank += 2
        return super().send()

    def fail(self, error: BaseException) -> None:
        if self._stage == pb.STAGE_ANNOUNCE and _is_not_found(error):
            resolve(self.future, None)
        else:
            Call.fail(self, error)


class BackwardToParameters(Backward):
    def __init__(self, originals: RemoteParameters, pass_: Pass, grads: Grads, create_graph: bool) -> None:
        super().__init__(originals.graph, pass_, grads, parameters=True, create_graph=create_graph)
        self._originals = originals

    def fail(self, error: BaseException) -> None:
        if _is_not_found(error):
            self._originals.are_gone = True
            resolve(self.future, _NO_GRADIENTS)
        else:
            super().fail(error)


class UnawaitedBackward(BackwardToParameters):
    """Lets plain `backward()` train a fetched module on the loop, where it cannot wait.

    Later requests wait in its place. Until the loop gets to run, further passes add to its gradients.
    """

    is_barrier = True

    def take(self, grads: Grads) -> None:
        self._grads: Grads | None = grads
        self.fields["backward"]["finishes"] = True
        self._last_number = self.number
        self.streams = device_streams.current()
        self._queued: Future[None] = Future()
        self.message = Message(filled=self._queued)

    def start_after(self, ahead: list[Future[Any]]) -> Future[Returned]:
        earlier, loop = self._originals.unawaited(), self.connection.loop
        # The numbers show whether another request has been made in between.
        if earlier is not None and earlier._grads is not None and earlier._last_number + 2 == self.number:
            earlier._grads = list(map(gradients.add, earlier._grads, self._grads or ()))
            earlier._last_number = self.number
        else:
            self._originals.unawaited = weakref.ref(self)
            self.start()
            add_listener(
                all_done([end_of(each) for each in ahead]), lambda _: loop.post_later(self._encode_later)
            )
        return finished(_NO_GRADIENTS)

    def _encode_later(self) -> None:
        grads, self._grads = self._grads, None
        encoding = self.on_a_thread(functools.partial(Backward.take, self, grads or ()))
        add_listener(encoding, lambda done: copy_outcome(done, self._queued))

    def fail(self, error: BaseException) -> None:
        if self.connection.closed:
            ignore_failure(self.future)
        super().fail(error)


def _with_hooks(work: Callable[..., tuple[Grads, Run]], pass_: Pass, seeds: Grads) -> tuple[Grads, Run]:
    grads, run = work(pass_, seeds)
    run.run_hooks()
    return grads, run


class BackwardHandler(HandlerRequest):
    urgent = True
    is_guarded = False  # Only a call that middleware has let through leaves a graph.
    _graph: Any = None

    def find_subject(self) -> None:
        graph = self._graph = self.connection.refs.graphs.get(self.fields.target)
        if isinstance(graph, Run) and self.fields.backward.finishes:
            return
        if not isinstance(graph, Graph):
            raise NotFound("the graph has been used or released")
        if not (graph.has_parameters if self.fields.backward.parameters else graph.has_outputs):
            raise NotFound("the graph has been used, or its parameters are gone")

    def interrupt(self) -> None:
        super().interrupt()
        ledgers.stop(self.fields.backward.pass_id)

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

    def decode(self) -> Bound:
        check_seeds(seeds := self.read_payload())
        work: Callable[..., tuple[Grads, Run]]
        if isinstance(self._graph, Run):
            work = self._resume
        elif (settings := self.fields.backward).parameters:
            work = functools.partial(self._graph.backward_to_parameters, create_graph=settings.create_graph)
        else:
            work = self._graph.backward
        # A client of the public protocol makes no second request for the hooks.
        if self.fields.backward.finishes or not self.connection.refs.peer.revision:
            work = functools.partial(_with_hooks, work)
        return work, (self.pass_(), seeds), {}

    def _resume(self, _pass: Pass, _seeds: Grads) -> tuple[Grads, Run]:
        self._graph.balance.clear()  # Its first reply has told of that.
        return [], self._graph

    def pack(self, result: Any, later: bool = False) -> Outcome:
        grads, run = result
        is_unfinished = run.has_hooks_to_run
        outcome = super().pack((grads, run.unsettled(), True) if is_unfinished else (grads, run.unsettled()))
        outcome.kept = run if is_unfinished or run.has_state_to_keep else None
        return outcome

    def retire(self) -> None:
        graph, self._graph = self._graph, None
        if isinstance(graph, Graph) and graph.is_spent:
            self.connection.refs.graphs.pop(self.fields.target, None)
        super().retire()
