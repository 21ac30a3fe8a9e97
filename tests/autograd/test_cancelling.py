"""Once a backward pass is cancelled, it adds no gradient anywhere."""

import asyncio
import threading

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.autograd import passes
from aiorpc.nn import RemoteModule
from tests.nn.models import gradients_of
from tests.support import PATIENCE, eventually, stat_reaches


class Gated(nn.Linear):
    """Its backward stops before it gets to the parameters, until it is let go."""

    def __init__(self):
        super().__init__(3, 3)
        self.reached, self.released = threading.Event(), threading.Event()

    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda _: self.pause())
        return y * 1

    def pause(self):
        self.reached.set()
        self.released.wait(PATIENCE)


def wait_until_reached(module):
    assert module.reached.wait(PATIENCE)


def has_no_gradients(module):
    return set(gradients_of(module).values()) == {None}


@pytest.mark.parametrize("by_way_of_another", [False, True])
async def test_a_worker_stops_in_the_middle_of_its_pass(workers, by_way_of_another):
    first, last = nn.Linear(3, 3), await RemoteModule.create(workers[0], Gated)
    hidden = first(torch.ones(3))
    output = await (workers[1].call(lambda m, x: m(x), last, hidden) if by_way_of_another else last(hidden))
    backward = aiorpc.backward(output.sum())
    await last.ref.call(wait_until_reached)
    backward.cancel()
    await last.ref.call(lambda module: module.released.set())
    for worker in workers:
        await stat_reaches(worker, "calls_in_flight", 0)
    await eventually(lambda: not passes.runs)
    assert has_no_gradients(first) and await last.ref.call(has_no_gradients)

    await aiorpc.backward((await last(first(torch.ones(3)))).sum())
    assert not has_no_gradients(first) and not await last.ref.call(has_no_gradients)


@pytest.mark.parametrize("kind", ["whole", "inputs", "context"])
async def test_the_local_part_stops_too(kind):
    module = Gated()
    loss = module(torch.ones(3)).sum()
    with aiorpc.autograd.context() as context:
        in_context = context.backward(loss) if kind == "context" else None
        kept = context._gradients
    backward = in_context or aiorpc.backward(loss, inputs=module.weight if kind == "inputs" else None)
    await asyncio.to_thread(wait_until_reached, module)
    backward.cancel()
    module.released.set()
    await eventually(lambda: not passes.runs)
    assert has_no_gradients(module) and not kept.to_dict()
