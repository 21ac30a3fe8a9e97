"""One trainer's step between another's forward and backward."""

import asyncio
import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc import RRef
from aiorpc.autograd import isolation
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_gradients, assert_same_state, batch, layer
from tests.support import PATIENCE, both_lanes

pytestmark = both_lanes

same = torch.testing.assert_close


def leaf(seed=0):
    return batch(seed).requires_grad_()


async def other_trainer_steps(optimizer, forward):
    with aiorpc.autograd.context():
        await aiorpc.backward((await forward(leaf(5))).square().sum())
        await optimizer.step()


async def test_backward_sees_the_weights_that_its_forward_saw(workers):
    local, module = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    inputs, pending, optimizer = [], [], None
    for seed in range(3):
        ours, theirs = leaf(seed), leaf(seed)
        local.load_state_dict(await module.state_dict())
        local(theirs).square().sum().backward()
        inputs.append((ours, theirs))
        pending.append(await module.remote(ours).to_here())
        optimizer = optimizer or await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
        await other_trainer_steps(optimizer, module)
    assert not torch.equal((await module.state_dict())["0.weight"], local[0].weight)
    for output in pending:
        await aiorpc.backward(output.square().sum())
    for ours, theirs in inputs:
        same(ours.grad, theirs.grad)
    await assert_same_gradients(module, local)


def project(x, weight):
    return nn.functional.linear(x, weight).sin() * weight[0]


def project_and_wait(x, weight, pause):
    output = project(x, weight)
    pause.call("hold").wait()
    return output


async def project_and_await(x, weight, pause):
    output = project(x, weight)
    await pause.call("hold")
    return output


def project_and_wait_in_backward(x, weight, pause):
    output = project(x, weight)
    output.register_hook(lambda _: pause.call("hold").wait())
    return output


class Pause:
    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    async def hold(self):
        self.reached.set()
        await asyncio.to_thread(self.over.wait, PATIENCE)

    async def until_reached(self):
        await asyncio.to_thread(self.reached.wait, PATIENCE)

    async def end(self):
        self.over.set()


@pytest.mark.parametrize("handler", [project_and_wait, project_and_await, project_and_wait_in_backward])
async def test_a_step_can_come_in_the_middle_of_any_handler(workers, handler):
    worker, local = workers[0], nn.Parameter(batch(1, 4))
    weight, pause = worker.remote(nn.Parameter, batch(1, 4)), workers[1].remote(Pause)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [weight], lr=1.0)
    ours, theirs = leaf(), leaf()

    async def train():
        await aiorpc.backward((await worker.call(handler, ours, weight.by_value(), pause)).sum())

    training = asyncio.create_task(train())
    await pause.call("until_reached")
    await other_trainer_steps(optimizer, lambda x: worker.call(project, x, weight.by_value()))
    assert not training.done()
    await asyncio.gather(pause.call("end"), training)
    project(theirs, local).sum().backward()
    assert not torch.equal(await weight.to_here(), local)
    same([ours.grad, await weight.call(getattr, "grad")], [theirs.grad, local.grad])


def call_back(module, x):
    return module.call("forward", x).wait()


async def test_local_parameters_that_a_worker_used_are_kept_too(workers):
    module, ours, theirs = layer(0), leaf(), leaf()
    local, ref = copy.deepcopy(module), RRef(module)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module.parameters(), lr=1.0)
    output = await workers[0].call(call_back, ref, ours)
    await other_trainer_steps(optimizer, lambda x: workers[0].call(call_back, ref, x))
    await aiorpc.backward(output.square().sum())
    local(theirs).square().sum().backward()
    assert not torch.equal(module[0].weight, local[0].weight)
    same(ours.grad, theirs.grad)


async def test_trainers_in_one_process_share_local_layers(workers):
    head, module = layer(1), await RemoteModule.create(workers[0], layer, (0,))
    local, ours, theirs = nn.Sequential(layer(0), layer(1)), leaf(), leaf()
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [module, head], lr=1.0)

    async def forward(x):
        return head(await module(x))

    with aiorpc.autograd.context() as context:
        loss = (await forward(ours)).square().sum()
        await other_trainer_steps(optimizer, forward)
        await context.backward(loss)
        local(theirs).square().sum().backward()
        assert not torch.equal(head[0].weight, local[1][0].weight)
        same(context.gradients()[ours], theirs.grad)


def consistent(x, weight):
    """The gradient of `x` equals the output, as long as both passes see one weight."""
    return x * weight


async def test_racing_trainers_never_see_a_mixture(workers):
    worker, size = workers[0], 1 << 15
    weight = worker.remote(nn.Parameter, torch.ones(size))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, weight, lr=1.0)

    async def train():
        for _ in range(10):
            with aiorpc.autograd.context() as context:
                x = torch.ones(size, requires_grad=True)
                output = await worker.call(consistent, x, weight.by_value())
                await context.backward(output.sum())
                assert torch.equal(context.gradients()[x], output)
                await optimizer.step()

    await asyncio.gather(*(train() for _ in range(4)))
    same(await weight.to_here(), torch.full((size,), -39.0))


