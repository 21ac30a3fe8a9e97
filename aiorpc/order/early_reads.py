"""Keeps torch's own optimizers, clipping and `zero_grad` behind a backward pass that has not been awaited.

They use `.grad` at once. So while such a pass runs, that attribute first waits for it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from aiorpc._torch import attributes, patches
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.order import fence, operations

T = TypeVar("T")

FindLeaves = Callable[[], Iterable[torch.Tensor]]

_lock = threading.RLock()
# For each pass that is filling `.grad`, how to find its leaves and, once somebody has asked, their ids.
_passes: dict[Future[Any] | None, tuple[FindLeaves, set[int]]] = {}


def hold_off(future: Future[T], find_leaves: FindLeaves) -> Future[T]:
    """Makes this task wait for the pass `future` before it uses the `.grad` of one of the pass's leaves."""
    patches.check_steps(_before_step)
    with _lock:
        _passes[future] = find_leaves, set()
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
        find_leaves, leaves = found
        if not leaves:
            leaves.update(map(id, find_leaves()))
        return not (are_leaves and leaves.isdisjoint(ids))

    fence.wait(concerns)


_GRAD_IN_ORDER = attributes.WatchedGrad(lambda tensor: _wait_for_passes([tensor]))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Makes the step of a torch optimizer wait for its pass, or raise if that has failed unseen."""
    if not isinstance(optimizer, fence.KeepsOrder):
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        _wait_for_passes(parameters, or_failed=True)
