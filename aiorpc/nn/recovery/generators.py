"""The states of a process's default random generators."""

from __future__ import annotations

import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from aiorpc import _torch
from aiorpc._torch import generators


class Generators(NamedTuple):
    of_cpu: torch.Tensor
    of_devices: dict[str, torch.Tensor]
    of_python: Any
    of_numpy: Any

    @staticmethod
    def read(devices: set[str]) -> Generators:
        """Those of these devices, and of the current one if it is in use."""
        wanted = {*map(torch.device, devices), _torch.current_device_if_started() or _torch.CPU} - {
            _torch.CPU
        }
        with generators.lock:
            of_devices = {str(each): generators.read(each) for each in wanted if generators.exists(each)}
            return Generators(
                generators.read(_torch.CPU), of_devices, random.getstate(), np.random.get_state()
            )

    @staticmethod
    def mark() -> bytes:
        """Differs after a draw."""
        now = Generators.read(set())
        states = [each.numpy() for each in (now.of_cpu, *now.of_devices.values())]
        return pickle.dumps((states, hash(now.of_python), now.of_numpy))

    def write(self, onto: str | None = None) -> None:
        """`onto` takes the place of the devices."""
        with generators.lock:
            generators.write(_torch.CPU, self.of_cpu.clone())
            for name, state in self.of_devices.items() if onto != "cpu" else ():
                generators.write(torch.device(onto or name), state.clone())
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
