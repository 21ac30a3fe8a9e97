"""Keeps tensors' layouts and views across a request, so that what shares memory in one process still does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.codec.specs import span_of

Strides = dict[int, tuple[int, ...]]  # By the position among a packet's leaves.
View = tuple[torch.Tensor, tuple[int, ...], tuple[int, ...], int, bool]


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def unusual_strides(leaves: list[Any]) -> Strides:
    return {
        at: each.stride() for at, each in enumerate(leaves) if _is_plain(each) and not each.is_contiguous()
    }


def with_strides(leaves: list[Any], strides: Strides) -> list[Any]:
    """Gaps do not travel. Without them `contiguous()` and `reshape()` would give views in place of copies."""
    leaves = list(leaves)
    for at, wanted in strides.items():
        if (tensor := leaves[at]).stride() != wanted:
            shape = [
                size if stride else min(size, 1) for size, stride in zip(tensor.shape, wanted, strict=True)
            ]
            distinct = tensor[tuple(map(slice, shape))]
            leaves[at] = tensor.new_empty_strided(shape, wanted).copy_(distinct).expand(tensor.shape)
    return leaves


class Arguments:
    """The tensors that a request brought."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._by_memory: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._memory: list[torch.Tensor] = []  # Or `.data =` would free it, and its id be used again.
        for each in values:
            if _is_plain(each) and each.numel():
                self._memory.append(each.detach())
                self._by_memory[_torch.storage_id(each)].append(each)

    def as_view(self, tensor: torch.Tensor) -> View | None:
        """The arguments of `rebuild`, if the tensor is only a view of one that the request brought."""
        if not self._by_memory or not _is_plain(tensor):
            return None
        for base in self._by_memory.get(_torch.storage_id(tensor), ()):
            offset = int(tensor.storage_offset() - base.storage_offset())
            room = span_of(base.shape, base.stride()) - span_of(tensor.shape, tensor.stride())
            if (
                base.dtype == tensor.dtype
                and _torch.storage_id(base) == _torch.storage_id(tensor)
                and 0 <= offset <= room
                and insides.has_gradient_of_a_view(tensor, base)
            ):
                return (
                    base,
                    tuple(tensor.shape),
                    tensor.stride(),
                    offset,
                    base.requires_grad > tensor.requires_grad,
                )
        return None


def rebuild(base: torch.Tensor, shape: Any, strides: Any, offset: int, is_detached: bool) -> torch.Tensor:
    return (base.detach() if is_detached else base).as_strided(shape, strides, base.storage_offset() + offset)
