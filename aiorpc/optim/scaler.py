"""Loss scaling, for training in float16."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from aiorpc.autograd import contexts
from aiorpc.concurrency.future import Future, finished
from aiorpc.concurrency.gathering import all_done
from aiorpc.nn import batches
from aiorpc.optim.optimizer import DistributedOptimizer, step_unless, unscale


class GradScaler:
    """`torch.amp.GradScaler` for a `DistributedOptimizer`: an overflow anywhere skips the step everywhere.

    `device` is ignored, since the gradients are unscaled wherever they are.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and not 0 < backoff_factor < 1 < growth_factor:
            raise ValueError("the growth factor must be above 1, and the backoff factor between 0 and 1")
        self._enabled = enabled
        self._state: dict[str, Any] = {
            "scale": _single(init_scale),
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "_growth_tracker": 0,
        }
        # Since the last update, for each optimizer: whether each shard overflowed, and whether any did.
        self._overflows: dict[DistributedOptimizer, tuple[list[Any], Future[bool]]] = {}
        self._stepped: set[DistributedOptimizer] = set()
        self._contexts: dict[DistributedOptimizer, int] = {}  # In which each was unscaled.

    def __getstate__(self) -> dict[str, Any]:
        """A copy can scale a loss on a worker."""
        return vars(self) | {"_overflows": {}, "_stepped": set(), "_contexts": {}}

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or those in a container, by the scale."""
        if not self._enabled:
            return outputs
        scale = torch.tensor(self._state["scale"], dtype=torch.float32, device="cpu")
        return batches.map_tensors(lambda output: output * scale, outputs)

    def unscale_(
        self, optimizer: DistributedOptimizer, context: contexts.Context | None = None
    ) -> Future[None]:
        """Divides the gradients by the scale, so that they can be clipped. It need not be awaited."""
        _check(optimizer)
        if not self._enabled:
            return finished(None)
        if optimizer in self._overflows:
            raise RuntimeError("the optimizer's gradients have been unscaled since the last update()")
        self._overflows[optimizer] = unscale(optimizer, self._inverse(), context)
        self._contexts[optimizer] = contexts.id_of(context)
        return all_done([self._overflows[optimizer][1]])

    def step(self, optimizer: DistributedOptimizer, context: contexts.Context | None = None) -> Future[None]:
        """Steps unless a gradient is infinite or NaN. Await it before `update`."""
        _check(optimizer)
        if not self._enabled:
            return optimizer.step(context)
        if optimizer in self._stepped:
            raise RuntimeError("step() has already been called since the last update()")
        if optimizer not in self._overflows:
            self._overflows[optimizer] = unscale(optimizer, self._inverse(), context)
        elif self._contexts[optimizer] != contexts.id_of(context):
            raise RuntimeError("unscale_() was for other gradients; give it the same context as step()")
        self._stepped.add(optimizer)
        of_shards, overall = self._overflows[optimizer]
        return all_done([overall, step_unless(optimizer, of_shards, context)])

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Lowers the scale after an overflow, and raises it after `growth_interval` steps without one."""
        if not self._enabled:
            return
        state, overflows = self._state, [overall for _, overall in self._overflows.values()]
        if not all(each.done() for each in overflows):
            raise RuntimeError("await the scaler's step() before update()")
        self._overflows, self._stepped, self._contexts = {}, set(), {}
        if new_scale is not None:
            state["scale"] = _single(new_scale)
        elif not overflows:
            raise RuntimeError("update() needs a step() or an unscale_() before it")
        elif any(each.value() for each in overflows):
            state.update(scale=_single(state["scale"] * state["backoff_factor"]), _growth_tracker=0)
        elif state["_growth_tracker"] + 1 != state["growth_interval"]:
            state["_growth_tracker"] += 1
        else:
            grown = _single(state["scale"] * state["growth_factor"])
            state.update(scale=grown if math.isfinite(grown) else state["scale"], _growth_tracker=0)

    def _inverse(self) -> float:
        return _single(1 / self._state["scale"]) if self._state["scale"] else math.inf

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._state["scale"] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._state["growth_factor"]

    def set_growth_factor(self, new_factor: float) -> None:
        self._state["growth_factor"] = new_factor

    def get_backoff_factor(self) -> float:
        return self._state["backoff_factor"]

    def set_backoff_factor(self, new_factor: float) -> None:
        self._state["backoff_factor"] = new_factor

    def get_growth_interval(self) -> int:
        return self._state["growth_interval"]

    def set_growth_interval(self, new_interval: int) -> None:
        self._state["growth_interval"] = new_interval

    def state_dict(self) -> dict[str, Any]:
        """In the format of torch's scaler."""
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled:
            if not state_dict:
                raise RuntimeError("the state dict is empty, as that of a disabled scaler is")
            self._state = {name: state_dict[name] for name in self._state}


def _single(value: float | torch.Tensor) -> float:
    """torch keeps the scale in float32, so every change of it rounds."""
    return torch.tensor(float(value), dtype=torch.float32, device="cpu").item()


def _check(optimizer: object) -> None:
    if not isinstance(optimizer, DistributedOptimizer):
        raise TypeError(f"expected a DistributedOptimizer, not {type(optimizer).__name__}")