def overwrites_what_it_saved(x):
    return x.exp().add_(1)


async def test_other_changes_in_place_still_raise(workers):
    module = await RemoteModule.create(workers[0], layer, (0,))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
    outputs = [await workers[0].call(overwrites_what_it_saved, leaf()), await module(leaf())]
    module.load_state_dict(layer(1).state_dict())
    await other_trainer_steps(optimizer, module)
    for output in outputs:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            await aiorpc.backward(output.sum())


def checkpointed(module, x, reentrant):
    return checkpoint(module, x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
async def test_a_checkpoint_refuses_to_recompute_with_new_weights(workers, reentrant):
    module = await RemoteModule.create(workers[0], layer, (0,))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
    output = await module.ref.call(checkpointed, leaf(), reentrant)
    await other_trainer_steps(optimizer, module)
    with pytest.raises(RuntimeError, match="would recompute with other weights"):
        await aiorpc.backward(output.sum())


class Slope(nn.Linear):
    def forward(self, x):
        return torch.func.grad(lambda each: nn.functional.linear(each, self.weight).sin().sum())(x)


async def test_a_trained_module_can_use_torch_func(workers):
    local = Slope(4, 4)
    module = await RemoteModule.create(workers[0], local)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
    await other_trainer_steps(optimizer, module)
    local(leaf(5)).square().sum().backward()
    torch.optim.SGD(local.parameters(), lr=1.0).step()
    await assert_same_state(module, local)


def wait_for(events):
    events[0].set()
    assert events[1].wait(PATIENCE)


def two_events():
    return threading.Event(), threading.Event()


async def test_an_unrelated_handler_does_not_hold_a_step_up_for_good(workers):
    module, events = await RemoteModule.create(workers[0], layer, (0,)), workers[0].remote(two_events)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
    blocked = workers[0].call(wait_for, events.by_value())
    await events.call(lambda pair: pair[0].wait(PATIENCE))
    await other_trainer_steps(optimizer, module)
    await asyncio.gather(events.call(lambda pair: pair[1].set()), blocked)


class Unnoticed(torch.optim.SGD):
    """Its step leaves the parameters' versions as they were."""

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data -= each.grad


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, Unnoticed])
@pytest.mark.parametrize("with_call", [False, True])
async def test_each_local_forward_keeps_the_weights_of_its_moment(workers, optimizer_class, with_call):
    weight, pending = nn.Parameter(batch(1, 4)), []
    optimizer = await DistributedOptimizer.create(optimizer_class, [weight], lr=1.0)

    async def forward(x):
        return project(await workers[0].call(torch.clone, x) if with_call else x, weight)

    with aiorpc.autograd.context() as context:
        for seed in range(3):
            ours, theirs = leaf(seed), leaf(seed)
            project(theirs, weight.detach().clone()).sum().backward(inputs=[theirs])
            pending.append((await forward(ours), ours, theirs))
            await other_trainer_steps(optimizer, forward)
        for output, ours, theirs in pending:
            await asyncio.to_thread(output.sum().backward)
            same(context.gradients()[ours] if with_call else ours.grad, theirs.grad)
    assert not isolation.old_values


async def test_a_local_forward_raises_where_its_weights_are_not_kept(workers, monkeypatch):
    monkeypatch.setattr(isolation, "_MAX_OLD_BYTES", 0)
    weight = nn.Parameter(batch(1, 4))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [weight], lr=1.0)

    async def forward(x):
        return project(x, weight)

    async def check(output, steps, message):
        for _ in range(steps):
            await other_trainer_steps(optimizer, forward)
        with pytest.raises(RuntimeError, match=message):
            await aiorpc.backward(output.sum())

    with aiorpc.autograd.context():
        await check(project(leaf(), weight), 3, "modified by an inplace operation")
        await check(project(leaf(), weight.data), 1, r"used a parameter's \.data")
        output = project(leaf(), weight)
        weight.detach().add_(1)
        await check(output, 1, "modified by an inplace operation")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
async def test_a_local_checkpoint_notices_a_step_of_its_weights_and_no_other(workers, reentrant, compiled):
    before, inside = nn.Embedding(2, 4), layer(0)
    run = torch.compile(inside, backend="aot_eager") if compiled else inside

    async def forward_and_step(stepped):
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, stepped.parameters(), lr=1.0)
        output = checkpoint(run, before(torch.arange(2)), use_reentrant=reentrant)
        for each in stepped.parameters():
            each.grad = torch.ones_like(each)
        await optimizer.step()
        return output.sum()

    (await forward_and_step(before)).backward()
    loss = await forward_and_step(inside)
    with pytest.raises(RuntimeError, match="would recompute with other weights"):
        loss.backward()
