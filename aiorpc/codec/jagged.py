"""Jagged nested tensors, as their values and offsets. The values carry the gradient."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch

from aiorpc import _torch

# torch combines two jagged tensors only if they have the very same offsets tensor. So one that arrives takes
# the equal offsets of a live one that has been sent or received, and a result fits its argument.
_known: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def reduce(tensor: Any) -> tuple[Any, ...]:
    """For pickle. It names torch's function, which every release has; this one's unpickler uses `rebuild`."""
    with torch.inference_mode(False):
        values = tensor.values()
    offsets, lengths = tensor.offsets(), tensor.lengths()
    for index in (offsets, lengths):
        if index is not None:
            key = _key(index)
            with _lock:
                _known[key] = index
    return torch.nested.nested_tensor_from_jagged, (values, offsets, lengths, *_torch.jagged_layout(tensor))


def rebuild(values: torch.Tensor, offsets: Any, lengths: Any = None, *layout: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return _torch.make_jagged(values, _shared(offsets), _shared(lengths), *layout)


def _shared(index: torch.Tensor | None) -> torch.Tensor | None:
    if index is None:
        return None
    key = _key(index)
    with _lock:
        known = _known.get(key)
        if known is None or not torch.equal(known, index):  # It may have been written to since.
            known = _known[key] = index
    return known


def _key(index: torch.Tensor) -> Any:
    return index.device, index.dtype, index.cpu().numpy().tobytes()
