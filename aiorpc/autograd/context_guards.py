"""Keeps torch's own tools, which know only `.grad`, from passing a context's gradients by."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import patches
from aiorpc.autograd import gradients
from aiorpc.order import fence

# Whether a context has ended with nothing having used what `tensor.backward()` put there.
has_lost_pass: contextvars.ContextVar[bool] = contextvars.ContextVar("aiorpc.has_lost_pass", default=False)

_filled_in = WeakIdKeyDictionary()  # For a leaf, the contexts whose gradients are in its `.grad`.


def _refuse(tool: str, fix: str, parameters: Iterable[torch.Tensor]) -> None:
    if (apart := gradients.of_native_context()) is None:
        return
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
    if gradients.ambient_context.get():
        if not is_ours:
            _refuse(f"this {type(optimizer).__name__}", "a DistributedOptimizer", _parameters_of(optimizer))
    elif has_lost_pass.get() and (is_ours or all(each.grad is None for each in _parameters_of(optimizer))):
        has_lost_pass.set(False)
        raise RuntimeError("the gradients have ended with their gradient context; step inside its block")


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _zero_grad(module: torch.nn.Module, set_to_none: bool = True) -> None:
    if (apart := gradients.of_native_context()) is not None:
        fence.wait()
        for each in module.parameters():
            if (grad := apart.take(each)) is not None and not set_to_none:
                apart.set(each, torch.zeros_like(grad))


def watch() -> None:
    """Call it where a native context is entered."""
    patches.watch_steps(_check_step)
    patches.watch_zero_grad(_zero_grad)
    patches.watch_clipping(_check_clipping)


_check_clipping = functools.partial(_refuse, "clip_grad_norm_", "that of a DistributedOptimizer")


def note_plain_backward(context_id: int, leaves: Sequence[torch.Tensor]) -> None:
    """Before a backward that involves no call fills their `.grad`, though it runs in a context."""
    for leaf in leaves:
        earlier = _filled_in.get(leaf, frozenset()) if leaf.grad is not None else frozenset()
        _filled_in[leaf] = earlier | {context_id}


def collect_from_grad(context_id: int, leaves: Sequence[torch.Tensor]) -> None:
    """Moves into the context what such passes have left in `.grad`."""
    noted = {leaf: _filled_in.get(leaf, ()) for leaf in leaves} if _filled_in else {}
    due = [leaf for leaf, contexts in noted.items() if context_id in contexts and leaf.grad is not None]
    if any(len(noted[leaf]) > 1 for leaf in due):
        raise RuntimeError(
            "tensor.backward() has mixed the gradients of several contexts in .grad; use aiorpc.backward"
        )
    for leaf in due:
        found, leaf.grad = {leaf: leaf.grad}, None
        gradients.of_context(context_id).absorb(found)
        del _filled_in[leaf]
