"""The settings of `init_rpc`."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Iterable, Mapping

import torch

from aiorpc.compat.rpc import constants

Device = int | str | torch.device


class BackendType(enum.Enum):
    """There is one backend, and it keeps torch's name."""

    TENSORPIPE = enum.auto()


class RpcBackendOptions:
    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        self.rpc_timeout = check_timeout(rpc_timeout)
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """`devices`, `_transports` and `_channels` are accepted and have no effect."""

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Device, Device]] | None = None,
        devices: Iterable[Device] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        if type(num_worker_threads) is not int:
            raise TypeError(f"num_worker_threads is an int, not {num_worker_threads!r}")
        if num_worker_threads < 1:
            raise RuntimeError(f"num_worker_threads must be positive, not {num_worker_threads}")
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())
        self._transports, self._channels = _transports, _channels

    def set_device_map(self, to: str, device_map: Mapping[Device, Device]) -> None:
        """Adds to the map from this worker's devices to `to`'s. Results come back by its inverse."""
        merged = dict(self.device_maps.get(to, {}))
        for pair in device_map.items():
            ours, theirs = map(_device, pair)
            if merged.setdefault(ours, theirs) != theirs or list(merged.values()).count(theirs) > 1:
                raise ValueError(f"a device map is one to one, so {ours} cannot go to {theirs} on {to}")
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[Device]) -> None:
        parsed = [_device(each) for each in devices]
        if any(each.type != "cuda" for each in parsed):
            raise ValueError(f"devices must be CUDA devices, not {parsed}")
        self.devices = parsed


def check_timeout(seconds: float) -> float:
    if not isinstance(seconds, numbers.Real):
        raise TypeError(f"rpc_timeout is a number of seconds, not {seconds!r}")
    if not float(seconds) >= 0:
        raise RuntimeError(f"rpc_timeout cannot be {seconds}; 0 means none")
    return float(seconds)


def _device(device: Device) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
