"""`torch.distributed.nn.RemoteModule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from aiorpc.compat import agent, rpc

__all__ = ["RemoteModule"]

# On the handle, these would quietly act on nothing.
_UNSUPPORTED = """
    add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu load_state_dict
    modules named_buffers named_children named_modules named_parameters parameters register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_parameter requires_grad_
    share_memory state_dict to type xpu zero_grad
"""


class RemoteModule(torch.nn.Module):
    """A handle on `module_cls(*args, **kwargs)`, which is built on `remote_device`.

    That is "worker", "worker/device" or "rank:1/device". The handle can be sent to other workers.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parse(remote_device)
        self.module_rref = rpc.remote(self.on, _build, (module_cls, args or (), kwargs or {}, self.device))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.RRef[Any]) -> RemoteModule:
        """A handle on a module that exists."""
        return _handle(RemoteModule, *_parse(remote_device), module_rref)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={self.on!r}, device={self.device!r})"

    def __reduce__(self) -> Any:
        return _handle, (type(self), self.on, self.device, self.module_rref)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return rpc.rpc_sync(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        return rpc.rpc_async(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[torch.nn.Parameter]]:
        """For a `DistributedOptimizer`."""
        return rpc.rpc_sync(self.module_rref.owner(), _parameters, (self.module_rref, recurse))

    def get_module_rref(self) -> rpc.RRef[torch.nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> RemoteModule:
        rpc.rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def _request(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self.module_rref, self.device, args, kwargs


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise ValueError(f"a RemoteModule has no {name}(); use remote_parameters() or get_module_rref()")

    return refuse


for _name in _UNSUPPORTED.split():
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str | int, str]:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device is a string such as 'trainer/cpu', not {remote_device!r}")
    worker, slash, device = remote_device.partition("/")
    if not worker or "/" in device:
        raise ValueError(
            f"remote_device is 'worker', 'worker/device' or 'rank:1/device', not {remote_device!r}"
        )
    rank = worker.removeprefix("rank:")
    on = int(rank) if rank != worker and rank.isdecimal() else worker
    device = str(torch.device(device if slash else "cpu"))
    agent.current().worker(on)
    return on, device


def _handle(cls: type[RemoteModule], on: str | int, device: str, module_rref: rpc.RRef[Any]) -> RemoteModule:
    handle = cls.__new__(cls)
    torch.nn.Module.__init__(handle)
    handle.on, handle.device, handle.module_rref = on, device, module_rref
    return handle


def _build(module_cls: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: str) -> torch.nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"module_cls must give a torch.nn.Module, not a {type(module).__name__}")
    return module.to(device)


def _forward(module_rref: rpc.RRef[Any], device: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def moved(value: Any) -> Any:
        return value.to(device) if device != "cpu" and isinstance(value, torch.Tensor) else value

    return module_rref.local_value()(*map(moved, args), **{key: moved(each) for key, each in kwargs.items()})


def _parameters(module_rref: rpc.RRef[Any], recurse: bool) -> list[rpc.RRef[Any]]:
    return [rpc.RRef(parameter) for parameter in module_rref.local_value().parameters(recurse)]


def _train(module_rref: rpc.RRef[Any], mode: bool) -> None:
    module_rref.local_value().train(mode)
