"""A fetched module is a linked copy: its gradients also go to the original.

Its parameters stay leaves with a `.grad` of their own, so that the copy can be trained. A hook collects what
a pass gives them, and the pass ends by sending that on.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import graphs
from aiorpc.autograd.graphs import Grads
from aiorpc.autograd.leaves import follow_replacements, linked_parameters
from aiorpc.autograd.passes import Pass, Returned, Run
from aiorpc.autograd.requests import NO_GRADIENTS, Backward, BackwardHandler, RemoteGraph, is_not_found
from aiorpc.codec import Encoded, arrays
from aiorpc.codec.memory import MEMORY
from aiorpc.concurrency import device_streams
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    end_of,
    finished,
    ignore_failure,
    resolve,
)
from aiorpc.concurrency.gathering import all_done
from aiorpc.errors import RefLost, SerializationError
from aiorpc.order import fence
from aiorpc.protocol.message import Message
from aiorpc.runtime.handlers import HandlerRequest
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.operations import Fetching
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import current_request


def _unlinked(reason: str) -> str:
    return (
        f"the gradients of a fetched module cannot reach its original: {reason}. Fetch it again; or for a "
        "module on its own, fetch it under ref.with_options(grad=False), or use copy.deepcopy(module)."
    )


class Originals:
    """At the owner, the parameters of the modules in a result. It is true while any may take a gradient."""

    def __init__(self, parameters: Sequence[torch.Tensor | None], module: object) -> None:
        # A copy does not keep its original alive, unless that is itself a copy and has to pass gradients on.
        self._parameters = [None if each is None else weakref.ref(each) for each in parameters]
        self._passed_on = [each for each in parameters if each is not None and each in linked_parameters]
        self._module = weakref.ref(module) if isinstance(module, torch.nn.Module) else lambda: None

    @staticmethod
    def of(request: HandlerRequest, parameters: Sequence[torch.Tensor]) -> Originals | None:
        """A module that a handler returns is not linked, unless it is itself a fetched one.

        A parameter server that hands its model out, and is then sent gradients, would get them twice.
        """
        if isinstance(request, Fetching):
            return Originals(parameters, request.subject)
        return Originals([each if each in linked_parameters else None for each in parameters], None) or None

    def __bool__(self) -> bool:
        return self._module() is not None or not graphs.are_all_none(self.alive())

    def alive(self) -> list[torch.Tensor | None]:
        return [None if each is None else each() for each in self._parameters]

    def backward(self, run: Run, seeds: Grads) -> None:
        """Adds what the copies got. Any number of passes may."""
        due, has_module = {}, self._module() is not None
        for parameter, seed in zip(self.alive(), seeds, strict=True):
            if seed is None:
                continue
            if has_module if parameter is None else parameter.shape != seed.shape:
                raise RuntimeError(_unlinked("a parameter has been resized, or replaced at the owner"))
            if parameter is not None and parameter.requires_grad:
                due[parameter] = seed.to(parameter.device)
        if due:
            run.execute(list(due), list(due.values()), is_partial=True)


class Link:
    """At the caller, ties the parameters of the modules in a call's result to their originals."""

    are_gone = False
    _delivered: _Delivered | None = None

    def __init__(self, call: Call, parameters: Sequence[torch.Tensor]) -> None:
        assert call.graph is not None
        self.graph = RemoteGraph(call.graph, 0, call.name)
        self.unawaited: Callable[[], Any] = lambda: None  # The last request that a loop did not wait for.
        self._copies: dict[int, weakref.ref[torch.Tensor]] = {}
        self._connection = call.graph.table.connection
        self._is_our_own = call.target is not None and call.target.created is not None
        for index, parameter in enumerate(parameters):
            self._adopt(index, parameter.requires_grad_())
            follow_replacements(parameter, functools.partial(self._adopt, index))

    def _adopt(self, index: int, parameter: torch.Tensor) -> None:
        hook = functools.partial(self._collect, index)
        leaf_hooks.add_last_hook(parameter, torch.utils.hooks.unserializable_hook(hook))
        linked_parameters[parameter], self._copies[index] = True, weakref.ref(parameter)

    def _collect(self, index: int, grad: torch.Tensor | None) -> None:
        if grad is None or self.are_gone:
            return
        run = Run.current(behind_optimizers=False)
        if run.is_root and not run.pass_.accumulate:
            return  # Where the pass started, `grad` can only be asking for the copy's own.
        connection = self._connection
        if connection.closed or connection.loop.forked:
            # A value that this client has made ends when the client closes.
            self.are_gone = self._is_our_own and connection.says_goodbye
            if self.are_gone:
                return
            raise RefLost(
                _unlinked(str(connection.reason) if connection.closed else "this process has been forked")
            )
        grads = run.for_originals.setdefault(self, [None] * len(self._copies))
        # A copy, since `.grad` may take this one's memory over, and add to it.
        grads[index] = graphs.add(grads[index], grad.clone())

    def add(self, run: Run, grads: Grads) -> Future[Returned]:
        if run.pass_.accumulate:
            self._note_delivery(run)
        if run.pass_.context:  # Only the reply can keep its gradients alive.
            self._connection.loop.refuse_to_block()
        if self._connection.loop.would_block_itself():
            return _Unawaited(self, run.pass_, grads, False).start_after(run.ahead)
        fence.wait_for(run.ahead)
        return _ToOriginals(self, run.pass_, grads, run.create_graph).start()

    def _note_delivery(self, run: Run) -> None:
        copies = [copy for ref in self._copies.values() if (copy := ref()) is not None]
        stored = [copy.grad if run.gradients is None else run.gradients.get(copy) for copy in copies]
        earlier, self._delivered = self._delivered, _Delivered([each for each in stored if each is not None])
        request = current_request.get()
        if isinstance(request, HandlerRequest) and not isinstance(request, BackwardHandler):
            # The copy may be gone by the time that the handler's result is sent.
            request.hooks = (self._delivered, *(hook for hook in request.hooks if hook is not earlier))


