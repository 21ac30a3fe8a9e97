"""Pipeline parallelism. `model` is the user's object, `schedule` sends a step, and `stage` runs it."""

from aiorpc.nn.pipeline.model import Pipeline

__all__ = ["Pipeline"]
