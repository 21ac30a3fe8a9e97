"""Stops an activation checkpoint from recomputing with other weights than its forward saw."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from aiorpc import _torch

RECOMPUTED = (
    "an optimizer step changed the parameters between this forward and its backward, so activation "
    "checkpointing would recompute with other weights. Step after the backward, or do not checkpoint here."
)

_lock = threading.Lock()
_pending: weakref.WeakSet[Weights] = weakref.WeakSet()


class Weights:
    """Notes the parameters that have been updated since a checkpoint's forward began."""

    def __init__(self) -> None:
        self.updated: dict[int, torch.Tensor] = {}
        with _lock:
            _pending.add(self)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around the recomputation, which raises if it uses one of them."""
        known = list(self.updated.values())
        try:
            with _Refusing(known) if known else contextlib.nullcontext():
                yield
        finally:
            if len(self.updated) > len(known):  # While it was waiting on a call.
                raise RuntimeError(RECOMPUTED)


def for_recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Call it as the forward begins."""
    return functools.partial(_recompute, Weights(), function)


def _recompute(weights: Weights, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with weights.unchanged():
        return function(*args, **kwargs)


def note_update(parameters: Sequence[torch.Tensor]) -> None:
    with _lock:
        for weights in _pending:
            weights.updated.update(zip(map(id, parameters), parameters, strict=True))


def storage_of(tensor: torch.Tensor | None) -> int | None:
    try:
        return None if tensor is None else _torch.storage_id(tensor)
    except RuntimeError:  # Sparse tensors have none.
        return None


class _Refusing(torch.overrides.TorchFunctionMode):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_of, parameters)) - {None}

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            with _torch.ignoring_subclasses():
                for each in _torch.leaves_of((args, kwargs)):
                    if isinstance(each, torch.Tensor) and storage_of(each) in self._storages:
                        raise RuntimeError(RECOMPUTED)
        return func(*args, **(kwargs or {}))
