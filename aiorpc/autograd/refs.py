"""Gradients for values behind RRefs, and for the items of streams.

Several calls may use one value, and its producer's backward must run once, after them all. So the value is
cut from its history. Its consumers' gradients wait at the owner until the engine gets to the ref's *token*, a
tensor of size 0 that they all depend on, and that passes their sum on. Leaves need none of this.

Only containers can be copied with their tensors cut. Any other object leads straight on into the producer's
graph, like any state that a worker keeps.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc import _torch, trees
from aiorpc.autograd import graphs, passes
from aiorpc.autograd.graphs import ANCHOR, Grads, Graft, empty, with_grad
from aiorpc.autograd.passes import Run
from aiorpc.codec import Decoder, Encoded
from aiorpc.errors import ProtocolError
from aiorpc.protocol.handoff import RefRow
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import new_id, owned
from aiorpc.runtime.handles import Handle, Ref, copy_ref
from aiorpc.runtime.messages import has_history

_PARTS = (torch.Tensor, Ref)
_is_given: Any = functools.partial(operator.is_not, None)

_building = threading.RLock()  # Held while tokens' nodes are being built.
_lock = threading.Lock()


class Token:
    """Ties the calls that use an RRef to the call that made it.

    Most creations turn out to have no graph, so the tensor is not built until something needs it.
    """

    __slots__ = ("_producer", "_tensor", "ref_id")

    def __init__(self, ref_id: bytes, *, producer: Any = None, tensor: torch.Tensor | None = None) -> None:
        """`producer` is the `RemoteOp` of the creation."""
        self.ref_id, self._producer, self._tensor = ref_id, producer, tensor

    def __bool__(self) -> bool:
        return self._producer is not None or self._tensor is not None

    def clear(self) -> None:
        with _building:
            self._producer = self._tensor = None

    def tensor(self) -> torch.Tensor | None:
        with _building:
            # Without recursion, because a chain of creations can be very long.
            pending = [self]
            while pending:
                token, producer = pending[-1], pending[-1]._producer
                if producer is None:
                    pending.pop()
                elif waiting := [each for each in producer.tokens if each._producer is not None]:
                    pending += waiting
                else:
                    (token._tensor,), token._producer = with_grad(producer.attach, [empty()]), None
            return self._tensor


class _Pending:
    """The sum of the consumers' gradients for one value in one pass. The consumers' runs keep it."""

    def __init__(self, pass_id: bytes, grads: Grads) -> None:
        self.pass_id, self.count = pass_id, 0
        self.sums: Grads | None = [None] * len(grads)

    def __del__(self) -> None:
        if self.sums is not None:
            passes.lost.append(self.pass_id)


pending: weakref.WeakValueDictionary[tuple[bytes, bytes], _Pending] = weakref.WeakValueDictionary()


class Cut(graphs.Boundary):
    """The node at which a value's gradients wait. It keeps the history for a consumer without the token."""

    may_be_shared = True

    def __init__(self, ref_id: bytes, token: torch.Tensor, is_result: bool) -> None:
        self.ref_id, self.token, self.made = ref_id, token, graphs.now()
        if is_result:  # Otherwise this process's own code has the original.
            graphs.loose_ends.add(self)

    def add_to(self, reach: graphs.Reach) -> None:
        reach.open_refs |= {self.ref_id}
        reach.include(graphs.reach_at(self.token.grad_fn))

    def backward(self, grads: Grads) -> None:
        if graphs.are_all_none(grads):
            return
        run, count = Run.current(), has_data(grads)
        with _lock:
            if (waiting := pending.get(key := (run.pass_.id, self.ref_id))) is None:
                waiting = pending[key] = _Pending(run.pass_.id, grads)
            waiting.sums = list(map(graphs.add, waiting.sums or (), grads))
            waiting.count += count
        run.holds.append(waiting)
        run.balance[self.ref_id] = run.balance.get(self.ref_id, 0) + count


def _take_pending(ref_id: bytes, sources: int, _grads: Grads) -> Grads:
    run = Run.current()
    with _lock:
        if (waiting := pending.pop((run.pass_.id, ref_id), None)) is None:
            return [None] * sources
    sums, waiting.sums = waiting.sums or (), None
    run.balance[ref_id] = run.balance.get(ref_id, 0) - waiting.count
    return sums


