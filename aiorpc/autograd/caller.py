"""The caller's half of a call: it ties the arguments and the results into the caller's autograd graph.

A call is two nodes: inputs -> `_Finish` -> an empty tensor -> `_Start` -> outputs. Going backward, `_Start`
sends the output gradients off and `_Finish` waits for the input gradients. Starts outrank every other node
and finishes rank lowest, so the engine sets everything it can in motion before it waits for anything. A call
without inputs needs no `_Finish`, since its run waits for it in the end.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import graphs, linked, refs
from aiorpc.autograd.graphs import ANCHOR, Grads, are_all_none, empty, node_of_edge, with_grad
from aiorpc.autograd.leaves import guard_unused, this_thread
from aiorpc.autograd.passes import Pass, Returned, Run, ambient_context, watch_plain_passes
from aiorpc.autograd.refs import Token
from aiorpc.autograd.requests import RemoteGraph
from aiorpc.concurrency import device_streams
from aiorpc.concurrency.future import Future, add_listener, failure_of, resolve
from aiorpc.errors import Disconnected, RefLost
from aiorpc.order import fence
from aiorpc.runtime.creation import Creation
from aiorpc.runtime.handles import Ref
from aiorpc.runtime.hooks import CallHook
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.stream import StreamCall
from aiorpc.v1 import exchange_pb2 as pb

_START_PRIORITY = 1 << 62
_LEAST_ORDINARY_PRIORITY = 256
_OUTDATED = (
    "a worker has kept an argument, and computed with it after it was changed here, as by an optimizer. Pass "
    "the tensor to each call that uses it, or let the worker own it."
)

_numbering = threading.local()
is_thread_new: Callable[[], bool] = functools.partial(getattr, _numbering, "is_new", True)
_device_of = operator.attrgetter("device")


class Remote(Protocol):
    """The other side of a `RemoteOp`."""

    def backward(self, pass_: Pass, grads: Grads) -> Future[Returned]:
        """Starts to compute the gradients of the inputs from those of the outputs."""


class _Unreachable(NamedTuple):
    error: Callable[[], Exception]

    def backward(self, pass_: Pass, grads: Grads) -> NoReturn:
        raise self.error()


class CallLink(graphs.Boundary):
    """What the two nodes share. It refers to neither, nor to the callee, which may hold on to `_Finish`."""

    devices: Sequence[torch.device] = ()  # Of the inputs.
    made = 0
    tied: Sequence[bytes] = ()  # The refs whose tokens follow the inputs.
    reach: graphs.Reach | None = None  # Of the callee's graph, unless that ends at the arguments.
    depth: int | None = None
    overlaps = True
    is_ranked = False  # By a plan, which may be running.
    is_stream = False
    may_be_kept = False  # Its arguments, by the callee.

    @functools.cached_property
    def _fingerprints(self) -> dict[int, torch.Tensor]:
        """By position, of the leaves that a pass has reached."""
        return {}

    def check_unchanged(self, edges: Sequence[Any], grads: Grads) -> None:
        """Raises if a leaf that gets a gradient has changed since it got an earlier one."""
        for at, ((node, _), grad) in enumerate(zip(edges, grads, strict=False)):
            if grad is not None and hasattr(node, "variable"):
                now = _fingerprint(node.variable.detach())
                if (first := self._fingerprints.setdefault(at, now)) is not now and not first.equal(now):
                    raise RuntimeError(_OUTDATED)

    def add_to(self, reach: graphs.Reach) -> None:
        reach.has_calls = True
        if self.reach is not None:
            reach.include(self.reach)


class RemoteOp:
    """A computation in another process, as a part of this one's graph. Make it as that starts.

    Unless it `overlaps`, the engine runs nothing else during its backward.
    """

    remote: Remote | Future[Remote | None] | None = None  # A future for a creation.
    middle: torch.Tensor | None = None

    def __init__(
        self, inputs: Sequence[torch.Tensor] = (), tokens: Sequence[Token] = (), *, overlaps: bool = True
    ) -> None:
        self.link = link = CallLink()
        self.tokens, link.overlaps, link.made = tokens, overlaps, graphs.now()
        if inputs:  # Now, because an in-place operation may give one another history before the results come.
            link.devices, _pins = list(map(_device_of, inputs)), _torch.pin_accumulators(inputs)
            self._make_middle(inputs)

    def attach(self, outputs: list[torch.Tensor], remote: Remote | None = None) -> Sequence[torch.Tensor]:
        """Returns `outputs`, which nobody else may have seen, as its results. Gradients have to be on."""
        watch_plain_passes()
        if is_thread_new():
            outrank_finishes()
        if self.tokens:
            self._make_middle(())
        source = ANCHOR if self.middle is None else self.middle
        attached = _Start.apply(self.link, remote or self.remote, outputs, source)
        _torch.set_priority(attached[0].grad_fn, _START_PRIORITY)
        return attached

    def _make_middle(self, inputs: Sequence[torch.Tensor]) -> None:
        if self.tokens:
            tied = {token.ref_id: tensor for token in self.tokens if (tensor := token.tensor()) is not None}
            self.link.tied, self.tokens, inputs = list(tied), (), [*inputs, *tied.values()]
        if inputs:
            self.middle = with_grad(_Finish.apply, self.link, ANCHOR, *inputs)


def outrank_finishes(_: object = None) -> None:
    """A thread numbers its nodes from 0, which is where the finishes rank. This skips the low numbers."""
    _numbering.is_new = False
    if _torch.next_priority() < _LEAST_ORDINARY_PRIORITY:
        for _ in range(_LEAST_ORDINARY_PRIORITY):
            with_grad(ANCHOR.view, 0)


# Forward.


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
        op = RemoteOp(inputs, tokens)
        op.remote, op.link.may_be_kept = Future(call.connection.loop), True
        call.result.token = Token(call.new_ref.id, producer=op)
        add_listener(call.future, functools.partial(_on_created, call, op.link, op.remote, call.result.token))
    elif inputs or tokens:
        call.hooks = (*call.hooks, op := _Results(inputs, tokens))
        op.given = tokens
    else:
        return
    call.arguments, op.link.is_stream = op.middle, isinstance(call, StreamCall)


def on_recorded(call: Call) -> None:
    """The callee may have parameters, and so a graph, though the call had nothing to differentiate."""
    if call.grad == pb.GRAD_MODE_RECORD and _Results not in map(type, call.hooks):
        call.hooks = (*call.hooks, _Results())


def _on_created(
    call: Creation, link: CallLink, due: Future[Remote | None], token: Token, done: Future[None]
) -> None:
    error = failure_of(done)
    # Only the reply may be lost, while other workers have the value and send gradients to it.
    if isinstance(error, Disconnected | RefLost) and error.maybe_ran:
        reason = f"backward cannot reach the call that made a ref: {error}"
        resolve(due, _Unreachable(functools.partial(RefLost, reason, maybe_ran=True)))
    elif call.graph is None:
        watch_plain_passes()  # It may have kept its arguments.
        resolve(due, None)
        token.clear()
    else:
        resolve(due, _graph_of(call, link))


def _graph_of(call: Call, link: CallLink) -> RemoteGraph:
    if (reach := call.reach) is not None:
        link.reach = graphs.Reach()
        link.reach.needs_plan, link.reach.open_refs = reach.carried, frozenset(reach.open_refs)
        graphs.loose_ends.add(link)
    assert call.graph is not None
    timeout = None if call.target is None else call.timeout  # A module's holds for its backward too.
    return RemoteGraph(call.graph, len(link.devices), call.name, timeout)


class _Results(RemoteOp, CallHook):
    """Makes a reply's tensors, and the tokens of its refs, the outputs of the call."""

    given: Sequence[Token] = ()  # The tokens among the arguments.

    def ahead_of_item(self) -> list[Future[Any]]:
        return fence.ahead_of(ambient_context.get())

    def read(self, call: Call, message: IncomingMessage, values: list[Any], reply: pb.Reply | None) -> Any:
        if values and self.given:
            self._pass_tokens_on(values)
        if reply is None:
            refs.take_history(decoder := message.decoder(call.connection.receiving), message.refs, values)
            return decoder.value(values)
        if call.graph is None and not reply.grad_refused:
            return NotImplemented
        if not torch.is_grad_enabled():
            return with_grad(self.read, call, message, values, reply)
        decoder = message.decoder(call.connection.receiving)
        tensors, remote = decoder.table.tensors, None
        if reply.grad_refused:
            remote = _Unreachable(functools.partial(RuntimeError, refs.refusal(call.name)))
            rows = [row for row, each in enumerate(tensors) if refs.is_inexact(each)]
            rows = list(itertools.filterfalse(decoder.is_module_parameter, rows))
        else:
            rows = decoder.differentiable_rows(module_parameters=False)
        outputs, tied = list(map(tensors.__getitem__, rows)), []
        if values:
            tied = [ref for ref, row in zip(values, message.refs, strict=True) if row.token]
            outputs += [empty() for _ in tied]
        if outputs:
            attached = self.attach(outputs, remote or _graph_of(call, self.link))
            for row, output in zip(rows, attached, strict=False):
                tensors[row] = output
            for ref, output in zip(tied, attached[len(rows) :], strict=True):
                if isinstance(ref, Ref):
                    ref.__handle__.token = Token(ref.__handle__.use().id, tensor=output)
        if reply.parameters_linked and call.graph is not None:
            watch_plain_passes()
            linked.Link(call, decoder.module_parameters())
        return decoder.value(values)

    def _pass_tokens_on(self, values: list[Any]) -> None:
        """A ref that a handler merely returned is still tied to the call that made it."""
        by_id = {token.ref_id: token for token in self.given}
        for ref in values:
            if isinstance(ref, Ref):
                ref.__handle__.token = by_id.get(ref.__handle__.use().id)


