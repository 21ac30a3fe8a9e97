"""Optimizers for parameters that live on workers."""

from aiorpc.optim import recovery as _recovery  # noqa: F401  (It attaches itself.)
from aiorpc.optim.optimizer import DistributedOptimizer
from aiorpc.optim.scaler import GradScaler

__all__ = ["DistributedOptimizer", "GradScaler"]