class _ToOriginals(Backward):
    def __init__(self, link: Link, pass_: Pass, grads: Grads, create_graph: bool) -> None:
        super().__init__(link.graph, pass_, grads, parameters=True, create_graph=create_graph)
        self._link = link

    def fail(self, error: BaseException) -> None:
        if is_not_found(error):
            self._link.are_gone = True
            resolve(self.future, NO_GRADIENTS)
        else:
            super().fail(error)


class _Unawaited(_ToOriginals):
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

    def start_after(self, ahead: Sequence[Future[Any]]) -> Future[Returned]:
        earlier, loop = self._link.unawaited(), self.connection.loop
        # The numbers show whether another request has been made in between.
        if earlier is not None and earlier._grads is not None and earlier._last_number + 2 == self.number:
            earlier._grads = list(map(graphs.add, earlier._grads, self._grads or ()))
            earlier._last_number = self.number
        else:
            self._link.unawaited = weakref.ref(self)
            self.start()
            add_listener(
                all_done([end_of(each) for each in ahead]), lambda _: loop.post_later(self._encode_later)
            )
        return finished(NO_GRADIENTS)

    def _encode_later(self) -> None:
        grads, self._grads = self._grads, None
        encoding = self.on_a_thread(functools.partial(Backward.take, self, grads or ()))
        add_listener(encoding, lambda done: copy_outcome(done, self._queued))

    def fail(self, error: BaseException) -> None:
        if self.connection.closed:
            ignore_failure(self.future)
        super().fail(error)


# A message with a linked copy's gradients is refused, since the owner would count them twice. They are known
# by their memory or by their values: all together if cloned, scaled, flattened or as arrays, and a matrix by
# itself, also if it has been clamped or rounded.

_SAMPLES = 32
_TELLING = 8  # So many different samples are not in the same order by chance.
_COUNTED_TWICE = (
    "these are the gradients of a fetched module, which backward has already sent to its owner. To pass them "
    "on yourself, fetch the module under ref.with_options(grad=False), or they would count twice."
)

# While it is empty, no message is looked at.
delivered: dict[int, weakref.ref[_Delivered]] = {}


