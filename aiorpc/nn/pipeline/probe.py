"""Measures what two microbatches count for in `loss_fn`, by running it on each and on both together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from aiorpc import _torch
from aiorpc._torch import generators
from aiorpc.nn import batches
from aiorpc.nn.splitting.snapshots import Snapshot

COUPLED = (
    "loss_fn is neither a mean nor a sum over the batch's rows, so microbatches would give other gradients "
    "than the whole batch. Call the pipeline, and apply the loss function to its output."
)


class Sample(NamedTuple):
    """The arguments of `loss_fn` for one microbatch."""

    arguments: tuple[Any, Any]
    rows: int

    @staticmethod
    def of(output: Any, target: Any, rows: int) -> Sample:
        """It keeps no graph."""
        return Sample(batches.map_tensors(_without_history, (output, target)), rows)


class Shares(NamedTuple):
    """The factors by which two losses enter that of their rows together. None for one without a gradient."""

    first: float | None
    second: float | None
    tolerance: float


class Probe:
    def __init__(self, loss_fn: Callable[[Any, Any], Any], is_exempt: Callable[[Any], bool]) -> None:
        """What `is_exempt` among the function's tensors and modules is not looked at for changes."""
        self._loss_fn, self._is_exempt = loss_fn, is_exempt
        self.is_random = False

    def shares(self, first: Sample, second: Sample) -> Shares | None:
        """None if it cannot tell. Raises if the function couples rows."""
        own, others = (batches.tensors_of(each.arguments) for each in (first, second))
        try:
            joined = [_joined(*pair, first.rows, second.rows) for pair in zip(own, others, strict=True)]
            if not any(each.requires_grad and each.dim() for each in joined):
                return None
            apart = self._gradients(first.arguments, own), self._gradients(second.arguments, others)
            together = self._gradients(second.arguments, joined)
        except Exception:  # It may need its microbatch's shape, or weights that are on another worker.
            return None
        pairs: tuple[list[Any], list[Any]] = [], []
        for whole, one, other in zip(together, *apart, strict=True):
            if whole.dim() and len(whole) == len(one) + len(other):
                pairs[0].append((whole[: len(one)], one))
                pairs[1].append((whole[len(one) :], other))
        is_narrow = torch.is_autocast_enabled("cpu") or any(each.itemsize < 4 for each in together)
        tolerance = 3e-2 if is_narrow or torch.is_autocast_enabled(together[0].device.type) else 1e-3
        fits = [_fit(each) for each in pairs]
        if not pairs[0] or not all(math.isfinite(size) for _, _, size in fits):
            return None
        if not all(error <= tolerance for _, error, _ in fits):
            if self.is_random:
                return None
            raise ValueError(COUPLED)
        return Shares(fits[0][0], fits[1][0], tolerance)

    def _gradients(self, like: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Leaves the function's state, and the random generator, as they were."""
        leaves = list(map(_without_history, tensors))
        arguments = batches.with_tensors(like, [each.clone() for each in leaves])
        state = Snapshot([root := [self._loss_fn]], self._is_exempt)
        held = [each for each in state.objects_under([root]) if isinstance(each, torch.Tensor)]
        versions = {each: _torch.version(each) for each in held if not self._is_exempt(each)}
        with generators.lock:
            start = generators.read(torch.device("cpu"))
        try:
            loss, drawn = generators.run_from(start, torch.device("cpu"), lambda: self._loss_fn(*arguments))
            needy = [each for each in leaves if each.requires_grad]
            found = torch.autograd.grad(loss, needy, allow_unused=True, materialize_grads=True)
        finally:
            changes = state.changes()
            for change in state.undoing(changes):
                change.apply()
            _torch.set_versions(versions)  # The microbatch's own graph may have saved them.
        self.is_random |= drawn is not None or any(type(each.content) is bytes for each in changes)
        return list(found)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _joined(one: torch.Tensor, other: torch.Tensor, rows: int, other_rows: int) -> torch.Tensor:
    has_rows = one.dim() and len(one) % rows == 0 and len(one) * other_rows == len(other) * rows
    return torch.cat([one, other]) if has_rows else other


def _fit(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[float | None, float, float]:
    """The factor from each pair's second to its first, the relative error of that, and the seconds' size."""
    pairs = [(whole.float(), part.float()) for whole, part in pairs]
    size = sum(float(part.square().sum()) for _, part in pairs)
    whole_size = sum(float(whole.square().sum()) for whole, _ in pairs)
    if not size:
        return None, float(whole_size != 0), size
    factor = sum(float((whole * part).sum()) for whole, part in pairs) / size
    error = sum(float((whole - factor * part).square().sum()) for whole, part in pairs)
    return factor, math.sqrt(error / whole_size) if whole_size else 0.0, size
