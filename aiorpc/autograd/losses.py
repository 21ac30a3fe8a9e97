"""Lists the losses that some code's backward passes start from, so that two runs of it can be compared."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from aiorpc import _torch
from aiorpc._torch.modules import has_data
from aiorpc.autograd.passes import watch_plain_passes


class Losses:
    def __init__(self) -> None:
        self.is_open = True  # A task that the code has started may outlive it.
        self.noted: list[torch.Tensor] = []  # They stay on their devices, so that no step waits for those.

    def agree_with(self, other: Losses, tolerance: float) -> bool:
        """Tasks start their passes in any order, and one run may have a probe that the other lacks."""
        fewer, more = sorted((list(map(float, each.noted)) for each in (self, other)), key=len)
        return all(np.isclose(each, more, tolerance, tolerance / 100, equal_nan=True).any() for each in fewer)


_current: contextvars.ContextVar[Losses | None] = contextvars.ContextVar("aiorpc.losses", default=None)


@contextlib.contextmanager
def listing_losses() -> Iterator[Losses]:
    watch_plain_passes()
    token = _current.set(losses := Losses())
    try:
        yield losses
    finally:
        _current.reset(token)
        losses.is_open = False


def note_losses(roots: Sequence[Any]) -> None:
    """A root with several numbers counts as their mean size. A checkpoint's inner pass does not count."""
    if (losses := _current.get()) is not None and losses.is_open and _torch.backward_pass_id() < 0:
        losses.noted += [each.detach().float().abs().mean() for each in roots if _has_a_mean(each)]


def _has_a_mean(root: Any) -> bool:
    is_dense = isinstance(root, torch.Tensor) and root.layout is torch.strided and not root.is_nested
    return is_dense and root.is_floating_point() and has_data(root) and not _torch.is_traced(root)
