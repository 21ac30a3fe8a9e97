"""Remote models in programs that could go wrong without a word."""

import contextlib
import os
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import aiorpc
from aiorpc.nn import DataParallel, Pipeline, RemoteModule
from aiorpc.nn.collectives.private_group import choose_nccl_interface, reachable_host
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_gradients, assert_same_state, batch, gradients_of, layer
from tests.support import PATIENCE, stat_reaches


async def test_a_remote_model_is_refused_as_a_part_of_a_module(workers):
    module, holder = await RemoteModule.create(workers[0], layer(0)), nn.Linear(2, 2)
    group = await DataParallel.create(workers[:1], layer(0))
    for model in (module, Pipeline([module], microbatches=1), group):
        with pytest.raises(TypeError, match=r"aiorpc\.nn\.split"):
            holder.body = model
    holder.parts, holder.inner = [module], nn.ReLU()
    assert list(holder.children()) == [holder.inner]


async def test_a_factory_refuses_a_leaf_that_it_would_cut_off(workers):
    leaf = torch.ones(2, 2, requires_grad=True)
    for create, where in (RemoteModule.create, workers[0]), (DataParallel.create, workers[:1]):
        with pytest.raises(TypeError, match="no gradient would reach it"):
            create(where, nn.Embedding, (2, 2), {"_weight": leaf})


