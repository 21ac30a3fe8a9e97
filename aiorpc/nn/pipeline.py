"""Pipeline parallelism, on the GPipe schedule."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from aiorpc.concurrency.future import Future
from aiorpc.concurrency.gathering import all_done, gather
from aiorpc.nn import batches
from aiorpc.nn.remote_module import RemoteModule, forward_on_device
from aiorpc.rref import RRef


class Pipeline:
    """Runs remote modules in sequence, on a batch cut into `microbatches` so that they work at once.

    Activations and their gradients go straight from worker to worker.
    """

    def __init__(self, stages: Iterable[RemoteModule], *, microbatches: int) -> None:
        self.stages = list(stages)
        self.microbatches = microbatches
        if not self.stages:
            raise ValueError("a pipeline needs at least one stage")
        for stage in self.stages:
            if not isinstance(stage, RemoteModule):
                hint = "; await it first" if isinstance(stage, Future) else ""
                raise TypeError(f"a stage is a RemoteModule, not {type(stage).__name__}{hint}")
        if isinstance(microbatches, bool) or not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"microbatches is a positive int, not {microbatches!r}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Splits the tensors on dimension 0, and joins the last stage's outputs. Scalars are stacked.

        A stage's output is the next one's argument or, if it is a tuple, its arguments.
        """
        latest: list[RRef[Any] | None] = [None] * len(self.stages)
        outputs = []
        for part_args, part_kwargs in batches.split((args, kwargs), self.microbatches, 0):
            # Each call is handed its stage's previous output, only to depend on it in the autograd graph.
            # So a stage runs backward on one microbatch at a time, and the next stage gets the first early.
            output = latest[0] = self.stages[0].ref.remote(stage_forward, latest[0], part_args, part_kwargs)
            for index, stage in enumerate(self.stages[1:], 1):
                output = latest[index] = stage.ref.remote(stage_forward, latest[index], output.by_value(), {})
            outputs.append(output.to_here())
        return _join_when_done(outputs)

    def train(self, mode: bool = True) -> Future[None]:
        return all_done([stage.train(mode) for stage in self.stages])

    def eval(self) -> Future[None]:
        return self.train(False)


def stage_forward(module: torch.nn.Module, _previous: object, inputs: Any, kwargs: dict[str, Any]) -> Any:
    return forward_on_device(module, *(inputs if isinstance(inputs, tuple) else (inputs,)), **kwargs)


def _join_when_done(outputs: list[Future[Any]]) -> Future[Any]:
    def cancel_outputs(done: Future[Any]) -> None:
        if done.cancelled():
            for output in outputs:
                output.cancel()

    gathered = gather(outputs)
    gathered.add_done_callback(cancel_outputs)
    return gathered.then(lambda done: batches.join(done.value(), 0, as_lists=True))
