"""The forward of a list of remote modules as plain calls, so that any kind of pass can go back through it."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from aiorpc._torch import CPU, generators
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.gathering import gather
from aiorpc.nn import batches
from aiorpc.nn.pipeline.chain import run_stage
from aiorpc.nn.pipeline.step import Stages
from aiorpc.nn.remote_module import timeout_of
from aiorpc.nn.splitting import seeds
from aiorpc.rref import RRef

_drawing: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # On a worker, until the caller has asked.


def forward(stages: Stages, route: list[int], batch: Any, microbatches: int) -> Future[Any]:
    modules = [stages.modules[each].with_options(grad=None) for each in route]
    parts, seed = batches.split(batch, microbatches, 0), seeds.Seed(is_used=stages.may_draw)
    latest: list[RRef[Any] | None] = [None] * len(modules)
    outputs = []
    for index, (given, kwargs) in enumerate(parts):
        for depth, module in enumerate(modules):
            # Each call is handed its stage's previous output, only to depend on it in the autograd graph.
            # So a stage runs backward on one microbatch at a time, and the next stage gets the first early.
            own = seeds.of_microbatch(seed.value, index) + depth
            output = latest[depth] = module.remote(_visit, latest[depth], own, given, kwargs)
            given, kwargs = output.by_value(), {}
        outputs.append(output.with_options(timeout=timeout_of(modules[-1])).to_here())
    drawn = [each.call(_has_drawn) for each in stages.modules]

    def cancel_outputs(done: Future[Any]) -> None:
        for each in outputs if done.cancelled() else ():
            each.cancel()

    def join(done: Future[list[Any]]) -> Any:
        stages.may_draw = any(done.value()[len(outputs) :])
        seed.settle(was_used=stages.may_draw)
        return batches.join(done.value()[: len(outputs)], 0, as_lists=True)

    gathered = gather([*outputs, *drawn])
    gathered.add_done_callback(cancel_outputs)
    return gathered.then(join)


def _visit(module: torch.nn.Module, _previous: object, seed: int, given: Any, kwargs: dict[str, Any]) -> Any:
    run = functools.partial(run_stage, module, given, kwargs)
    output, drawn = generators.run_from(generators.state_for(seed, CPU), CPU, run)
    if drawn is not None:
        _drawing.add(module)
    return output


def _has_drawn(module: torch.nn.Module) -> bool:
    has_drawn = module in _drawing
    _drawing.discard(module)
    return has_drawn