class _Delivered(HandlerHook):
    """What a copy's gradients look like after a pass. As a hook, it lasts until the handler's result."""

    def __init__(self, grads: Sequence[torch.Tensor]) -> None:
        self._grads = list(map(weakref.ref, grads))
        dense = [grad for grad in grads if grad.layout is torch.strided and grad.numel()]
        self._likes = [torch.empty_like(grad, device="meta") for grad in dense]
        self._sketches = list(map(_sketch, dense))
        key = id(self)
        delivered[key] = weakref.ref(self, lambda _: delivered.pop(key, None))

    def on_outcome(self, request: Any, outcome: Any, encoded: Encoded | None) -> None:
        if encoded is not None:
            self.refuse(encoded.rows)

    def on_encoded_item(self, request: Any, encoded: Encoded, message: Any) -> None:
        self.refuse(encoded.rows)

    def refuse(self, rows: Sequence[Any]) -> None:
        tensors = [row for row in rows if isinstance(row, torch.Tensor) and not row.requires_grad]
        live = [grad for ref in self._grads if (grad := ref()) is not None and grad.layout is torch.strided]
        addresses = {grad.data_ptr() for grad in live if grad.numel()}
        has_memory = any(each.layout is torch.strided and each.data_ptr() in addresses for each in tensors)
        values = [*tensors, *(row for row in rows if type(row) is arrays.Row)]
        if has_memory or self._has_matrix(tensors) or self._has_values(values):
            self._likes = []  # An unlinked copy may now get the same values.
            raise SerializationError(_COUNTED_TWICE)

    def _has_matrix(self, tensors: list[torch.Tensor]) -> bool:
        """The gradient of a vector may well follow an input."""
        shapes = {each.shape for each in self._likes if sum(size > 1 for size in each.shape) > 1}
        return any(
            _follows(ours[:-1].cpu(), _samples(tensor).cpu())
            for tensor in tensors
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.shape in shapes
            for like, ours in zip(self._likes, self._sketches, strict=False)
            if like.shape == tensor.shape
        )

    def _has_values(self, rows: list[Any]) -> bool:
        if len(likes := self._likes) < 2:  # One gradient may well be a multiple of an input.
            return False
        sizes = [like.numel() for like in likes]
        flat = torch.empty(sum(sizes), dtype=likes[0].dtype, device="meta")
        candidates = [whole.split(sizes) for row in rows if (whole := _read_as(flat, row)) is not None]
        for start in range(len(rows) - len(likes) + 1):
            if _read_as(likes[0], rows[start]) is not None:
                candidates.append(tuple(map(_read_as, likes, rows[start:])))
        return any(
            self._is_multiple(parts) for parts in candidates if all(each is not None for each in parts)
        )

    def _is_multiple(self, parts: Sequence[torch.Tensor]) -> bool:
        ours, theirs = (
            torch.cat([each.cpu() for each in sketches]) for sketches in (self._sketches, map(_sketch, parts))
        )
        return torch.allclose(ours / ours.norm(), theirs / theirs.norm(), rtol=1e-4, atol=1e-7)


class CheckResults(HandlerHook):
    """For a handler in a process that keeps such a copy."""

    def on_outcome(self, request: Any, outcome: Any, encoded: Encoded | None) -> None:
        refuse_delivered(encoded)

    def on_encoded_item(self, request: Any, encoded: Encoded, message: Any) -> None:
        refuse_delivered(encoded)


def refuse_delivered(encoded: Encoded | None) -> None:
    if encoded is not None and encoded.rows:
        for ref in list(delivered.values()):
            if (each := ref()) is not None:
                each.refuse(encoded.rows)


def _read_as(like: torch.Tensor, row: Any) -> torch.Tensor | None:
    if isinstance(row, torch.Tensor):
        fits = row.layout is torch.strided and not row.is_nested and row.shape == like.shape
        return row if fits and row.dtype == like.dtype else None
    if row.nbytes != like.nbytes:
        return None
    return torch.frombuffer(MEMORY[row.data_ptr() : row.data_ptr() + row.nbytes], dtype=like.dtype)


def _samples(grad: torch.Tensor) -> torch.Tensor:
    values = grad.detach().reshape(-1)
    return values[:: len(values) // _SAMPLES | 1].real.float()  # An odd stride goes through the columns.


def _sketch(grad: torch.Tensor) -> torch.Tensor:
    """A few numbers that scale with it."""
    return torch.cat([_samples(grad), grad.detach().norm().float().reshape(1)])


def _follows(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether `theirs` have the signs and the order of `ours`, and that can hardly be chance."""
    ours, order = ours.sort()
    theirs, levels = theirs[order], len(ours.unique())
    rises = theirs.diff()
    is_telling = min(levels, len(theirs.unique())) >= _TELLING or (
        levels >= 2 * _TELLING and min((theirs < 0).sum(), (theirs > 0).sum()) > 2
    )
    keeps_order = torch.where(ours.diff() > 0, rises >= 0, rises == 0)
    return bool(is_telling and keeps_order.all() and (ours * theirs >= 0).all())
