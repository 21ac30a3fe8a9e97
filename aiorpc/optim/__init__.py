"""Optimizers for parameters that live on workers."""

from aiorpc.optim.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
