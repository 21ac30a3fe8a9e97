"""Keeps a task from using parameters of this process while an update that it has started is yet to come."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc._torch import attributes
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.order import fence

HERE = b"this process"  # Among the workers of an `Extent`.

_Tensor: Any = torch.Tensor
_ON_GRADIENTS = (_Tensor.grad.__get__, _Tensor.grad.__set__)
_ON_NO_VALUES = (
    *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "requires_grad")),
    *(_Tensor.size, _Tensor.dim, _Tensor.numel),
)

_lock = threading.RLock()
_updates: Counter[int] = Counter()  # By the id of a parameter.


def guard(parameters: Sequence[torch.Tensor], update: Future[Any]) -> None:
    """Until `update` is done, a use of the parameters waits for it, or raises where it cannot."""

    def lift(_: object) -> None:
        with _lock:
            for each in parameters:
                _updates[id(each)] -= 1
                if not _updates[id(each)]:
                    del _updates[id(each)]
                    each.__class__ = type(each).__mro__[1]

    with _lock:
        for each in parameters:
            _updates[id(each)] += 1
            if _updates[id(each)] == 1:
                each.__class__ = attributes.watched_class(type(each), _wait_for_updates)
    add_listener(update, lift)


def _wait_for_updates(func: Any) -> None:
    if func not in _ON_NO_VALUES:
        waits_for_all = func in _ON_GRADIENTS
        fence.wait(lambda each: HERE in each.extent.workers and (waits_for_all or each.kind.changes_weights))
