"""The part of an optimizer that runs where its parameters are."""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from aiorpc import _torch, autograd
from aiorpc._torch import optimizers
from aiorpc._torch.hooks import leaves_with_hooks
from aiorpc.optim import coupling
from aiorpc.optim.settings import Place, Settings, Written, changed_since, fingerprints, settings_of

T = TypeVar("T")

Key = tuple[bytes, int]  # A process and a parameter in it.

_INSTANCE = os.urandom(12)
_listed: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def list_parameters(value: Any) -> list[tuple[Key, tuple[int, ...]]]:
    """The key and shape of a parameter, or of each one of a module."""
    if not isinstance(value, torch.nn.Module | torch.Tensor):
        raise TypeError(f"an optimizer takes parameters and modules, not a {type(value).__name__}")
    parameters = list(value.parameters()) if isinstance(value, torch.nn.Module) else [value]
    if not all(parameter.is_leaf for parameter in parameters):
        raise ValueError("cannot optimize a tensor that is not a leaf")
    _listed.update((id(parameter), parameter) for parameter in parameters)
    process = _INSTANCE + os.getpid().to_bytes(4, "big")
    return [((process, id(parameter)), tuple(parameter.shape)) for parameter in parameters]


def build_shard(near: Any, uses_its_lock: bool, *args: Any) -> Shard:
    """Makes a shard beside `near`: the module whose lock it will use, or any value in the right process."""
    shard = Shard(*args)
    autograd.add_updater(shard, near if uses_its_lock else None)
    return shard


