"""Keeps torch's own optimizers, clipping and `zero_grad` behind a backward pass that has not been awaited.

They use `.grad` at once. So while such a pass runs, that attribute first waits for it.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from aiorpc._torch import attributes
from aiorpc.autograd import fence, gradients, operations
from aiorpc.concurrency.future import Future, add_listener

T = TypeVar("T")

_lock = threading.RLock()
# For each pass that is filling `.grad`, its roots and, once somebody has asked, the ids of its leaves.
_passes: dict[Future[Any] | None, tuple[Sequence[Any], set[int]]] = {}


def hold_off(future: Future[T], roots: Sequence[Any]) -> Future[T]:
    """For a pass that this task has started, which adds to the `.grad` of the leaves under `roots`."""
    attributes.check_steps(_before_step)
    with _lock:
        _passes[future] = roots, set()
        _GRAD_IN_ORDER.install()
    add_listener(future, _on_done)
    return future


def _on_done(future: Future[Any]) -> None:
    with _lock:
        del _passes[future]
        if not _passes:
            _GRAD_IN_ORDER.remove()


def _wait_for_passes(tensors: Sequence[torch.Tensor], *, or_failed: bool = False) -> None:
    ids = set(map(id, tensors))
    are_leaves = not any(type(each) is torch.Tensor and each.retains_grad for each in tensors)

    def concerns(operation: operations.Operation) -> bool:
        if (found := _passes.get(future := operation.future)) is None:
            is_over = future is None or future.done()
            return (
                or_failed and is_over and operation.kind is operations.BACKWARD and not operation.context_id
            )
        roots, leaves = found
        if not leaves:
            leaves.update(map(id, gradients.leaves_of(roots, gradients.accumulators_under(roots))))
        return not (are_leaves and leaves.isdisjoint(ids))

    fence.wait(concerns)


_GRAD_IN_ORDER = attributes.WatchedGrad(lambda tensor: _wait_for_passes([tensor]))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Covers a pass that has failed already."""
    if not isinstance(optimizer, fence.KeepsOrder):
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        _wait_for_passes(parameters, or_failed=True)
