"""Program order where something fails, is interrupted, or cannot wait. `programs` has the ordinary cases."""

import asyncio
import contextvars
import copy
import gc
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule, split
from aiorpc.optim import DistributedOptimizer, GradScaler
from aiorpc.order import fence
from tests.nn.models import assert_same_state, batch, gradients_of, layer
from tests.support import PATIENCE, TOKEN, eventually, stat_reaches

same = torch.testing.assert_close


class Faulty(nn.Linear):
    """Its backward lags behind the calls that follow it, and then fails if it is told to."""

    fails = False

    def __init__(self, seconds=0.05):
        super().__init__(4, 4)
        self.seconds = seconds

    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(self.lag)
        return y * 1

    def lag(self, _):
        time.sleep(self.seconds)
        if self.fails:
            raise ArithmeticError("no gradient today")


async def two_stages(workers, kind=torch.optim.SGD, *, fails=False):
    local = nn.Sequential(Faulty(), layer(1))
    local[0].fails = fails
    stages = [await RemoteModule.create(*each) for each in zip(workers, local, strict=False)]
    model = Pipeline(stages, microbatches=2)
    return model, await DistributedOptimizer.create(kind, [model], lr=0.1), local


@pytest.mark.parametrize("has_failed_already", [False, True])
@pytest.mark.parametrize("in_a_pipeline", [False, True])
async def test_a_failed_backward_stops_the_clipping_and_the_step(workers, in_a_pipeline, has_failed_already):
    model, optimizer, local = await two_stages(workers, fails=True)
    if in_a_pipeline:
        backward = model.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
    else:
        backward = aiorpc.backward((await model(batch(0))).sum())
    if has_failed_already:
        await eventually(backward.done)
    optimizer.clip_grad_norm_(1.0)
    step, zeroed = optimizer.step(), optimizer.zero_grad()
    with pytest.raises(ArithmeticError):
        await step
    await zeroed
    await assert_same_state(model, local)  # Having seen the failure, the task goes on.


@pytest.mark.parametrize("reader", ["forward", "by_ref", "pipeline", "state_dict", "optimizer"])
async def test_what_reads_the_weights_after_a_skipped_step_fails(workers, reader):
    model, optimizer, local = await two_stages(workers, fails=True)
    first, second = model.stages
    read = {
        "forward": lambda: second(batch(0)),
        "by_ref": lambda: second(first.remote(batch(0)).by_value()),
        "pipeline": lambda: model(batch(0)),
        "state_dict": model.state_dict,
        "optimizer": optimizer.state_dict,
    }[reader]
    for waits in (False, True):
        aiorpc.backward((await model(batch(0))).sum())
        step = optimizer.step()
        if waits:
            await eventually(step.done)
        with pytest.raises(ArithmeticError):
            await read()
        await assert_same_state(model, local)


async def test_a_failure_that_has_been_seen_stops_only_what_was_started_before(workers):
    model, optimizer, local = await two_stages(workers, fails=True)
    backward, step = aiorpc.backward((await model(batch(0))).sum()), optimizer.step()
    with pytest.raises(ArithmeticError):
        await backward
    await eventually(step.done)
    await assert_same_state(model, local)
    await optimizer.step()  # With what the pass had added, as in one process.
    assert not torch.equal((await model.state_dict())["1.1.bias"], local[1][1].bias)


async def test_a_failure_that_nobody_sees_is_logged(workers, logged_errors):
    async def train():
        model, optimizer, _ = await two_stages(workers, fails=True)
        model.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
        await eventually(optimizer.step().done)

    await asyncio.create_task(train())
    await eventually(lambda: gc.collect() is None or logged_errors)
    assert len(logged_errors) == 1 and "no gradient today" in logged_errors.pop()


async def test_a_step_is_not_taken_after_clipping_has_raised_or_a_pass_was_cancelled(workers):
    model, optimizer, local = await two_stages(workers)
    await aiorpc.backward((await model(batch(0))).sum() * torch.inf)
    optimizer.clip_grad_norm_(1.0, error_if_nonfinite=True)
    with pytest.raises(RuntimeError, match="norm is"):
        await optimizer.step()
    backward, step = aiorpc.backward((await model(batch(0))).sum()), optimizer.step()
    backward.cancel()
    with pytest.raises(RuntimeError, match="cancelled"):
        await step
    await assert_same_state(model, local)


async def test_a_cancelled_pass_leaves_no_graph_on_the_workers(workers):
    model, _, _ = await two_stages(workers)
    backward = aiorpc.backward((await model(batch(0))).sum())
    await asyncio.sleep(0.01)  # Into the pass, most of the time.
    backward.cancel()
    for worker in workers:
        await stat_reaches(worker, "graphs", 0)


class RefusingVectors(torch.optim.SGD):
    def step(self):
        if len(self.param_groups[0]["params"]) == 4:
            raise ArithmeticError("not on this worker")
        super().step()


async def test_a_half_taken_step_fails_the_next_forward(workers):
    model, optimizer, _ = await two_stages(workers)
    optimizer = await DistributedOptimizer.create(RefusingVectors, [model], lr=0.1)
    aiorpc.backward((await model(batch(0))).sum())
    optimizer.step()
    with pytest.raises(ArithmeticError):
        await model.stages[0](batch(0))


