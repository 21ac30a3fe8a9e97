"""`torch.distributed.optim.DistributedOptimizer`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from aiorpc.compat import _core, autograd, calls, rpc
from aiorpc.compat.agent import UNSET_TIMEOUT

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer:
    """Runs an `optimizer_class(parameters, *args, **kwargs)` on each owner among `params_rref`."""

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner: dict[rpc.WorkerInfo, list[rpc.RRef[Any]]] = {}
        for rref in params_rref:
            if not isinstance(rref, rpc.RRef):
                raise TypeError(f"params_rref holds a {type(rref).__name__}; wrap a local one in RRef()")
            by_owner.setdefault(rref.owner(), []).append(rref)
        self.remote_optimizers = _call_all(
            _build, {owner: (optimizer_class, rrefs, args, kwargs) for owner, rrefs in by_owner.items()}
        )

    def step(self, context_id: int) -> None:
        """Steps every worker's optimizer with the context's gradients. Steps on one parameter take turns."""
        autograd.check_open(context_id)
        _call_all(_step, {each.owner(): (each, context_id) for each in self.remote_optimizers})


def _build(
    optimizer_class: Callable[..., Any], rrefs: list[rpc.RRef[Any]], args: Any, kwargs: dict[str, Any]
) -> rpc.RRef[Any]:
    optimizer = optimizer_class([rref.local_value() for rref in rrefs], *args, **kwargs)
    _core.note_optimizer(optimizer)
    return rpc.RRef(optimizer)


def _step(rref: rpc.RRef[torch.optim.Optimizer], context_id: int) -> None:
    _core.step(context_id, rref.local_value())


def _call_all(func: Callable[..., Any], arguments: dict[rpc.WorkerInfo, tuple[Any, ...]]) -> list[Any]:
    """Raises only when all have ended, so that no step lands after the caller has moved on."""
    futures = [calls.start(to, UNSET_TIMEOUT, "run", func, *args) for to, args in arguments.items()]
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in futures]
