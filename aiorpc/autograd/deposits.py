"""Gradients for values behind RRefs.

Several calls may use one value, and its producer's backward must run once, after them all. So the value is
cut from its history. Its consumers' gradients stop at `_Deposit`, and wait in the pass's ledger until
`_Claim`, which the token makes the engine run last, sends their sum on. Leaves need none of this.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc.autograd import gradients, stash
from aiorpc.autograd.passes import ANCHOR, Grads, Run, empty, recording
from aiorpc.autograd.tape import Linked, Token, guard_shared_memory
from aiorpc.containers import children_of, with_children

Part = torch.Tensor | Linked

# Leaves that were put behind an `RRef(value)`. A pass can reach them without their being in its own graph.
shared_leaves = WeakIdKeyDictionary()

_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})


def cut(ref_id: bytes, value: Any) -> tuple[Any, torch.Tensor | None]:
    """Returns the value for consumers to use, and the token that leads to its history, if it has one."""
    sources: dict[int, torch.Tensor] = {}
    for part in parts_of(value):
        tensor = part if isinstance(part, torch.Tensor) else part._token.tensor() if part._token else None
        if tensor is not None and tensor.grad_fn is not None:
            sources[id(part)] = tensor
    if not sources:
        return value, None
    with recording():
        token = _Claim.apply(ref_id, *sources.values())
        aliases = _Deposit.apply(ref_id, [tensor.detach() for tensor in sources.values()], ANCHOR)
    return _substitute(value, dict(zip(sources, aliases, strict=True))), token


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


def share_leaves(value: Any) -> None:
    for part in value.parameters() if isinstance(value, torch.nn.Module) else parts_of(value):
        is_leaf = isinstance(part, torch.Tensor) and part.requires_grad and part.grad_fn is None
        if is_leaf and part not in shared_leaves:
            shared_leaves[part] = True
            part.register_hook(_plain_grad_guard(weakref.ref(part)))  # type: ignore[union-attr]


def _plain_grad_guard(shared: weakref.ref[Any]) -> Callable[[Any], None]:
    """A plain pass with `inputs` skips the calls that lead to a leaf only by way of its RRef."""

    @torch.utils.hooks.unserializable_hook
    def guard(_grad: torch.Tensor | None) -> None:
        leaf = shared()
        if Run.is_running() or leaf is None or not _torch.backward_pass_asks_for(leaf):
            return
        if any(leaf is each for roots in stash.watched() for each in gradients.leaves_under(roots)):
            raise RuntimeError(
                "torch.autograd.grad, or backward with inputs=, would miss what this tensor contributed "
                "through its RRef. Use aiorpc.grad or aiorpc.backward."
            )

    return guard


def requires_grad(value: Any) -> bool:
    return any(isinstance(part, torch.Tensor) and part.requires_grad for part in parts_of(value))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def parts_of(value: Any) -> Iterator[Part]:
    """The tensors and refs in `value`, looking inside lists, tuples, dicts and dataclasses."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor | Linked):
            yield item
        elif type(item) not in _ATOMS and id(item) not in seen:
            seen.add(id(item))
            pending.extend((children_of(item) or {}).values())


def _substitute(value: Any, aliases: dict[int, torch.Tensor]) -> Any:
    """Copies only the containers that lead to a replaced part."""
    done: dict[int, Any] = {}

    def visit(item: Any, recurse: Callable[..., Any]) -> Any:
        if id(item) in aliases:
            alias = aliases[id(item)]
            if isinstance(item, Linked):
                assert item._token is not None
                return item._with_token(Token(item._token.ref_id, tensor=alias))
            return alias
        if id(item) not in done:
            done[id(item)] = item
            children = children_of(item) or {}
            pairs = ((key, child, recurse(child, recurse)) for key, child in children.items())
            if changes := {key: new for key, child, new in pairs if new is not child}:
                done[id(item)] = with_children(item, changes)
        return done[id(item)]

    # Passed to itself: as a closure it would form a cycle that keeps the tensors alive.
    return visit(value, visit)


def has_data(grads: Grads) -> bool:
    """A token's gradient is only a signal, and nothing is lost with it."""
    return any(grad is not None and grad.numel() for grad in grads)


class _Deposit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ref_id: bytes, aliases: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.ref_id = ref_id
        ctx.set_materialize_grads(False)
        return guard_shared_memory(aliases)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if any(grad is not None for grad in grads):
            run = Run.current()
            with run.ledger.lock:
                sums, count = run.ledger.deposits.get(ctx.ref_id, ([None] * len(grads), 0))
                run.ledger.deposits[ctx.ref_id] = (
                    list(map(gradients.add, sums, grads)),
                    count + has_data(grads),
                )
            run.balance[ctx.ref_id] += has_data(grads)
        return None, None, None


class _Claim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ref_id: bytes, *sources: torch.Tensor) -> torch.Tensor:
        ctx.ref_id, ctx.count = ref_id, len(sources)
        ctx.set_materialize_grads(False)
        return empty()

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor | None) -> Any:
        run = Run.current()
        with run.ledger.lock:
            sums, count = run.ledger.deposits.pop(ctx.ref_id, ([None] * ctx.count, 0))
        run.balance[ctx.ref_id] -= count
        return None, *sums


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, aliases: list[torch.Tensor], _anchor: torch.Tensor) -> Any:
        ctx.message = message
        ctx.set_materialize_grads(False)
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if any(grad is not None for grad in grads):
            raise RuntimeError(ctx.message)
        return None, None, None
