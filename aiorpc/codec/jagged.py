"""Jagged nested tensors, as their values and offsets. The values carry the gradient."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from aiorpc.lazy import torch, torch_private

# torch combines two jagged tensors only if they have the very same offsets tensor. So offsets get a name,
# which travels as an attribute, and those that arrive give way to a live tensor of the same name.
_NAME = "_aiorpc_name"
_named: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def reduce(tensor: Any) -> tuple[Any, ...]:
    """Reduces a jagged tensor. It names torch's function, which every release has; we use `rebuild`."""
    with torch.inference_mode(False):
        values = tensor.values()
    offsets, lengths = tensor.offsets(), tensor.lengths()
    for index in (offsets, lengths):
        if index is not None:
            with _lock:
                if _named.get(_key(index)) is not index:
                    vars(index)[_NAME] = os.urandom(16)
                    _named[_key(index)] = index
    return torch.nested.nested_tensor_from_jagged, (
        values,
        offsets,
        lengths,
        *torch_private.jagged_layout(tensor),
    )


def rebuild(values: torch.Tensor, offsets: Any, lengths: Any = None, *layout: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch_private.make_jagged(values, _shared(offsets), _shared(lengths), *layout)


def _shared(index: torch.Tensor | None) -> torch.Tensor | None:
    if index is None or _NAME not in vars(index):
        return index
    key = _key(index)
    with _lock:
        known = _named.get(key)
        if known is None or not torch.equal(known, index):  # It may have been written to since.
            known = _named[key] = index
    return known


def _key(index: torch.Tensor) -> Any:
    return vars(index).get(_NAME), index.device
