"""`torch.distributed.optim.DistributedOptimizer`."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from aiorpc.compat import _core, autograd, calls, handlers, rpc
from aiorpc.compat.agent import UNSET_TIMEOUT

__all__ = ["DistributedOptimizer"]

_parameters_of: weakref.WeakKeyDictionary[Any, set[torch.Tensor]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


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
            "run",
            {owner: (_build, optimizer_class, rrefs, args, kwargs) for owner, rrefs in by_owner.items()},
        )
        autograd.on_overlap[self] = DistributedOptimizer._share

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another trainer has been given it."""
        vars(self).update(state)
        autograd.on_next_context[self] = DistributedOptimizer._share

    def _share(self) -> None:
        with contextlib.suppress(Exception):  # A step will report it.
            self._call_each("run", _share)

    def _call_each(self, handler: str, *args: Any) -> None:
        with torch.no_grad():  # So that nothing is recorded.
            _call_all(handler, {each.owner(): (*args, each) for each in self.remote_optimizers})

    def step(self, context_id: int) -> None:
        """Steps every worker's optimizer with the context's gradients. Steps on one parameter take turns."""
        with autograd.inside(context_id):
            self._call_each("step_optimizer")


def _build(
    optimizer_class: Callable[..., Any], rrefs: list[rpc.RRef[Any]], args: Any, kwargs: dict[str, Any]
) -> rpc.RRef[Any]:
    parameters = [rref.local_value() for rref in rrefs]
    optimizer = optimizer_class(parameters, *args, **kwargs)
    with _lock:
        own = set(parameters)
        if any(not own.isdisjoint(others) for others in _parameters_of.values()):
            _core.expect_other_trainers(optimizer)
        _parameters_of[optimizer] = own
    return rpc.RRef(optimizer)


def _share(rref: rpc.RRef[torch.optim.Optimizer]) -> None:
    _core.expect_other_trainers(rref.local_value())


@handlers.service.expose(grad=True)
def step_optimizer(rref: rpc.RRef[torch.optim.Optimizer]) -> None:
    """Takes its context from the request, so that every step has the same payload."""
    _core.detach_handler()
    _core.step(rref.local_value(), _core.ambient_context.get())


def _call_all(handler: str, arguments: dict[rpc.WorkerInfo, tuple[Any, ...]]) -> list[Any]:
    """Raises only when all have ended, so that no step lands after the caller has moved on."""
    futures = [calls.start(to, UNSET_TIMEOUT, handler, *args) for to, args in arguments.items()]
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in futures]
