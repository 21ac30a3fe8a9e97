"""Follows a parameter that stands for another process's when `Module.to` puts a new one in its place.

Between most devices `to` keeps the object and swaps its data, but not between all.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import patches

_followers = WeakIdKeyDictionary()


def follow(parameter: torch.Tensor, adopt: Callable[[torch.Tensor], None]) -> None:
    """`adopt` gets each successor. It must not keep `parameter` alive."""
    patches.wrap_conversions(_on_replaced)
    _followers[parameter] = adopt


def _on_replaced(old: torch.Tensor, new: torch.Tensor) -> None:
    if (adopt := _followers.get(old)) is not None and new.requires_grad:
        _followers[new] = adopt
        adopt(new)
