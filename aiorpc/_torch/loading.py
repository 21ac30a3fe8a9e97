"""Notices which tensors `load_state_dict` overwrites. Their values alone do not tell that from an update."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

_first_use = threading.Lock()  # It is never released.


def watch(on_loaded: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """From now on, calls `on_loaded(tensor, source)` for each parameter and buffer that is loaded."""
    if not _first_use.acquire(blocking=False):
        return
    load = torch.nn.Module._load_from_state_dict

    @functools.wraps(load)
    def load_and_tell(self: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        load(self, state_dict, prefix, *args, **kwargs)
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            source = state_dict.get(prefix + name)
            if isinstance(source, torch.Tensor) and name not in self._non_persistent_buffers_set:
                on_loaded(tensor, source)

    torch.nn.Module._load_from_state_dict = load_and_tell  # type: ignore[method-assign]
