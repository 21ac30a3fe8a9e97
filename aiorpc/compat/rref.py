"""torch's `RRef`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

import aiorpc
from aiorpc.compat import _core, agent, autograd, calls
from aiorpc.compat.agent import UNSET_TIMEOUT, Destination, WorkerInfo
from aiorpc.compat.futures import Future

T = TypeVar("T")


class RRef(_core.Ref, Generic[T]):
    """A reference to a value on some worker. `RRef(value)` makes this worker the owner."""

    _owner: WorkerInfo | None = None
    _methods: frozenset[str] = frozenset()  # Those that the value is known to have.

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._owner = agent.current().me
        self.__handle__ = aiorpc.RRef(value).__handle__

    def __repr__(self) -> str:
        return (
            f"<RRef owned by {self._owner.name if self._owner else _core.owner_name(self) or 'this worker'}>"
        )

    def owner(self) -> WorkerInfo:
        if self._owner is None:
            current, name = agent.current(), _core.owner_name(self)
            self._owner = current.me if name is None else current.worker(name)
        return self._owner

    def owner_name(self) -> str:
        return self.owner().name

    def is_owner(self) -> bool:
        return _core.owner_name(self) is None or self.owner() == agent.current().me

    def confirmed_by_owner(self) -> bool:
        """Whether the owner has made the value."""
        creation = _core.creation_of(self)
        return creation is None or creation.done()

    def local_value(self) -> T:
        """On the owner, the object itself."""
        if not self.is_owner():
            raise RuntimeError(f"the value is on {self.owner_name()}, not on this worker; use to_here()")
        return _core.value_on_owner(self, None)

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Waits for a copy of the value, or on its owner for the value itself."""
        if _core.owner_name(self) is None and agent.active is None:
            return _core.value_on_owner(self, None)
        seconds = agent.current().seconds(timeout)
        return (
            _core.value_on_owner(self, seconds)
            if self.is_owner()
            else _core.as_native(self, seconds).to_here().wait()
        )

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner and return their results."""
        return _Proxy(functools.partial(self._call_sync, timeout))

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner and return futures."""
        return _Proxy(functools.partial(self._call_async, timeout))

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods run on the owner and return RRefs."""
        return _Proxy(functools.partial(self._call_remote, timeout))

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, a scalar. Without a context it is local to the owner."""
        if dist_autograd_ctx_id != -1:
            with autograd.inside(dist_autograd_ctx_id), torch.enable_grad():
                root = _as_root(self.to_here())
            autograd.backward(dist_autograd_ctx_id, [root], retain_graph)
        elif self.is_owner():
            _as_root(self.local_value()).backward(retain_graph=retain_graph)
        else:
            raise RuntimeError("backward() on another worker's value needs dist_autograd_ctx_id")

    def _get_future(self) -> Future[None]:
        """Finishes when the value has been made. Private in torch, but its only way to wait for that."""
        return Future(_core.created(self))

    def _call_sync(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return calls.start(self.owner(), timeout, "run_method", self, name, *args, **kwargs).wait()

    def _call_async(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return Future(calls.start(self.owner(), timeout, "run_method", self, name, *args, **kwargs))

    def _call_remote(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        if name not in self._methods:  # torch reports a wrong name here, not at the result's first use.
            calls.start(self.owner(), timeout, "run", _look_up, self, name).wait()
            self._methods |= {name}
        return create(self.owner(), timeout, "run_method", self, name, *args, **kwargs)


def create(to: Destination, timeout: float, handler: str, /, *args: Any, **kwargs: Any) -> RRef[Any]:
    """Like `calls.start`, but the result stays there."""
    current = agent.current()
    owner = current.worker(to)
    rref: Any = current.client(owner, timeout).remote(handler, *args, **kwargs)
    if error := _core.unsent_error(rref):
        raise error
    rref._owner = owner
    return rref


class _Proxy:
    __slots__ = ("__call",)

    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self.__call, name)


def _look_up(rref: RRef[Any], name: str) -> None:
    getattr(rref.local_value(), name)


def _as_root(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise RuntimeError(f"backward() needs an RRef of a tensor, not of a {type(value).__name__}")
    return value
