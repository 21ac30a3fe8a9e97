"""Gradient contexts, which keep a trainer's gradients apart from `.grad`, and so from other trainers'."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import patches
from aiorpc.autograd import isolation, leaves
from aiorpc.autograd.passes import (
    FIRST_NATIVE_CONTEXT,
    ambient_context,
    context_holds,
    gradients_of,
    watch_plain_passes,
)
from aiorpc.order import fence
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.outgoing import Call

# Whether a context has ended with nothing having used what `tensor.backward()` put there.
has_lost_pass: contextvars.ContextVar[bool] = contextvars.ContextVar("aiorpc.has_lost_pass", default=False)

_filled_in = WeakIdKeyDictionary()  # For a leaf, the contexts whose gradients are in its `.grad`.


def own_id() -> int:
    """The id of the context that this task is in, or 0. Only its opener can keep gradients in it."""
    context_id = ambient_context.get()
    if context_id and context_id not in context_holds:
        raise RuntimeError(
            "this task is in a gradient context that has ended, or that belongs to the handler's caller. "
            "Open one here with aiorpc.autograd.context()."
        )
    return context_id


def native_id() -> int:
    """The id of the context that this task or handler runs in, unless that is compat's."""
    context_id = ambient_context.get()
    return context_id if context_id >= FIRST_NATIVE_CONTEXT else 0


def enter(call: Call) -> None:
    call.scope["context"] = ambient_context.get()


class InContext(HandlerHook):
    def __init__(self, context_id: int) -> None:
        self._context_id = context_id
        if context_id >= FIRST_NATIVE_CONTEXT:
            guard_torch()

    def enter(self) -> None:
        ambient_context.set(self._context_id)


# For optimizers.

before_updates: list[Callable[[Sequence[torch.Tensor]], None]] = []


def holds_of(context_id: int) -> list[object]:
    """What keeps an open context's gradients alive, here and on the workers. More may be added."""
    return context_holds.get(context_id, [])


def preserve(parameters: Sequence[torch.Tensor], context_id: int) -> None:
    """Before a step in that context, gives the graphs that await their backward the values of now."""
    for tell in before_updates:
        tell(parameters)
    others = (
        [gradients_of(each) for each in list(context_holds) if each != context_id] if context_holds else ()
    )
    isolation.preserve(parameters, others)


def updating(
    parameters: Sequence[torch.Tensor] = (), context_id: int = 0
) -> contextlib.AbstractContextManager[None]:
    """For the block, which no pass interrupts, the parameters' gradients in that context are in `.grad`."""
    return _swapping_in(parameters, context_id) if context_id else isolation.updating()


@contextlib.contextmanager
def _swapping_in(parameters: Sequence[torch.Tensor], context_id: int) -> Iterator[None]:
    with isolation.updating():
        apart = gradients_of(context_id)
        if _filled_in:
            _collect_from_grad(context_id, parameters)
        leaves.swap(grads := {each: apart.take(each) for each in dict.fromkeys(parameters)})
        try:
            yield
        finally:
            leaves.swap(grads)
            for parameter, gradient in grads.items():
                apart.set(parameter, gradient)


def note_plain_backward(context_id: int, filled: Sequence[torch.Tensor]) -> None:
    """Notes the leaves whose `.grad` a backward without calls is about to fill, though in a context."""
    for leaf in filled:
        earlier = _filled_in.get(leaf, frozenset()) if leaf.grad is not None else frozenset()
        # All that have ended count as one.
        _filled_in[leaf] = frozenset(each if each in context_holds else 0 for each in earlier) | {context_id}


def _collect_from_grad(context_id: int, parameters: Sequence[torch.Tensor]) -> None:
    """Moves into the context what such passes have left in `.grad`."""
    noted = {leaf: _filled_in.get(leaf, ()) for leaf in parameters}
    due = [leaf for leaf, contexts in noted.items() if context_id in contexts and leaf.grad is not None]
    if any(len(noted[leaf]) > 1 for leaf in due):
        raise RuntimeError(
            "tensor.backward() has mixed the gradients of several contexts in .grad; use aiorpc.backward"
        )
    for leaf in due:
        found, leaf.grad = {leaf: leaf.grad}, None
        gradients_of(context_id).absorb(found)
        del _filled_in[leaf]


# torch's own tools know only `.grad`, and must not pass a context's gradients by.


@functools.cache
def guard_torch() -> None:
    watch_plain_passes()
    patches.watch_steps(_check_step)
    patches.watch_zero_grad(_zero_grad)
    patches.watch_clipping(functools.partial(_refuse, "clip_grad_norm_", "that of a DistributedOptimizer"))


def _refuse(tool: str, fix: str, parameters: Iterable[torch.Tensor]) -> None:
    if not (context_id := native_id()):
        return
    apart = gradients_of(context_id)
    for each in parameters:
        # Whoever has read the gradients may have copied them to `.grad`.
        if apart.get(each) is not None and (each.grad is None or not apart.was_read):
            raise RuntimeError(
                f"{tool} reads .grad, but the gradients are in the gradient context. Use {fix}, or leave the "
                "context out."
            )


def _check_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Also after the step, whose closure may have run the pass."""
    is_ours = isinstance(optimizer, fence.KeepsOrder)
    if ambient_context.get():
        if not is_ours:
            _refuse(f"this {type(optimizer).__name__}", "a DistributedOptimizer", _parameters_of(optimizer))
    elif has_lost_pass.get() and (is_ours or all(each.grad is None for each in _parameters_of(optimizer))):
        has_lost_pass.set(False)
        raise RuntimeError("the gradients have ended with their gradient context; step inside its block")


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _zero_grad(module: torch.nn.Module, set_to_none: bool = True) -> None:
    if context_id := native_id():
        apart = gradients_of(context_id)
        fence.wait()
        for each in module.parameters():
            if (grad := apart.take(each)) is not None and not set_to_none:
                apart.set(each, torch.zeros_like(grad))
