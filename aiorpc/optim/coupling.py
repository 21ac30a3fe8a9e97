"""Finds out whether an optimizer class updates each parameter by itself, as a shard has to.

The class takes a few steps on small made-up parameters, whole and then cut as the real ones are. Their
gradients differ widely in size, so whatever comes from all of them together shows in the results.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from aiorpc.optim.settings import Settings, settings_of

Layout = Sequence[dict[int, list[tuple[int, ...]]]]
"""For each shard, the groups that it has, with the shapes of some of its parameters in each."""

_COUPLED = (
    "{} computes a parameter's update from other parameters too, as with a global norm, and each part of a "
    "DistributedOptimizer sees only its own. Put all its parameters in one RemoteModule and give them all to "
    "create(), or give each module an optimizer of its own. To clip, use optimizer.clip_grad_norm_()."
)

_EXPONENTS = (-2, 0, 4)  # Of the gradients' size, in one step after the other.
_LONG = 120  # Steps, for a class that couples only after a warm-up or now and then.
_MAX_SIZES = (6, 256)  # Of a dimension. The second is for a class that cannot step on the first.


def is_torchs_own(optimizer_class: Any) -> bool:
    """Those update each parameter by itself, and do not write to their groups."""
    return getattr(optimizer_class, "__module__", "").startswith("torch.optim.")


class Setup(NamedTuple):
    """An optimizer with several shards."""

    optimizer_class: Any
    defaults: Settings
    groups: list[Settings]
    layout: Layout


def switches(groups: Sequence[Settings]) -> frozenset[tuple[int, str]]:
    """The settings that are on. A class may couple only with some of them."""
    return frozenset(
        (index, name)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name != "lr" and isinstance(value, int | float | str) and value and value != math.inf
    )


def refuse_if_coupled(setup: Setup, device: torch.device) -> None:
    """It passes a class that cannot step on made-up parameters."""
    for max_size in _MAX_SIZES:
        couples = _Trial(setup, device, len(_EXPONENTS), max_size).couples()
        if couples is False and max_size == _MAX_SIZES[0]:
            couples = bool(_Trial(setup._replace(layout=setup.layout[:2]), device, _LONG, max_size).couples())
        if couples:
            raise TypeError(_COUPLED.format(getattr(setup.optimizer_class, "__name__", "the optimizer")))
        if couples is not None:
            return


class _Trial:
    def __init__(self, setup: Setup, device: torch.device, steps: int, max_size: int) -> None:
        self._setup, self._device, self._steps, self._max_size = setup, device, steps, max_size
        self._all = range(len(setup.layout))

    def couples(self) -> bool | None:
        """None if the class raises."""
        train, seeded, everything = self._train, self._train_seeded, self._all
        try:
            whole = train(everything, {})
            if all(_are_close(train([at], {})[at], whole[at]) for at in everything):
                # Does an overflow in one shard hold up another?
                with contextlib.suppress(Exception):
                    return self._steps < _LONG and not _are_close(
                        train(everything, {0: math.inf})[1], whole[1]
                    )
                return False
            if _are_close(train(everything, {}), whole):
                return True
            # It draws random numbers. With the same ones, do one shard's gradients reach another?
            whole = seeded({})
            return _are_close(seeded({}), whole) and not all(
                _are_close(seeded({1 - at: 10})[at], whole[at]) for at in (0, 1)
            )
        except Exception:
            return None

    def _train_seeded(self, factors: dict[int, float]) -> dict[int, list[Any]]:
        device = self._device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            return self._train(self._all, factors)

    def _train(self, chosen: Sequence[int], factors: dict[int, float]) -> dict[int, list[Any]]:
        """For each chosen shard, how its parameters have moved, their state, and their groups' numbers.

        Some shards' gradients are multiplied by `factors`.
        """
        optimizer_class, defaults, groups, layout = self._setup
        shards, device = {at: layout[at] for at in chosen}, self._device
        generators = {at: torch.Generator().manual_seed(at) for at in shards}

        def noise(at: int, shape: Sequence[int]) -> torch.Tensor:
            sizes = [min(size, self._max_size) for size in shape]
            return torch.randn(sizes, generator=generators[at], device="cpu").to(device)

        made = [
            (at, index, torch.nn.Parameter(start.clone()), start)
            for at, own in shards.items()
            for index, shapes in own.items()
            for start in (noise(at, shape) / (10 + 10 * at) for shape in shapes)
        ]
        indices = sorted({index for own in shards.values() for index in own})
        param_groups = [
            {**copy.deepcopy(groups[index]), "params": [each for _, of, each, _ in made if of == index]}
            for index in indices
        ]
        optimizer = optimizer_class(param_groups, **copy.deepcopy(defaults))
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float | int):
                group["lr"] = max(group["lr"], 0.01)  # A warm-up may start from nothing.
        if hasattr(optimizer, "train"):
            optimizer.train()
        found: dict[int, list[Any]] = {at: [] for at in shards}
        for step in range(self._steps):
            for at, _, parameter, start in made:
                if step == _LONG - len(_EXPONENTS):  # Or the earlier moves would hide the last ones.
                    found[at].append(parameter.detach() - start)
                    parameter.detach().copy_(start)
                scale = 10.0 ** _EXPONENTS[(at + step) % len(_EXPONENTS)] * factors.get(at, 1)
                parameter.grad = noise(at, parameter.shape) * scale
            optimizer.step()
        for at, index, parameter, start in made:
            settings = settings_of(param_groups[indices.index(index)])
            kept = *optimizer.state.get(parameter, {}).values(), *settings.values()
            numbers = (each for each in kept if isinstance(each, torch.Tensor | float))
            found[at] += [parameter.detach() - start, *numbers]
        return found


def _are_close(ours: Any, theirs: Any) -> bool:
    try:
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-7, equal_nan=True)
    except AssertionError:
        return False
    return True