async def test_another_task_can_use_a_delayed_ref(workers):
    model, optimizer, local = await two_stages(workers)
    refs = asyncio.Queue()

    async def consume():
        return await (await refs.get()).to_here()

    consumer = asyncio.create_task(consume())
    aiorpc.backward((await model(batch(0))).sum())
    optimizer.step()
    refs.put_nowait(model.stages[0].remote(batch(1)))
    created = RemoteModule.create(workers[0], nn.ReLU)
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    same(await consumer, local[0](batch(1)))
    await created


def weight_of(parameter):
    return parameter.local_value().detach()


async def test_any_handler_comes_after_the_step_of_a_bare_parameter(workers):
    weight = workers[0].with_options(grad=False).remote(nn.Parameter, torch.ones(2))
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [weight], lr=0.25)
    for expected in (0.75, 0.5):
        optimizer.zero_grad()
        aiorpc.backward(await weight.call(torch.sum))
        optimizer.clip_grad_norm_(10.0)
        optimizer.step()
        same(await workers[0].call(weight_of, weight), torch.full((2,), expected))


async def test_a_context_may_end_before_its_pass_and_its_step(workers):
    model, optimizer, local = await two_stages(workers)
    with aiorpc.autograd.context():
        aiorpc.backward((await model(batch(0))).sum())
        optimizer.step()
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    await assert_same_state(model, local)


async def test_a_local_layer_refuses_to_run_ahead_of_its_step_on_the_loop(workers):
    local = nn.Sequential(layer(0), Faulty())
    first, last = copy.deepcopy(local[0]), await RemoteModule.create(workers[0], local[1])
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [first, last], lr=0.1)
    aiorpc.backward((await last(first(batch(0)))).sum())
    step = optimizer.step()
    for use in (lambda: first(batch(1)), first.state_dict, lambda: first[0].weight.grad):
        with pytest.raises(RuntimeError, match=r"await optimizer\.step"):
            use()
    await step
    assert {type(each) for each in first.parameters()} == {nn.Parameter}
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    same(first(batch(1)), local[0](batch(1)))


async def test_a_split_model_waits_for_its_step_on_the_loop(workers):
    local = nn.Sequential(layer(0), Faulty(0.01))
    model = await split(copy.deepcopy(local), {"1": workers[0]})
    ours = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for step in range(3):
        ours.zero_grad(), theirs.zero_grad()
        aiorpc.backward(model(batch(step)).sum()), local(batch(step)).sum().backward()
        ours.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(local.parameters(), 0.1)
        ours.step(), theirs.step()
    same(model.state_dict(), local.state_dict())


async def test_torchs_tools_refuse_to_run_ahead_of_their_backward_on_the_loop(workers):
    first, other, last = layer(0), layer(1), await RemoteModule.create(workers[0], Faulty)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (first, other)]
    backward = aiorpc.backward((await last(first(batch(0)))).sum())
    for tool in (optimizers[0].step, first.zero_grad):
        with pytest.raises(RuntimeError, match="Await that first"):
            tool()
    optimizers[1].step()
    await backward
    optimizers[0].step()


@pytest.mark.parametrize("in_a_pipeline", [False, True])
def test_torchs_tools_wait_for_their_backward_on_a_thread(plain_workers, in_a_pipeline):
    local = nn.Sequential(layer(0), Faulty(0.02))
    first, last = copy.deepcopy(local[0]), RemoteModule.create(plain_workers[0], local[1]).wait()
    pipeline = Pipeline([last], microbatches=1)

    def backward(x):
        if in_a_pipeline:
            return pipeline.forward_backward(first(x), target=x, loss_fn=mse_loss)
        return aiorpc.backward(mse_loss(last(first(x)).wait(), x))

    for module, start in (first, backward), (local[0], lambda x: mse_loss(local(x), x).backward()):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        start(batch(0)), module.zero_grad()
        start(batch(1)), nn.utils.clip_grad_norm_(module.parameters(), 0.01), optimizer.step()
    same(first.state_dict(), local[0].state_dict())
    optimizer = torch.optim.SGD(first.parameters(), lr=0.1)
    last.ref.call(setattr, "fails", True)
    backward(batch(2))
    with pytest.raises(ArithmeticError):
        optimizer.step()
    same(first.state_dict(), local[0].state_dict())


async def test_no_worker_steps_once_one_is_known_to_be_lost(workers):
    first = await RemoteModule.create(workers[0], layer(0))
    async with aiorpc.connect(workers[1].address, token=TOKEN, allow_code=True) as client:
        last = await RemoteModule.create(client, layer(1))
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, [first, last], lr=0.1)
        await aiorpc.backward((await last(await first(batch(0)))).sum())
    with pytest.raises(aiorpc.RefLost):
        await optimizer.step()
    await assert_same_state(first, layer(0))


