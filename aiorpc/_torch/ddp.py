"""The `DistributedDataParallel` modules of this process."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

import torch

from aiorpc._torch import patches
from aiorpc.errors import UnsupportedTorch

_modules: set[weakref.ref[torch.nn.Module]] = set()


def _note(module: torch.nn.Module) -> None:
    _modules.add(weakref.ref(module, _modules.discard))


def _watch() -> None:
    patches.watch_new_data_parallel(_note)
    patches.watch_data_parallel_forwards(_note)  # For those that were made before, or are copies.


def data_parallel_parameters(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters of each DDP module that has one of `leaves`. Its all-reduce works only on `.grad`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _watch()  # Raises if the patches do not fit.
    if not _modules:
        return []
    reached = set(leaves)
    groups = [list(module.parameters()) for ref in _modules.copy() if (module := ref()) is not None]
    return [each for group in groups if not reached.isdisjoint(group) for each in group if each.requires_grad]


# At once, since a module's forward may come before anything else of aiorpc's.
with contextlib.suppress(UnsupportedTorch):
    _watch()
