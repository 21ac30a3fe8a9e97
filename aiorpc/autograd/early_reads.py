"""Keeps torch's own optimizers, clipping and `zero_grad` behind a backward pass that has not been awaited.

They use `.grad` at once. So while such a pass runs, that attribute of a parameter first waits for it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from aiorpc.autograd import fence, gradients
from aiorpc.concurrency.future import Future, add_listener

T = TypeVar("T")

_GRAD: Any = torch.Tensor.grad

_lock = threading.RLock()
# For each pass that is filling `.grad`, its roots and, once somebody has asked, the ids of its leaves.
_passes: dict[Future[Any] | None, tuple[Sequence[Any], set[int]]] = {}


def hold_off(future: Future[T], roots: Sequence[Any]) -> Future[T]:
    """For a pass that this task has started, which adds to the `.grad` of the leaves under `roots`."""
    _watch_optimizers()
    with _lock:
        _passes[future] = roots, set()
        torch.nn.Parameter.grad = _GRAD_IN_ORDER  # type: ignore[assignment]
    add_listener(future, _on_done)
    return future


def _on_done(future: Future[Any]) -> None:
    with _lock:
        del _passes[future]
        if not _passes:
            del torch.nn.Parameter.grad


def _wait_for_passes(tensors: Iterable[torch.Tensor], *, or_failed: bool = False) -> None:
    ids = set(map(id, tensors))

    def concerns(operation: fence.Operation) -> bool:
        if (found := _passes.get(future := operation.future)) is None:
            is_over = future is None or future.done()
            return or_failed and is_over and operation.kind is fence.BACKWARD and not operation.context_id
        roots, leaves = found
        if not leaves:
            leaves.update(map(id, gradients.leaves_of(roots, gradients.accumulators_under(roots))))
        return not leaves.isdisjoint(ids)

    fence.wait(concerns)


def _in_order(access: Any) -> Any:
    def wait_and_access(parameter: torch.Tensor, *value: Any) -> Any:
        _wait_for_passes([parameter])
        return access(parameter, *value)

    return wait_and_access


_GRAD_IN_ORDER = property(*map(_in_order, (_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__)))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Covers leaves that are no parameters, and a pass that has failed already."""
    if not isinstance(optimizer, fence.KeepsOrder):
        _wait_for_passes(
            (each for group in optimizer.param_groups for each in group["params"]), or_failed=True
        )


_watch_optimizers = functools.cache(functools.partial(register_optimizer_step_pre_hook, _before_step))