class Shard:
    """A torch optimizer over some parameters, and the followers: ones that only mirror a tied parameter."""

    def __init__(
        self,
        optimizer_class: type[torch.optim.Optimizer],
        defaults: Settings,
        groups: Sequence[tuple[Settings, Sequence[Key]]],
        followers: Sequence[Key],
    ) -> None:
        param_groups = [
            {**settings, "params": [_listed[key[1]] for key in keys]} for settings, keys in groups
        ]
        self._optimizer = optimizer_class(param_groups, **defaults)
        self._own: list[torch.Tensor] = [each for group in param_groups for each in group["params"]]
        self.parameters = [*self._own, *(_listed[key[1]] for key in followers)]
        self._by_id = {id(parameter): parameter for parameter in self.parameters}
        self._watched: tuple[coupling.Setup, int, set[Place]] | None = None

    def read_settings(self) -> tuple[Settings, list[Settings]]:
        """The optimizer's defaults, and each group with those filled in."""
        return self._optimizer.defaults, [settings_of(group) for group in self._optimizer.param_groups]

    def refuse_if_coupled(self, setup: coupling.Setup) -> None:
        coupling.refuse_if_coupled(setup, self.parameters[0].device)

    def watch_switches(self, setup: coupling.Setup, first_group: int) -> None:
        """`setup` has passed. A step will try the class again if a setting has been switched on."""
        self._watched = setup, first_group, set(coupling.switches(setup.groups))

    def _try_switches(self, setup: coupling.Setup, first_group: int, tried: set[Place]) -> None:
        groups, own = setup.groups.copy(), list(map(settings_of, self._optimizer.param_groups))
        groups[first_group : first_group + len(own)] = own
        if not (switches := coupling.switches(groups)) <= tried:
            self.refuse_if_coupled(setup._replace(groups=groups))
            tried |= switches

    def clear_state(self) -> None:
        self._optimizer.state.clear()

    def update_defaults(self, changes: Settings) -> None:
        self._optimizer.defaults.update(changes)

    def step(self, context_id: int = 0, changes: Sequence[Settings] = ()) -> Written | None:
        before = self._apply(changes)
        if self._watched is not None:
            self._try_switches(*self._watched)
        with self._gradients_of(context_id):
            autograd.preserve(
                [parameter for parameter in self._own if parameter.grad is not None], context_id
            )
            optimizers.step(self._optimizer)
        return self._written_since(before)

    def step_unless(
        self, context_id: int, overflows: Sequence[bool], changes: Sequence[Settings] = ()
    ) -> Written | None:
        if not any(overflows):
            return self.step(context_id, changes)
        self._apply(changes)
        return None

    def any_of(self, overflows: Sequence[bool | None]) -> bool:
        if set(overflows) == {None}:
            raise RuntimeError("the optimizer has no gradients to unscale; run backward first")
        return any(overflows)

    def switch_mode(self, mode: str, changes: Sequence[Settings] = ()) -> Written | None:
        """Calls `train` or `eval`, in which a schedule-free optimizer moves the parameters."""
        before = self._apply(changes)
        with autograd.updating():
            if hasattr(self._optimizer, mode):
                autograd.preserve(self._own, 0)
                getattr(self._optimizer, mode)()
        return self._written_since(before)

    def unscale(self, context_id: int, factor: float) -> bool | None:
        """Multiplies the gradients by `factor`. Returns whether any was infinite or NaN, if there are any."""
        with self._gradients_of(context_id):
            grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            if any(grad.dtype is torch.float16 for grad in grads):
                raise ValueError("float16 gradients cannot be unscaled; keep the parameters in float32")
            finite = [_values_of(grad).isfinite().all() for grad in grads]
            for grad in grads:
                grad.mul_(factor)
            return not all(finite) if grads else None

    def zero_grad(self, context_id: int = 0, set_to_none: bool = True) -> None:
        with self._gradients_of(context_id):
            for parameter in self.parameters:
                if set_to_none:
                    _torch.drop_gradient(parameter)
                elif parameter.grad is not None:
                    parameter.grad.zero_()

    def gradient_norms(self, context_id: int, norm_type: float) -> list[torch.Tensor]:
        """The norm of each gradient."""
        with self._gradients_of(context_id):
            grads = [parameter.grad for parameter in self._own if parameter.grad is not None]
            dense = [_values_of(grad) for grad in grads]
            return [torch.linalg.vector_norm(grad, norm_type).cpu() for grad in dense if grad.numel()]

    def total_norm(
        self, norms: Sequence[Sequence[torch.Tensor]], norm_type: float, error_if_nonfinite: bool
    ) -> torch.Tensor:
        each = [norm.cpu() for of_shard in norms for norm in of_shard]
        total = torch.linalg.vector_norm(torch.stack(each), norm_type) if each else torch.tensor(0.0)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"the gradients cannot be clipped, because their norm is {total.item()}")
        return total

    def clip_gradients(self, context_id: int, max_norm: float, total: torch.Tensor) -> torch.Tensor:
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)  # The formula of torch's own clipping.
        with self._gradients_of(context_id):
            for parameter in self._own:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor.to(parameter.device))
        return total

    def state_dict(self, changes: Sequence[Settings] = ()) -> dict[str, Any]:
        """With the groups, and whatever the optimizer or its hooks add."""
        self._apply(changes)
        return copy.deepcopy(self._optimizer.state_dict())

    def hand_state_to(self, take: Callable[[dict[str, Any]], T]) -> T:
        """For one who makes a copy of its own."""
        return take(
            {name: each for name, each in self._optimizer.state_dict().items() if name != "param_groups"}
        )

    def load_saved(self, saved: Callable[[], dict[str, Any]], changes: Sequence[Settings] = ()) -> None:
        """Takes what `hand_state_to` has given."""
        extras = saved()
        self.load_state_dict(extras.pop("state"), extras, changes)

    def load_state_dict(
        self, state: dict[Any, Any], extras: Settings, changes: Sequence[Settings] = ()
    ) -> None:
        param_groups = self._optimizer.state_dict()["param_groups"]
        for at, settings in enumerate(changes):
            param_groups[at] = param_groups[at] | settings
        self._optimizer.load_state_dict(
            copy.deepcopy({**extras, "state": state, "param_groups": param_groups})
        )

    # Tied parameters.

    def refuse_hooks(self, key: Key) -> None:
        if leaves_with_hooks([self._by_id[key[1]]], ()):
            raise ValueError(
                "a tied parameter has a gradient hook, which would see only one copy's part of the gradient. "
                "Remove the hook, or keep the layers that share the parameter in one module on one worker."
            )

    def refuse_unless_equal(self, key: Key, value: torch.Tensor) -> None:
        own = self.read_parameter(key)
        coarser = min(own.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
        if not torch.allclose(own.to(coarser), value.to(own.device, coarser), 0, 0, equal_nan=True):
            raise ValueError(
                "two of these modules were made with one shared parameter, whose copies differ by now. To "
                "tie them anyway, name them in tied=. To keep them apart, make one from a copy.deepcopy()."
            )

    def take_gradient(self, context_id: int, key: Key) -> torch.Tensor | None:
        parameter = self._by_id[key[1]]
        with self._gradients_of(context_id):
            gradient, parameter.grad = parameter.grad, None
        return gradient

    def add_gradient(self, context_id: int, key: Key, gradient: torch.Tensor | None) -> None:
        parameter = self._by_id[key[1]]
        if gradient is not None:
            with self._gradients_of(context_id):
                parameter.grad = autograd.add_to_leaf(parameter, parameter.grad, gradient.to(parameter))

    def read_parameter(self, key: Key) -> torch.Tensor:
        with autograd.updating():
            return self._by_id[key[1]].detach().clone()

    def read_unless_frozen(self, key: Key) -> torch.Tensor | None:
        parameter = self._by_id[key[1]]
        return self.read_parameter(key) if parameter.requires_grad or parameter.grad is not None else None

    def write_parameter(self, context_id: int, key: Key, value: torch.Tensor | None) -> None:
        parameter = self._by_id[key[1]]
        if value is not None:
            with autograd.updating():
                autograd.preserve([parameter], context_id)
                parameter.detach().copy_(value)

    def _apply(self, changes: Sequence[Settings]) -> dict[Place, Any]:
        """Takes the caller's changes. Returns the fingerprints of the settings."""
        for group, settings in zip(self._optimizer.param_groups, changes, strict=False):
            group.update(settings)
        return fingerprints(self._optimizer.param_groups)

    def _written_since(self, before: dict[Place, Any]) -> Written | None:
        groups = self._optimizer.param_groups
        if (now := fingerprints(groups)) == before:
            return None
        return {(at, name): groups[at][name] for at, name in changed_since(before, now)}

    def _gradients_of(self, context_id: int) -> contextlib.AbstractContextManager[None]:
        return autograd.updating(self.parameters, context_id)


def _values_of(grad: torch.Tensor) -> torch.Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad
