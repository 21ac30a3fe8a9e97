"""Finds out whether an optimizer class updates each parameter by itself, as a shard has to.

The class takes a few steps on small made-up parameters, whole and then cut as the real ones are. Their
gradients differ widely in size, so whatever comes from all of them together shows in the results.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.optim.settings import Settings, settings_of

Layout = Sequence[dict[int, list[tuple[int, ...]]]]
"""For each shard, the groups that it has, with the shapes of some of its parameters in each."""

COUPLED = (
    "{} computes a parameter's update from other parameters too, as with a global norm, and each part of a "
    "DistributedOptimizer sees only its own. Put all its parameters in one RemoteModule and give them all to "
    "create(), or give each module an optimizer of its own. To clip, use optimizer.clip_grad_norm_()."
)

_EXPONENTS = (-2, 0, 4)  # Of the gradients' size, in one step after the other.
_MAX_SIZE = 6  # Of a dimension.


def is_torchs_own(optimizer_class: Any) -> bool:
    """Those update each parameter by itself, and do not write to their groups."""
    return getattr(optimizer_class, "__module__", "").startswith("torch.optim.")


def couples(
    optimizer_class: Any, defaults: Settings, groups: Sequence[Settings], layout: Layout, device: torch.device
) -> bool:
    """False too for a class that cannot step on made-up parameters."""

    def train(shards: Sequence[int], factors: dict[int, float]) -> dict[int, list[Any]]:
        return _train(optimizer_class, defaults, groups, {at: layout[at] for at in shards}, factors, device)

    def seeded(factors: dict[int, float]) -> dict[int, list[Any]]:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            return train(everything, factors)

    everything = range(len(layout))
    try:
        whole = train(everything, {})
        if all(_are_close(train([at], {})[at], whole[at]) for at in everything):
            # Does an overflow in one shard hold up another?
            return not _are_close(train(everything, {0: math.inf})[1], whole[1])
        if _are_close(train(everything, {}), whole):
            return True
        # It draws random numbers. With the same ones, do one shard's gradients reach another?
        whole = seeded({})
        return _are_close(seeded({}), whole) and not all(
            _are_close(seeded({1 - at: 10})[at], whole[at]) for at in (0, 1)
        )
    except Exception:
        return False


def _train(
    optimizer_class: Any,
    defaults: Settings,
    groups: Sequence[Settings],
    shards: dict[int, dict[int, list[tuple[int, ...]]]],
    factors: dict[int, float],
    device: torch.device,
) -> dict[int, list[Any]]:
    """For each shard, how its parameters have moved, their state, and their groups' numbers.

    Some shards' gradients are multiplied by `factors`.
    """
    generators = {at: torch.Generator().manual_seed(at) for at in shards}

    def noise(at: int, shape: Sequence[int]) -> torch.Tensor:
        sizes = [min(size, _MAX_SIZE) for size in shape]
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
    for step in range(len(_EXPONENTS)):
        for at, _, parameter, _ in made:
            scale = 10.0 ** _EXPONENTS[(at + step) % len(_EXPONENTS)] * factors.get(at, 1)
            parameter.grad = noise(at, parameter.shape) * scale
        optimizer.step()
    found: dict[int, list[Any]] = {at: [] for at in shards}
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
