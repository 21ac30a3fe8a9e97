"""The large values of a split model's `state_dict()`, which stay on their workers until they are used."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import RpcError
from aiorpc.lowlevel import before_closing, connection_of
from aiorpc.nn.splitting import fetching, kept_values
from aiorpc.nn.splitting.stand_ins import StandIn, is_about_shape
from aiorpc.rref import RRef

_pending: weakref.WeakSet[Value] = weakref.WeakSet()


class Value:
    """What a stand-in had at one moment. Tied entries share one."""

    def __init__(self, tensor: StandIn, finish: Callable[[torch.Tensor], torch.Tensor]) -> None:
        store, _, row, _ = tensor.location
        self.ref: RRef[Any] | None = store.with_options(grad=False).remote(kept_values.keep, row)
        self._device, self._finish = tensor.device, finish
        self._here: torch.Tensor | None = None
        _pending.add(self)

    def here(self) -> torch.Tensor:
        if (ref := self.ref) is not None:
            with torch.inference_mode(False):
                values = ref.with_options(grad=False).to_here().wait()
                self._here = self._finish(fetching.kept(values.to(self._device, copy=ref.is_owner())))
            self.ref = None
        assert self._here is not None
        return self._here


class Unfetched(torch.Tensor):
    value: Value

    @staticmethod
    def of(value: Value, like: torch.Tensor) -> Unfetched:
        tensor = insides.without_data(Unfetched, like.shape, like.dtype, like.device, False)
        tensor.value = value
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = insides.name_of_operator(func), kwargs or {}
        if is_about_shape(name):
            with _torch.ignoring_subclasses():
                return func(*args, **kwargs)
        if name == "untyped_storage" and args[0].value.ref is not None:
            return _Storage(args[0])
        if name == "detach":
            return Unfetched.of(args[0].value, args[0])
        for each in trees.leaves((args, kwargs), Unfetched):
            each.fetch()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = trees.replace((args, kwargs or {}), lambda each: each.value.here(), Unfetched)
        return func(*args, **kwargs)

    def fetch(self) -> None:
        """Makes it an ordinary value of a state dict."""
        values = vars(self).pop("value").here().detach()
        insides.become(self, values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.here().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.value.here().__deepcopy__(memo)

    def __aiorpc_by_value__(self) -> Any:
        ref = self.value.ref
        return self.value.here() if ref is None else ref.by_value()


class _Storage:
    """Those that save a model first ask every tensor for this, only to find the tied ones."""

    def __init__(self, tensor: Unfetched) -> None:
        self._tensor, self._value, self.device = tensor, tensor.value, tensor.device

    def data_ptr(self) -> int:
        return id(self._value)

    def nbytes(self) -> int:
        return self._tensor.numel() * self._tensor.element_size()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value.here().untyped_storage(), name)


def _fetch_before_closing(connections: list[Any]) -> Future[None] | None:
    """A state dict outlives its model's workers."""
    values = [each() for each in _pending.data.copy()]  # type: ignore[attr-defined]
    due = [each for each in values if each and (ref := each.ref) and connection_of(ref) in connections]

    def fetch_all() -> None:
        while due:
            try:
                due.pop().here()
            except RpcError:  # Its use will say so.
                continue

    return in_thread(fetch_all) if due else None


before_closing.append(_fetch_before_closing)
