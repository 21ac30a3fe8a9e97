"""What each microbatch's mean loss counts for in the batch's.

That is its share of the rows, except for cross entropy, whose mean is over the weights of the targets that it
does not ignore.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_FUNCTIONS = (nn.functional.cross_entropy, nn.functional.nll_loss)
_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)
_SIGNATURES = {function: inspect.signature(function) for function in _FUNCTIONS}

UNEVEN = (
    "loss_fn takes a cross entropy's mean over padded or weighted targets, which is not the mean over rows "
    "that forward_backward needs, so the gradients differ from the whole batch's. Pass cross_entropy itself, "
    'or use reduction="sum" and divide by len(target) times the batch\'s counted targets for each row.'
)


def shares(loss_fn: Any, targets: Sequence[Any], rows: Sequence[int]) -> list[float]:
    options, sizes = _options_of(loss_fn), [float(each) for each in rows]
    if options is not None and all(_is_mean_over_classes(each, options) for each in targets):
        counted = [float(_divisor(each, options)) for each in targets]
        sizes = counted if any(counted) else sizes
    return [each / sum(sizes) for each in sizes]


class Divisors(TorchFunctionMode):
    """Watches a loss function that `shares` cannot see into."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[list[torch.Tensor]] = []  # For each microbatch, each call's divisor over its share.
        self._share = 0.0

    def of_microbatch(self, share: float) -> Divisors:
        self._share = share
        self._seen += [[]] if share else []
        return self

    def are_uneven(self) -> bool:
        return any(not each[0].isclose(other) for each in zip(*self._seen, strict=False) for other in each)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._share and func in _FUNCTIONS:
            options = _SIGNATURES[func].bind(*args, **(kwargs or {})).arguments
            if _is_mean_over_classes(options["target"], options):
                self._seen[-1].append(_divisor(options["target"], options) / self._share)
        return result


def _options_of(loss_fn: Any) -> Mapping[str, Any] | None:
    if type(loss_fn) in _MODULES:
        return {name: getattr(loss_fn, name) for name in ("weight", "ignore_index", "reduction")}
    if type(loss_fn) is functools.partial and loss_fn.func in _FUNCTIONS:
        return loss_fn.keywords
    return {} if loss_fn in _FUNCTIONS else None


def _is_mean_over_classes(target: Any, options: Mapping[str, Any]) -> bool:
    has_classes = isinstance(target, torch.Tensor) and not target.is_floating_point()
    return has_classes and options.get("reduction", "mean") == "mean"


def _divisor(target: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    is_counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    if weight is None:
        return is_counted.sum().float()
    return (weight.detach().to(target.device)[target.long() * is_counted].float() * is_counted).sum()
