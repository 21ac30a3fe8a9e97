"""The `DistributedDataParallel` modules of this process."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from aiorpc._torch import patches

_data_parallel: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def watch_data_parallel() -> None:
    """Call it before `gc.freeze()`, which it would otherwise have to undo."""
    patches.find_data_parallel(_data_parallel)


def data_parallel_parameters(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters of each DDP module that has one of `leaves`. Its all-reduce works only on `.grad`."""
    watch_data_parallel()
    if not _data_parallel:
        return []
    reached = set(leaves)
    groups = [list(module.parameters()) for module in list(_data_parallel)]
    return [each for group in groups if not reached.isdisjoint(group) for each in group if each.requires_grad]
