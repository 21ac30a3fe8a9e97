"""Gradients for values behind RRefs.

Several calls may use one value, and its producer's backward must run once, after them all. So the value is
cut from its history. Its consumers' gradients stop at `_Deposit`, and wait in the pass's ledger until
`_Claim`, which the token makes the engine run last, sends their sum on. Leaves need none of this.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from aiorpc import _torch, trees
from aiorpc.autograd import gradients, reach, sharing
from aiorpc.autograd.graph import Inputs
from aiorpc.autograd.nodes import Token, guard_shared_memory
from aiorpc.autograd.passes import ANCHOR, Grads, Run, empty, recording
from aiorpc.containers import replace_in
from aiorpc.runtime.handles import Ref, copy_ref
from aiorpc.utils.objects import everything_in

Part = torch.Tensor | Ref

_PARTS = (torch.Tensor, Ref)
_is_given: Any = functools.partial(operator.is_not, None)

# How far an object is searched if it cannot have a call's arguments in its history. A tensor that is
# missed still gets its gradient from one consumer, and a second makes the pass raise.
_QUICK_SEARCH = 10_000


def cut(
    ref_id: bytes, value: Any, inputs: Inputs | None = None, *, is_result: bool = False
) -> tuple[Any, Any]:
    """Returns the value for consumers to use, and the token that leads to its history, if it has one.

    Containers are copied. Any other object has to stay itself, so in a call's result its tensors are replaced
    in place, and only those that lead to the call's `inputs`. Gradients run straight on through the rest.
    """
    sources: dict[int, torch.Tensor] = {}
    objects = []
    for part in trees.leaves(value):
        if not issubclass(type(part), _PARTS):
            objects.append(part)
        elif (tensor := _history_of(part)) is not None:
            sources[id(part)] = tensor
    hidden, to_replace = [], set()
    if objects:
        found = everything_in(objects, _PARTS, limit=None if inputs else _QUICK_SEARCH)
        parts = (each for each in found if issubclass(type(each), _PARTS))
        histories = {id(part): tensor for part in parts if (tensor := _history_of(part)) is not None}
        hidden = list(histories.values())
        to_replace = set(inputs.leading_here(hidden)) if inputs and hidden else set()
        sources.update({key: tensor for key, tensor in histories.items() if tensor in to_replace})
        sharing.mark(set(hidden) - to_replace)
    # Even with nothing to claim, the token keeps the consumers ahead of the calls that made the arguments.
    if not sources and not (hidden and is_result):
        return value, None
    with recording():
        token = _Claim.apply(ref_id, ANCHOR, *sources.values())
        detached = [tensor.detach() for tensor in sources.values()]
        deposited = _Deposit.apply(Cut(ref_id, token, is_result), detached, ANCHOR) if sources else ()
        aliases = dict(zip(sources, deposited, strict=True))
    if to_replace:
        replace_in(
            objects,
            _PARTS,
            lambda each: _substitute(each, aliases) if issubclass(type(each), (*_PARTS, tuple)) else each,
        )
    return _substitute(value, aliases), token


def _history_of(part: Part) -> torch.Tensor | None:
    if isinstance(part, Ref):
        token = part.__handle__.token
        tensor = token.tensor() if token else None
    else:
        tensor = part
    return None if tensor is None or tensor.grad_fn is None else tensor


def refuse(value: Any, message: str) -> Any:
    """Returns `value` with floating-point tensors whose backward raises `message`."""
    sources = {
        id(part): part for part in parts_of(value) if isinstance(part, torch.Tensor) and is_inexact(part)
    }
    if not sources:
        return value
    with recording():
        aliases = _Refuse.apply(message, [tensor.detach() for tensor in sources.values()], ANCHOR)
    return _substitute(value, dict(zip(sources, aliases, strict=True)))


def detach(value: Any) -> Any:
    """Returns `value` without a history. That is the same object if it has none."""
    tensors = (part for part in parts_of(value) if isinstance(part, torch.Tensor) and part.requires_grad)
    aliases = {id(tensor): tensor.detach() for tensor in tensors}
    return _substitute(value, aliases) if aliases else value


def requires_grad(value: Any) -> bool:
    return any(isinstance(part, torch.Tensor) and part.requires_grad for part in parts_of(value))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def parts_of(value: Any) -> list[Part]:
    return trees.leaves(value, _PARTS)


def _substitute(value: Any, aliases: dict[int, torch.Tensor]) -> Any:
    def alias_of(part: Part) -> Part:
        if (alias := aliases.get(id(part))) is None:
            return part
        if isinstance(part, Ref):
            return copy_ref(part, token=Token(part.__handle__.token.ref_id, tensor=alias))
        return alias

    return trees.replace(value, alias_of, _PARTS)


def has_data(grads: Grads) -> bool:
    """A token's gradient is only a signal, and nothing is lost with it."""
    return any(map(torch.numel, filter(_is_given, grads)))


class Cut(reach.Boundary):
    """It keeps the value's history, for a consumer that is not tied to the producer."""

    __slots__ = ("made", "ref_id", "token")

    may_be_shared = True

    def __init__(self, ref_id: bytes, token: torch.Tensor, is_result: bool) -> None:
        self.ref_id, self.token, self.made = ref_id, token, reach.now()
        if is_result:  # Otherwise this process's own code has the original.
            reach.loose_ends.add(self)

    def add_to(self, found: reach.Reach) -> None:
        found.open_refs |= {self.ref_id}
        found.include(reach.of_node(self.token.grad_fn))


class _Deposit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cut: Cut, aliases: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.boundary = cut
        _torch.keep_alive(ctx, cut)
        ctx.set_materialize_grads(False)
        return guard_shared_memory(aliases)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if not gradients.are_all_none(grads):
            ref_id, run = ctx.boundary.ref_id, Run.current()
            with run.ledger.lock:
                sums, count = run.ledger.deposits.get(ref_id, ([None] * len(grads), 0))
                run.ledger.deposits[ref_id] = list(map(gradients.add, sums, grads)), count + has_data(grads)
            run.balance[ref_id] += has_data(grads)
        return None, None, None


class _Claim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ref_id: bytes, _anchor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.ref_id, ctx.count = ref_id, len(sources)
        ctx.set_materialize_grads(False)
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor | None) -> Any:
        run = Run.current()
        with run.ledger.lock:
            sums, count = run.ledger.deposits.pop(ctx.ref_id, ([None] * ctx.count, 0))
        run.balance[ctx.ref_id] -= count
        return None, None, *sums


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, aliases: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.message = message
        ctx.set_materialize_grads(False)
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if not gradients.are_all_none(grads):
            raise RuntimeError(ctx.message)
        return None, None, None