def has_data(grads: Grads) -> bool:
    """A token's gradient is only a signal, and nothing is lost with it."""
    return any(map(torch.numel, filter(_is_given, grads)))


def cut(ref_id: bytes, value: Any, *, is_result: bool = False) -> tuple[Any, torch.Tensor | None]:
    """Returns the value for consumers to use, and the token that leads to its history, if it has one."""
    sources = {}
    for part in trees.leaves(value, _PARTS):
        tensor = part
        if isinstance(part, Ref):
            tensor = part.__handle__.token.tensor() if part.__handle__.token else None
        if tensor is not None and tensor.grad_fn is not None:
            sources[id(part)] = tensor
    if not sources:
        return value, None
    take = functools.partial(_take_pending, ref_id, len(sources))
    (token,) = with_grad(Graft.apply, take, [empty()], ANCHOR, *sources.values())
    detached = list(map(torch.Tensor.detach, sources.values()))
    aliases = with_grad(Graft.apply, Cut(ref_id, token, is_result).backward, detached, ANCHOR)
    by_id = dict(zip(sources, aliases, strict=True))
    return trees.replace(value, functools.partial(_alias, by_id), _PARTS), token


def _alias(aliases: dict[int, torch.Tensor], part: Any) -> Any:
    alias = aliases.get(id(part), part)
    if isinstance(part, Ref) and alias is not part:
        return copy_ref(part, token=Token(part.__handle__.token.ref_id, tensor=alias))
    return alias


def on_share(handle: Handle, value: Any) -> Any:
    ref_id = handle.peek().id
    shared, token = cut(ref_id, value)
    if token is not None:
        handle.original, handle.token = value, Token(ref_id, tensor=token)
    return shared


# Names that are exposed without gradients.


def refusal(name: str) -> str:
    return f"no gradient flows through {name!r}, because it was not exposed with grad=True"


def refuse(value: Any, name: str) -> Any:
    """Returns `value` with floating-point tensors whose backward raises."""
    sources = list(filter(is_inexact, trees.leaves(value, torch.Tensor)))
    if not sources:
        return value
    detached = [each.detach() for each in sources]
    aliases = with_grad(Graft.apply, functools.partial(_raise_for, refusal(name)), detached, ANCHOR)
    by_id = dict(zip(map(id, sources), aliases, strict=True))
    return trees.replace(value, functools.partial(_alias, by_id), torch.Tensor)


def _raise_for(message: str, grads: Grads) -> None:
    if not graphs.are_all_none(grads):
        raise RuntimeError(message)


def is_inexact(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex())


# Streams. An item is sent at once, as a snapshot. Its last ref leads to blanks that have the history of its
# tensors. The consumer fetches those like any other value, and gives their history back to the tensors.


def offer_history(encoded: Encoded, message: Message) -> None:
    """At the producer. As in a call's result, a module is a plain copy."""
    encoded.check_gradients()
    of_modules = set(map(id, encoded.module_parameters))
    if tensors := [each for each in encoded.differentiable if id(each) not in of_modules]:
        blanks = owned.create(new_id())
        blanks.resolve(_with_history(list(map(_blank, tensors)), tensors))
        message.refs = [*message.refs, RefRow(blanks, by_value=True, token=True)]


def take_history(decoder: Decoder, rows: Sequence[RefRow], refs: list[Any]) -> None:
    """At the consumer, before the item is built."""
    tensors, needy = decoder.table.tensors, decoder.differentiable_rows(module_parameters=False)
    if not has_history(rows):
        return
    blanks = refs[-1]
    if type(blanks) is not tuple or len(blanks) != len(needy):
        raise ProtocolError("the history of an item does not fit its tensors")
    for row, tensor in zip(needy, _with_history([tensors[row] for row in needy], blanks), strict=True):
        tensors[row] = tensor


def _blank(like: torch.Tensor) -> torch.Tensor:
    if like.layout is not torch.strided:
        return like.detach()
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def _with_history(values: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    _pins = _torch.pin_accumulators(sources)
    return with_grad(Graft.apply, tuple, values, None, *sources)
