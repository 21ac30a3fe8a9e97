"""Pipeline parallelism. `model` is the user's object, `schedule` sends a step, and `stage` runs it.

Each stage of a split model replays its forward; see `baton`. A tracer would need no replay, but fails on
branches and on many transformers models. Sending each operator from the caller would put the caller on every
microbatch's path.
"""

from aiorpc.nn.pipeline.model import Pipeline

__all__ = ["Pipeline"]
