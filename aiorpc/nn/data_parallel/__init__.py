"""Data parallelism. `model` is the driver's half, and `replica` a worker's."""

from aiorpc.nn.data_parallel.model import DataParallel, reduce_gradients, unreduced

__all__ = ["DataParallel", "reduce_gradients", "unreduced"]
