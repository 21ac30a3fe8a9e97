"""Refuses to send the gradients of a linked copy. Its owner has them already, and would count them twice.

They are known by their memory or by their values: all together if cloned, scaled, flattened or as arrays,
and a matrix by itself, also if it has been clamped or rounded.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.codec import Encoded, arrays
from aiorpc.codec.memory import MEMORY
from aiorpc.errors import SerializationError
from aiorpc.runtime.hooks import HandlerHook

_SAMPLES = 32
_TELLING = 8  # So many different samples are not in the same order by chance.
_COUNTED_TWICE = (
    "these are the gradients of a fetched module, which backward has already sent to its owner. To pass them "
    "on yourself, fetch the module under ref.with_options(grad=False), or they would count twice."
)

# While it is empty, no message is looked at.
delivered: dict[int, weakref.ref[Delivered]] = {}


class Delivered(HandlerHook):
    """What a copy's gradients look like after a pass. As a hook, it lasts until the handler's result."""

    def __init__(self, grads: Sequence[torch.Tensor]) -> None:
        self._grads = list(map(weakref.ref, grads))
        dense = [grad for grad in grads if grad.layout is torch.strided and grad.numel()]
        self._likes = [torch.empty_like(grad, device="meta") for grad in dense]
        self._sketches = list(map(_sketch, dense))
        key = id(self)
        delivered[key] = weakref.ref(self, lambda _: delivered.pop(key, None))

    def on_outcome(self, request: Any, outcome: Any, encoded: Encoded | None) -> None:
        if encoded is not None:
            self.refuse(encoded.rows)

    def on_encoded_item(self, request: Any, encoded: Encoded, message: Any) -> None:
        self.refuse(encoded.rows)

    def refuse(self, rows: Sequence[Any]) -> None:
        tensors = [row for row in rows if isinstance(row, torch.Tensor) and not row.requires_grad]
        live = [grad for ref in self._grads if (grad := ref()) is not None and grad.layout is torch.strided]
        addresses = {grad.data_ptr() for grad in live if grad.numel()}
        has_memory = any(each.layout is torch.strided and each.data_ptr() in addresses for each in tensors)
        values = [*tensors, *(row for row in rows if type(row) is arrays.Row)]
        if has_memory or self._has_matrix(tensors) or self._has_values(values):
            self._likes = []  # An unlinked copy may now get the same values.
            raise SerializationError(_COUNTED_TWICE)

    def _has_matrix(self, tensors: list[torch.Tensor]) -> bool:
        """The gradient of a vector may well follow an input."""
        shapes = {each.shape for each in self._likes if sum(size > 1 for size in each.shape) > 1}
        return any(
            _follows(ours[:-1].cpu(), _samples(tensor).cpu())
            for tensor in tensors
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.shape in shapes
            for like, ours in zip(self._likes, self._sketches, strict=False)
            if like.shape == tensor.shape
        )

    def _has_values(self, rows: list[Any]) -> bool:
        if len(likes := self._likes) < 2:  # One gradient may well be a multiple of an input.
            return False
        sizes = [like.numel() for like in likes]
        flat = torch.empty(sum(sizes), dtype=likes[0].dtype, device="meta")
        candidates = [whole.split(sizes) for row in rows if (whole := _read_as(flat, row)) is not None]
        for start in range(len(rows) - len(likes) + 1):
            if _read_as(likes[0], rows[start]) is not None:
                candidates.append(tuple(map(_read_as, likes, rows[start:])))
        return any(
            self._is_multiple(parts) for parts in candidates if all(each is not None for each in parts)
        )

    def _is_multiple(self, parts: Sequence[torch.Tensor]) -> bool:
        ours, theirs = (
            torch.cat([each.cpu() for each in sketches]) for sketches in (self._sketches, map(_sketch, parts))
        )
        return torch.allclose(ours / ours.norm(), theirs / theirs.norm(), rtol=1e-4, atol=1e-7)


class Watch(HandlerHook):
    """For a handler in a process that keeps such a copy."""

    def on_outcome(self, request: Any, outcome: Any, encoded: Encoded | None) -> None:
        refuse(encoded)

    def on_encoded_item(self, request: Any, encoded: Encoded, message: Any) -> None:
        refuse(encoded)


def refuse(encoded: Encoded | None) -> None:
    if encoded is not None and encoded.rows:
        for ref in list(delivered.values()):
            if (each := ref()) is not None:
                each.refuse(encoded.rows)


def _read_as(like: torch.Tensor, row: Any) -> torch.Tensor | None:
    if isinstance(row, torch.Tensor):
        fits = row.layout is torch.strided and not row.is_nested and row.shape == like.shape
        return row if fits and row.dtype == like.dtype else None
    if row.nbytes != like.nbytes:
        return None
    return torch.frombuffer(MEMORY[row.data_ptr() : row.data_ptr() + row.nbytes], dtype=like.dtype)


def _samples(grad: torch.Tensor) -> torch.Tensor:
    values = grad.detach().reshape(-1)
    return values[:: len(values) // _SAMPLES | 1].real.float()  # An odd stride goes through the columns.


def _sketch(grad: torch.Tensor) -> torch.Tensor:
    """A few numbers that scale with it."""
    return torch.cat([_samples(grad), grad.detach().norm().float().reshape(1)])


def _follows(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether `theirs` have the signs and the order of `ours`, and that can hardly be chance."""
    ours, order = ours.sort()
    theirs, levels = theirs[order], len(ours.unique())
    rises = theirs.diff()
    is_telling = min(levels, len(theirs.unique())) >= _TELLING or (
        levels >= 2 * _TELLING and min((theirs < 0).sum(), (theirs > 0).sum()) > 2
    )
    keeps_order = torch.where(ours.diff() > 0, rises >= 0, rises == 0)
    return bool(is_telling and keeps_order.all() and (ours * theirs >= 0).all())
