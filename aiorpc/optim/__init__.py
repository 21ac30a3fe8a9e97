"""Optimizers for parameters that live on workers."""

from aiorpc.optim.optimizer import DistributedOptimizer
from aiorpc.optim.scaler import GradScaler

__all__ = ["DistributedOptimizer", "GradScaler"]