# Backward.


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: CallLink, remote: Any, outputs: list[torch.Tensor], source: Any) -> Any:
        ctx.link, ctx.remote, ctx.boundary = link, remote, link if source is ANCHOR else None
        _torch.keep_alive(ctx, (link, remote))
        ctx.set_materialize_grads(False)
        return tuple(outputs) if len(outputs) == 1 else graphs.guard_shared_memory(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        link, remote, run = ctx.link, ctx.remote, this_thread.run or Run.current()
        plan, finish = run.plan, None if ctx.boundary else ctx.next_functions[0][0]
        if (plan is not None and plan.send_to_results(link, grads)) or are_all_none(grads):
            return None, None, None, None
        try:
            if isinstance(remote, Future):
                remote = remote.wait()
                if plan is not None and plan.has(ctx) and isinstance(remote, RemoteGraph):
                    return None, None, None, None  # A creation is in the plan if its value is.
            if run.is_stopped:
                run.check_not_stopped()
            if remote is not None:
                if finish is not None and not link.is_ranked:
                    _torch.set_priority(finish, _depth(finish))
                key = object() if finish is None else link  # Reentrant checkpoints may each come here.
                run.start(key, remote.backward(run.pass_, grads))
                if not link.overlaps:
                    run.collect(key, keeps=True)
        except BaseException:
            run.wait_for_started()
            raise
        if finish is None:
            return None, None, None, None
        if link.tied and not run.pass_.accumulate:
            _note_pruned(run, link, finish.next_functions[-len(link.tied) :])
        return None, None, None, empty()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: CallLink, *_inputs: torch.Tensor) -> torch.Tensor:
        ctx.boundary = link
        ctx.set_materialize_grads(False)
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor | None) -> Any:
        link, run = ctx.boundary, this_thread.run or Run.current()
        if link in run.started:
            grads = run.collect(link).grads
        elif run.plan is not None:
            grads, link.may_be_kept = run.plan.receive(link), True
        else:
            return (None,) * (2 + len(link.devices) + len(link.tied))
        if link.devices:
            grads = graphs.moved(grads, link.devices) if grads else [None] * len(link.devices)
            if link.may_be_kept and not run.pass_.retain_graph:
                link.check_unchanged(ctx.next_functions[1:], grads)
            if types.NoneType in map(type, grads):
                edges = zip(ctx.next_functions[1:], grads, strict=False)
                _pass_none_on([node for (node, _), grad in edges if grad is None])
            device_streams.keep_for_this_stream(grads)  # The engine takes this node's stream for their maker.
        return None, None, *grads, *[empty()] * len(link.tied)


