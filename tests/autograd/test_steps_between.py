"""A step that comes in the middle of another trainer's forward, or of an evaluation."""

import asyncio
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.autograd import isolation
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.autograd.test_saved_tensors import Pause, leaf, other_trainer_steps, project, same
from tests.nn.models import batch, layer
from tests.support import PATIENCE


def checkpoint_and_wait(x, weight, pause, reentrant):
    output = checkpoint(lambda x: project(x, weight), x, use_reentrant=reentrant)
    pause.call("hold").wait()
    return output


@pytest.mark.parametrize("reentrant", [False, True])
async def test_a_checkpoint_notices_a_step_in_the_middle_of_its_handler(workers, reentrant):
    worker, pause = workers[0], workers[1].remote(Pause)
    weight = worker.remote(nn.Parameter, batch(1, 4))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [weight], lr=1.0)
    pending = worker.call(checkpoint_and_wait, leaf(), weight.by_value(), pause, reentrant)
    await pause.call("until_reached")
    await other_trainer_steps(optimizer, lambda x: worker.call(project, x, weight.by_value()))
    await pause.call("end")
    with pytest.raises(RuntimeError, match="would recompute with other weights"):
        await aiorpc.backward((await pending).sum())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_call_notices_a_step_of_its_weights_and_no_other(plain_workers, reentrant):
    used, other = (RemoteModule.create(plain_workers[0], layer, (seed,)).wait() for seed in range(2))

    def forward_and_step(x, stepped):
        optimizer = DistributedOptimizer.create(torch.optim.SGD, [stepped], lr=1.0).wait()
        output = checkpoint(lambda x: used(x).wait().sin(), x, use_reentrant=reentrant)
        stepped(batch(5)).wait().square().sum().backward()
        optimizer.step().wait()
        return output.sum()

    forward_and_step(x := leaf(), other).backward()
    same(x.grad, torch.autograd.grad(layer(0)(x).sin().sum(), x)[0])
    loss = forward_and_step(leaf(), used)
    with pytest.raises(RuntimeError, match="would recompute with other weights"):
        loss.backward()


class Twins(nn.Module):
    """Its two weights are equal, except in the middle of a step."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(1)) for _ in range(2))


class Halting(torch.optim.Optimizer):
    halfway = threading.Event()

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        first, second = self.param_groups[0]["params"]
        first += 1
        self.halfway.set()
        time.sleep(0.1)  # Nothing can say that a reader has been kept out.
        second += 1


async def read_on_the_loop(twins):
    return twins.state_dict()


@pytest.mark.parametrize("read", [lambda twins: twins.state_dict(), read_on_the_loop, None])
async def test_a_handler_without_gradients_never_sees_half_a_step(workers, read):
    worker = workers[0].with_options(grad=False)
    twins = worker.remote(Twins)
    pair = [twins.remote(getattr, name) for name in ("first", "second")]
    optimizer = await DistributedOptimizer.create(Halting, pair)
    await worker.call(lambda: Halting.halfway.clear())
    stepping = optimizer.step()
    while not await worker.call(lambda: Halting.halfway.is_set()):
        await asyncio.sleep(0.001)
    if read is None:
        seen = (await twins.with_options(grad=False).to_here()).state_dict()
    else:
        seen = await worker.call(read, twins.by_value())
    await stepping
    assert seen["first"] == seen["second"] == 1


def test_a_step_waits_for_a_long_forward_without_gradients(monkeypatch):
    monkeypatch.setattr(isolation, "_LAPSE_SECONDS", 0.01)
    begun, order = threading.Event(), []

    class Slow(nn.Module):
        def forward(self):
            begun.set()
            time.sleep(0.1)
            order.append("forward")

    def evaluate():
        with isolation.reading():
            Slow()()

    (thread := threading.Thread(target=evaluate)).start()
    assert begun.wait(PATIENCE)
    with isolation.updating():
        order.append("step")
    thread.join()
    assert order == ["forward", "step"]


async def test_a_batched_function_runs_beside_an_optimizer(lane):
    module, service = layer(0), aiorpc.Service()
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module.parameters(), lr=1.0)
    service.expose(lambda x: module(torch.stack(x)), name="infer", batch=aiorpc.Batch(max_size=2))
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        same(await client.call("infer", batch(0)[0]), module(batch(0)[0]))
    await optimizer.zero_grad()


async def test_a_batched_function_never_sees_half_a_step(lane):
    twins, service = Twins(), aiorpc.Service()
    optimizer = await DistributedOptimizer.create(Halting, twins.parameters())
    service.expose(lambda x: [twins.second.item()] * len(x), name="read", batch=aiorpc.Batch())
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        await client.call("read", 0)
        Halting.halfway.clear()
        stepping = asyncio.ensure_future(asyncio.to_thread(lambda: optimizer.step().wait()))
        assert await asyncio.to_thread(Halting.halfway.wait, PATIENCE)
        assert await client.call("read", 0) == 1
        await stepping


def test_a_step_does_not_wait_for_a_forward_that_waits_for_it(monkeypatch):
    monkeypatch.setattr(isolation, "_LAPSE_SECONDS", 0.01)
    begun, stepped, seen = threading.Event(), threading.Event(), []

    def forward():
        with isolation.reading():
            begun.set()
            seen.append(stepped.wait(PATIENCE))

    (thread := threading.Thread(target=forward)).start()
    assert begun.wait(PATIENCE)
    with isolation.updating():
        stepped.set()
    thread.join()
    assert seen == [True]
