"""Loss scaling, for training in float16."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from aiorpc.autograd import Context, id_of_context
from aiorpc.concurrency.future import Future, finished, has_failed
from aiorpc.nn import batches
from aiorpc.optim.optimizer import DistributedOptimizer, Overflows, step_unless, unscale
from aiorpc.order import fence


class GradScaler:
    """`torch.amp.GradScaler` for a `DistributedOptimizer`: an overflow anywhere skips the step everywhere.

    `device` is ignored, since the gradients are unscaled wherever they are.
    """

    # The overflows of each `update` that has been put off, because they were not known yet.
    _updates: tuple[list[Future[bool]], ...] = ()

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
        # Since the last update.
        self._overflows: dict[DistributedOptimizer, Overflows] = {}
        self._stepped: set[DistributedOptimizer] = set()
        self._contexts: dict[DistributedOptimizer, int] = {}  # In which each was unscaled.

    def __getstate__(self) -> dict[str, Any]:
        """A copy can scale a loss on a worker."""
        self._updated()
        return vars(self) | {"_overflows": {}, "_stepped": set(), "_contexts": {}}

    def _updated(self) -> dict[str, Any]:
        """The state after all updates so far, for which it may have to wait."""
        while self._updates:
            fence.wait_for(self._updates[0])
            overflows, self._updates = self._updates[0], self._updates[1:]
            if not any(map(has_failed, overflows)):  # Or the step has failed too, and says why.
                _update(self._state, any(each.value() for each in overflows))
        return self._state

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or those in a container, by the scale."""
        if not self._enabled:
            return outputs
        scale = torch.tensor(self._updated()["scale"], dtype=torch.float32, device="cpu")
        return batches.map_tensors(lambda output: output * scale, outputs)

    def unscale_(self, optimizer: DistributedOptimizer, context: Context | None = None) -> Future[None]:
        """Divides the gradients by the scale, so that they can be clipped. It need not be awaited."""
        _check(optimizer)
        if not self._enabled:
            return finished(None)
        if optimizer in self._overflows and not self._forget_if_failed(optimizer):
            raise RuntimeError("the optimizer's gradients have been unscaled since the last update()")
        self._overflows[optimizer], unscaled = unscale(optimizer, self._inverse(), context)
        self._contexts[optimizer] = id_of_context(context)
        return unscaled

    def step(self, optimizer: DistributedOptimizer, context: Context | None = None) -> Future[None]:
        """Steps unless a gradient is infinite or NaN."""
        _check(optimizer)
        if not self._enabled:
            return optimizer.step(context)
        if optimizer in self._stepped and not self._forget_if_failed(optimizer):
            raise RuntimeError("step() has already been called since the last update()")
        if optimizer not in self._overflows:
            self.unscale_(optimizer, context)
        elif self._contexts[optimizer] != id_of_context(context):
            raise RuntimeError("unscale_() was for other gradients; give it the same context as step()")
        self._stepped.add(optimizer)
        return step_unless(optimizer, self._overflows[optimizer].of_shards, context)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Lowers the scale after an overflow, and raises it after `growth_interval` steps without one."""
        if not self._enabled:
            return
        overflows = [overall for _, overall in self._overflows.values()]
        self._overflows, self._stepped, self._contexts = {}, set(), {}
        if new_scale is not None:
            self._updated()["scale"] = _single(new_scale)
        elif not overflows:
            raise RuntimeError("update() needs a step() or an unscale_() before it")
        else:
            self._updates += (overflows,)
            if all(each.done() for update in self._updates for each in update):
                self._updated()

    def _forget_if_failed(self, optimizer: DistributedOptimizer) -> bool:
        """In one process, a backward pass that fails would have raised before the scaler was used."""
        if not has_failed(self._overflows[optimizer].overall):
            return False
        del self._overflows[optimizer]
        self._stepped.discard(optimizer)
        return True

    def _inverse(self) -> float:
        return _single(1 / self._updated()["scale"]) if self._updated()["scale"] else math.inf

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._updated()["scale"] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._updated()["growth_factor"]

    def set_growth_factor(self, new_factor: float) -> None:
        self._updated()["growth_factor"] = new_factor

    def get_backoff_factor(self) -> float:
        return self._updated()["backoff_factor"]

    def set_backoff_factor(self, new_factor: float) -> None:
        self._updated()["backoff_factor"] = new_factor

    def get_growth_interval(self) -> int:
        return self._updated()["growth_interval"]

    def set_growth_interval(self, new_interval: int) -> None:
        self._updated()["growth_interval"] = new_interval

    def state_dict(self) -> dict[str, Any]:
        """In the format of torch's scaler."""
        return dict(self._updated()) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled:
            if not state_dict:
                raise RuntimeError("the state dict is empty, as that of a disabled scaler is")
            self._state = {name: state_dict[name] for name in self._state}
            self._updates, self._overflows, self._stepped, self._contexts = (), {}, set(), {}


def _update(state: dict[str, Any], has_overflowed: bool) -> None:
    if has_overflowed:
        state.update(scale=_single(state["scale"] * state["backoff_factor"]), _growth_tracker=0)
    elif state["_growth_tracker"] + 1 != state["growth_interval"]:
        state["_growth_tracker"] += 1
    else:
        grown = _single(state["scale"] * state["growth_factor"])
        state.update(scale=grown if math.isfinite(grown) else state["scale"], _growth_tracker=0)


def _single(value: float | torch.Tensor) -> float:
    """torch keeps the scale in float32, so every change of it rounds."""
    return torch.tensor(float(value), dtype=torch.float32, device="cpu").item()


def _check(optimizer: object) -> None:
    if not isinstance(optimizer, DistributedOptimizer):
        raise TypeError(f"expected a DistributedOptimizer, not {type(optimizer).__name__}")