def _link_of(node: Any) -> CallLink | None:
    """If the node is the last of a call's."""
    link = getattr(node, "boundary", None)
    return link if type(link) is CallLink else None


def _note_pruned(run: Run, link: CallLink, producers: Sequence[Any]) -> None:
    """`grad()` rightly skips the producers of refs that do not lead to its inputs."""
    for ref_id, edge in zip(link.tied, producers, strict=True):
        if ref_id not in run.pruned and not _torch.backward_pass_will_run(edge[0]):
            above = filter(None, map(_link_of, graphs.nodes_under([GradientEdge(*edge)])))
            run.pruned = run.pruned.union([ref_id], *(each.tied for each in above))


def _fingerprint(leaf: torch.Tensor) -> torch.Tensor:
    """Fused optimizers and writes to `.data` leave the version as it is. A sum of integers has no order."""
    if type(leaf) is not torch.Tensor or leaf.layout is not torch.strided or leaf.is_nested:
        return torch.tensor(_torch.version(leaf))
    kind = torch.int32 if leaf.itemsize >= 4 else torch.int16 if leaf.itemsize == 2 else torch.int8
    return leaf.resolve_conj().resolve_neg().contiguous().view(-1).view(kind).sum(dtype=kind)


def _pass_none_on(pending: list[Any]) -> None:
    """For the history of arguments that a call has not used, which one process would not run at all.

    torch gives a custom function zeros in place of None, and to an optimizer the two are not alike.
    """
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            guard_unused(node)
        elif node is not None and _pass_none_on not in node.metadata:
            node.metadata[_pass_none_on] = True
            if leaf_hooks.is_users_function(node):
                node.register_hook(_none_for_none)
            if _torch.is_reentrant_checkpoint(node):
                _torch.skip_recomputing_for_none(node)
            pending += map(node_of_edge, node.next_functions)


def _none_for_none(made: Grads, given: Grads) -> Grads | None:
    return (None,) * len(made) if are_all_none(given) else None


def _depth(finish: Any) -> int:
    """How many calls lie upstream of this one. Waiting for the deepest first keeps the others busy."""
    depths: dict[Any, int] = {None: 0}  # For each node: calls at or above it.
    pending = [finish]
    while pending:
        node = pending[-1]
        link = getattr(node, "boundary", None)
        if type(link) is not CallLink:
            link = None
        elif link.depth is not None:
            depths[node] = link.depth + 1
        if node in depths:
            pending.pop()
            continue
        above = list(map(node_of_edge, node.next_functions))
        if unknown := list(itertools.filterfalse(depths.__contains__, above)):
            pending += unknown
            continue
        depths[node] = max(map(depths.__getitem__, above), default=0)
        if link is not None:
            link.depth = depths[node]
            depths[node] += 1
    return finish.boundary.depth