def clamp_gradient(module):
    module[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


async def test_a_hook_in_a_stage_sees_the_whole_batchs_gradient(workers):
    local = nn.Sequential(layer(0), layer(1))
    stages = [await RemoteModule.create(*each) for each in zip(workers, local, strict=False)]
    for stage, module in zip(stages, local, strict=True):
        stage.ref.call(clamp_gradient), clamp_gradient(module)
    await Pipeline(stages, microbatches=3).forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
    mse_loss(local(batch(0)), batch(1)).backward()
    for stage, module in zip(stages, local, strict=True):
        await assert_same_gradients(stage, module)


class Hanging(nn.Linear):
    def forward(self, x):
        deadline = time.monotonic() + PATIENCE
        while not aiorpc.current().cancelled and time.monotonic() < deadline:
            time.sleep(0.01)


async def test_a_clients_timeout_holds_for_what_was_made_through_it(workers):
    await DataParallel.create(workers[:1], layer(0))  # The first has much to import.
    hasty = workers[0].with_options(timeout=1)
    modules = [await RemoteModule.create(hasty, Hanging, (4, 4)) for _ in range(4)]
    group = await DataParallel.create([hasty], Hanging, (4, 4))
    calls = [
        modules[0](batch(0)),
        modules[1].remote(batch(0)).to_here(),
        Pipeline(modules[2:3], microbatches=2)(batch(0)),
        Pipeline(modules[3:], microbatches=2).forward_backward(batch(0), target=batch(1), loss_fn=mse_loss),
        group(batch(0)),
    ]
    for call in calls:
        with pytest.raises(aiorpc.DeadlineExceeded):
            await call


class Counting:
    calls = 0

    def __call__(self, output, target):
        self.calls += 1
        return mse_loss(output, target) / self.calls


async def test_forward_backward_refuses_what_it_would_get_wrong(workers):
    pipeline = Pipeline([await RemoteModule.create(workers[0], layer(0))], microbatches=2)
    with torch.no_grad(), pytest.raises(RuntimeError, match="gradients off"):
        pipeline.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
    assert set((await pipeline.stages[0].ref.call(gradients_of)).values()) == {None}


@pytest.mark.parametrize("awaits", [False, True])
async def test_a_step_after_no_sync_reduces_first(workers, awaits):
    local = layer(0)
    model = await DataParallel.create(workers[:2], local)
    ours = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for step, reduced in enumerate([(False, False), (False, True), (True, False)]):
        ours.zero_grad(), theirs.zero_grad()
        for index, reduces in enumerate(reduced):
            with torch.enable_grad() if reduces else model.no_sync():
                backward = aiorpc.backward((await model(batch(step + index))).square().sum())
            if awaits:
                await backward
            local(batch(step + index)).square().sum().backward()
        if step:
            ours.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        ours.step(), theirs.step()
    for replica in model.replicas:
        await assert_same_state(replica, local)


class FailingOnce(nn.Sequential):
    fails = False

    def forward(self, x):
        hidden = self[0](x)
        hidden.register_hook(self.fail)
        return self[1](hidden)

    def fail(self, _):
        if vars(self).pop("fails", False):
            raise ArithmeticError


async def test_a_step_refuses_the_gradients_of_an_aborted_all_reduce(workers):
    local = FailingOnce(layer(0), layer(1))
    model = await DataParallel.create(workers[:2], local)
    ours = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
    await model.replicas[1].ref.call(setattr, "fails", True)
    with pytest.raises(ArithmeticError):
        await aiorpc.backward((await model(batch(0))).sum())
    with pytest.raises(RuntimeError, match=r"call zero_grad\(\)"):
        await ours.step()
    ours.zero_grad()
    aiorpc.backward((await model(batch(0))).sum()), local(batch(0)).sum().backward()
    ours.step(), torch.optim.SGD(local.parameters(), lr=0.1).step()
    for replica in model.replicas:
        await assert_same_state(replica, local)


def step_whatever_happens(ddp, rank, _size):
    if rank == 1:
        raise ArithmeticError
    ddp.module(batch(0)).sum().backward()
    while not ddp.process_group._is_aborted:  # With NCCL, nothing raises until the result is checked.
        threading.Event().wait(0.01)
    torch.optim.SGD(ddp.parameters(), lr=0.1).step()


async def test_an_optimizer_under_run_does_not_step_once_the_group_is_broken_up(workers):
    model = await DataParallel.create(workers[:2], layer(0))
    with pytest.raises(ArithmeticError):
        await model.run(step_whatever_happens)
    await stat_reaches(workers[0], "calls_in_flight", 0)
    await assert_same_state(model, layer(0))


def reduce_or_fail(fails):
    if fails:
        raise ArithmeticError
    with contextlib.suppress(RuntimeError):  # NCCL would not raise here.
        dist.all_reduce(torch.ones(1))


async def test_an_optimizer_does_not_step_in_a_default_group_that_was_aborted(workers):
    def step():
        torch.optim.SGD(layer(0).parameters(), lr=0.1).step()

    async with aiorpc.process_group(workers[:2], backend="gloo"):
        await workers[0].call(step)
        for call in [workers[0].call(reduce_or_fail, False), workers[1].call(reduce_or_fail, True)]:
            with pytest.raises(ArithmeticError):
                await call
        await stat_reaches(workers[0], "calls_in_flight", 0)
        with pytest.raises(RuntimeError, match="was aborted"):
            await workers[0].call(step)
    await workers[0].call(step)


def test_nccl_keeps_to_loopback_among_local_workers(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    choose_nccl_interface("192.0.2.1")
    assert not os.environ
    choose_nccl_interface(reachable_host(0, ["127.0.0.1:1", "localhost:2"]))
    assert os.environ == {"NCCL_SOCKET_IFNAME": "=lo"}
    with pytest.raises(RuntimeError, match="loopback only"):
        choose_nccl_interface("192.0.2.1")
    os.environ["NCCL_SOCKET_IFNAME"] = "eth0"
    choose_nccl_interface("127.0.0.1")
    assert os.environ == {"NCCL_SOCKET_IFNAME": "eth0"}


def register(ddp, _rank, _size, factor):
    def scaled_sum(group, bucket):
        summed = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
        return summed.then(lambda done: done.value()[0] * factor)

    ddp.register_comm_hook(ddp.process_group, scaled_sum)


def gradient_of_bias(ddp, _rank, _size):
    ddp.zero_grad()
    ddp(torch.ones(1, 1)).sum().backward()
    return ddp.module.bias.grad.item()


async def test_a_communication_hook_outlives_the_wrapper(workers):
    model = await DataParallel.create(workers[:2], nn.Linear, (1, 1))
    await model.run(register, 3)
    await model.run(lambda ddp, *_: ddp.module.weight.requires_grad_(False).shape)
    assert await model.run(gradient_of_bias) == [6, 6]
    with pytest.raises(ZeroDivisionError):
        await model.run(lambda _, rank, __: 1 / rank)
    assert await model.run(gradient_of_bias) == [6, 6]
    await model.run(register, 5)
    assert await model.run(gradient_of_bias) == [10, 10]


def stateful_loss():
    """With a view of its state."""
    generator, total, seen = torch.Generator().manual_seed(0), torch.zeros(()), []
    counting, norm, draws = Counting(), nn.BatchNorm1d(4), random.Random(0)

    def loss_fn(output, target):
        noise = torch.rand((), generator=generator) + draws.random() + total.add_(1)
        seen.append(loss := counting(norm(output), target) * noise)
        return loss

    return loss_fn, lambda: [total, seen, counting.calls, norm.state_dict(), norm.weight.grad]


async def test_a_loss_function_keeps_its_state(workers):
    local = layer(0)
    pipeline = Pipeline([await RemoteModule.create(workers[0], local)], microbatches=2)
    (ours, our_state), (theirs, their_state) = stateful_loss(), stateful_loss()
    for _ in range(2):
        await pipeline.forward_backward(batch(0), target=batch(1), loss_fn=ours)
        for inputs, target in zip(batch(0).chunk(2), batch(1).chunk(2), strict=True):
            (theirs(local(inputs), target) / 2).backward()
    torch.testing.assert_close(our_state(), their_state())
    torch.testing.assert_close(await pipeline.stages[0].ref.call(gradients_of), gradients_of(local))


async def test_a_loss_function_whose_state_changes_at_both_ends_is_refused(workers):
    pipeline, loss_fn = (
        Pipeline([await RemoteModule.create(workers[0], layer(0))], microbatches=2),
        Counting(),
    )
    step = pipeline.forward_backward(batch(0), target=batch(1), loss_fn=loss_fn)
    loss_fn.calls = 10
    with pytest.raises(RuntimeError, match="Await each call"):
        await step
    assert loss_fn.calls == 10


def step_replica(ddp, _rank, _size):
    torch.optim.SGD(ddp.parameters(), lr=0.1).step()


async def test_run_after_no_sync_reduces_first(workers):
    local = layer(0)
    model = await DataParallel.create(workers[:2], local)
    with model.no_sync():
        aiorpc.backward((await model(batch(0))).sum())
    await model.run(step_replica)
    local(batch(0)).sum().backward()
    step_replica(local, 0, 1)
    for replica in model.replicas:
        torch.testing.assert_close(await replica.state_dict(), local.state_dict())


async def test_a_batch_from_no_sync_is_reduced_though_clipping_came_before_its_backward(workers):
    model = await DataParallel.create(workers[:2], layer(0))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
    with model.no_sync():
        loss = (await model(batch(0))).sum()
    optimizer.clip_grad_norm_(1.0)
    aiorpc.backward(loss)
    optimizer.step()
    torch.testing.assert_close(*[await each.state_dict() for each in model.replicas])