class Interrupting(nn.Linear):
    """Its backward sends Ctrl-C to the caller, and goes on when it is let go."""

    def __init__(self, pid):
        super().__init__(4, 4)
        self.pid, self.released = pid, threading.Event()

    def forward(self, x):
        y = super().forward(x)
        y.register_hook(self.interrupt)
        return y * 1

    def interrupt(self, _):
        time.sleep(0.05)
        os.kill(self.pid, signal.SIGINT)
        self.released.wait(PATIENCE)


def test_ctrl_c_in_a_waited_backward_leaves_no_late_gradient(plain_workers):
    worker, first = plain_workers[0], layer(0)
    last = RemoteModule.create(worker, Interrupting, (os.getpid(),)).wait()
    loss = last(first(batch(0))).wait().sum()
    with pytest.raises(KeyboardInterrupt):
        contextvars.Context().run(lambda: aiorpc.backward(loss).wait())
    last.ref.call(lambda module: module.released.set()).wait()
    deadline = time.monotonic() + PATIENCE
    while worker.stats().wait()["calls_in_flight"]:
        assert time.monotonic() < deadline
    assert {*last.ref.call(gradients_of).wait().values(), *gradients_of(first).values()} == {None}


@pytest.mark.parametrize("awaits_backward", [False, True])
async def test_steps_in_tasks_of_their_own_keep_their_order(workers, awaits_backward):
    model, optimizer, local = await two_stages(workers)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)

    async def step():
        optimizer.zero_grad()
        backward = aiorpc.backward((await model(batch(0))).sum())
        if awaits_backward:
            await backward
        optimizer.clip_grad_norm_(0.5)
        optimizer.step()

    for _ in range(2):
        await asyncio.create_task(step())
        theirs.zero_grad()
        local(batch(0)).sum().backward()
        nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        theirs.step()
    await assert_same_state(model, local)


async def test_a_step_waits_for_the_pass_of_a_task_that_has_ended(workers):
    model, optimizer, local = await two_stages(workers)

    async def accumulate():
        aiorpc.backward((await model(batch(0))).sum())

    await asyncio.create_task(accumulate())
    await optimizer.step()
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    await assert_same_state(model, local)


async def test_a_method_of_ones_own_comes_after_a_backward(workers):
    model, _, local = await two_stages(workers)
    aiorpc.backward((await model(batch(0))).sum())
    local(batch(0)).sum().backward()
    same(await model.stages[0].ref.call(gradients_of), gradients_of(local[0]))


def test_the_gradient_of_any_tensor_waits_for_its_backward(plain_workers):
    local, found = Faulty(), []
    remote = RemoteModule.create(plain_workers[0], local).wait()
    for forward, backward in (lambda x: remote(x).wait(), aiorpc.backward), (local, torch.autograd.backward):
        for reads_the_leaf in True, False:
            leaf = batch(0).requires_grad_()
            (doubled := leaf * 2).retain_grad()
            backward(forward(doubled).sum())
            found.append((leaf if reads_the_leaf else doubled).grad)
    same(found[:2], found[2:])


async def test_a_cancelled_step_still_guards_local_parameters(workers):
    body, head = await RemoteModule.create(workers[0], Faulty(0.2)), layer(1)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [body, head], lr=0.1)
    aiorpc.backward(head(await body(batch(0))).sum())
    optimizer.step().cancel()
    with pytest.raises(RuntimeError, match="Await that first"):
        head(batch(0))
    await optimizer.zero_grad()
    assert not torch.equal(head[0].weight, layer(1)[0].weight)


async def test_a_loop_that_never_waits_keeps_a_bounded_list(workers):
    local = nn.Sequential(layer(0))
    model = Pipeline([await RemoteModule.create(workers[0], local[0])], microbatches=1)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        model.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
        optimizer.step()
        theirs.zero_grad()
        mse_loss(local(batch(0)), batch(1)).backward()
        theirs.step()
    assert len(fence.unfinished()) < 80
    await assert_same_state(model, local)


async def test_a_pass_takes_its_seeds_as_they_were(workers):
    local, seed = Faulty(), torch.ones(6, 4)
    remote = await RemoteModule.create(workers[0], local)
    for output in await asyncio.gather(remote(batch(0)), remote(batch(0))):
        aiorpc.backward(output, seed)
    seed.zero_()
    (2 * local(batch(0))).sum().backward()
    same(await remote.ref.call(gradients_of), gradients_of(local))


@pytest.mark.parametrize(("unscales", "updates"), [(True, False), (False, False), (False, True)])
async def test_a_scaler_goes_on_after_a_failed_backward(workers, unscales, updates):
    model, optimizer, local = await two_stages(workers, fails=True)
    scaler = GradScaler(init_scale=4.0)

    async def step():
        optimizer.zero_grad()
        aiorpc.backward(scaler.scale((await model(batch(0))).sum()))
        if unscales:
            scaler.unscale_(optimizer)
        stepped = scaler.step(optimizer)
        if updates:
            scaler.update()
        await stepped

    with pytest.raises(ArithmeticError):
        await step()
    await model.stages[0].ref.call(setattr, "fails", False)
    await step()
    local[0].fails = False
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    await assert_same_state(model, local)
    assert scaler.get_scale() == 4.0
