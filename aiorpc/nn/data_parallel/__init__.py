"""Data parallelism. `model` is the driver's half, and `replica` a worker's."""

from aiorpc.nn.data_parallel.model import (
    DataParallel,
    group_state,
    keeping_no_sync,
    reduce_gradients,
    regroup,
    unreduced,
)

__all__ = ["DataParallel", "group_state", "keeping_no_sync", "reduce_gradients", "regroup", "unreduced"]
