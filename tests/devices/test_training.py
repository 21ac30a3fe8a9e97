"""Gradients return to their tensors' devices, whatever those met on the way."""

import asyncio
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule, split
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.autograd import masks, programs
from tests.nn.models import (
    assert_same_gradients,
    assert_same_split_gradients,
    assert_same_state,
    batch,
    gradients_of,
    layer,
)

same = torch.testing.assert_close


@pytest.mark.parametrize("is_mapped", [False, True])
async def test_every_pair_of_devices_has_its_gradient(workers, mapped, device, second, is_mapped):
    client, places = mapped if is_mapped else workers[0], ["cpu", device, second]
    for here in places:
        for there in places:
            x = torch.randn(4).to(here).requires_grad_()
            y = await client.call(lambda x, there: x.to(there).square(), x, there)
            await aiorpc.backward(y.sum())
            same(x.grad, 2 * x.detach())


async def test_a_module_on_a_device_gets_its_gradients(workers, device):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,), device=device)
    await aiorpc.backward((await remote(batch(0))).square().sum())
    local(batch(0)).square().sum().backward()
    await assert_same_gradients(remote, local)


async def test_a_module_by_value_sends_its_gradients_to_its_device(workers, device, second):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,), device=device)
    output = await workers[1].call(lambda m, x: m.to(second)(x.to(second)), remote.ref.by_value(), batch(0))
    await aiorpc.backward(output.square().sum())
    local(batch(0)).square().sum().backward()
    await assert_same_gradients(remote, local)


async def test_a_module_that_is_an_argument_may_be_moved(workers, device):
    ours, theirs = layer(0), layer(0)
    output = await workers[1].call(lambda m, x: m(x) + m.to(device)(x.to(device)).cpu(), ours, batch(0))
    await aiorpc.backward(output.square().sum())
    (2 * theirs(batch(0))).square().sum().backward()
    same(gradients_of(ours), gradients_of(theirs))


async def test_a_pipeline_with_a_tie_and_a_scaler_steps_as_one_process(workers, device, second):
    local = nn.Sequential(layer(0), layer(1), layer(0))
    local[2][0].weight = local[0][0].weight
    places = zip(workers, (0, 1, 0), (device, "cpu", second), strict=True)
    stages = [await RemoteModule.create(w, layer, (seed,), device=at) for w, seed, at in places]
    model, tied = (
        Pipeline(stages, microbatches=2),
        [(stages[0].parameter("0.weight"), stages[2].parameter("0.weight"))],
    )
    ours = await DistributedOptimizer.create(torch.optim.SGD, [model], tied=tied, lr=0.1, momentum=0.9)
    theirs, scaler = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9), GradScaler()
    for step in range(3):
        ours.zero_grad(), theirs.zero_grad()
        await aiorpc.backward(scaler.scale((await model(batch(step).to(device))).square().mean()))
        local(batch(step)).square().mean().backward()
        scaler.unscale_(ours)
        same(await ours.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(local.parameters(), 0.1))
        await scaler.step(ours)
        scaler.update(), theirs.step()
    for stage, expected in zip(stages, local, strict=True):
        await assert_same_state(stage, expected)


async def test_a_pending_graph_keeps_the_weights_that_it_saw(workers, device):
    local = nn.Sequential(layer(0), layer(1), layer(2))
    remote = await RemoteModule.create(workers[0], local, device=device)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.5)
    early = await remote(batch(0))
    await aiorpc.backward((await remote(batch(1))).sum())
    await asyncio.gather(optimizer.step(), optimizer.zero_grad())
    await aiorpc.backward(early.square().sum())
    local(batch(0)).square().sum().backward()
    await assert_same_gradients(remote, local)


async def test_plain_backward_on_the_loop_is_refused_before_anything_is_sent(mapped, device, second):
    local, remote = layer(0), await RemoteModule.create(mapped, layer, (0,), device=second)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.1)
    loss = (await remote(batch(0).to(device))).square().sum()
    zeroed = optimizer.zero_grad()
    for _ in range(2):  # While the optimizer is at work, and after.
        with pytest.raises(RuntimeError, match=r"aiorpc\.backward"):
            loss.backward(retain_graph=True)
        await zeroed
    await aiorpc.backward(loss)
    local(batch(0)).square().sum().backward()
    same(await remote.ref.call(gradients_of), gradients_of(local), check_device=False)


async def test_plain_backward_on_the_loop_trains_a_fetched_module(mapped, device, second):
    local, remote = layer(0), await RemoteModule.create(mapped, layer, (0,), device=second)
    (await remote.ref.to_here())(batch(0).to(device)).square().sum().backward()
    local(batch(0)).square().sum().backward()
    same(await remote.ref.call(gradients_of), gradients_of(local), check_device=False)


@pytest.mark.parametrize("cache_enabled", [False, True])
async def test_the_devices_autocast_crosses_a_call(workers, device, cache_enabled):
    def linear(x):
        return nn.functional.linear(x.to(device), x.to(device)).cpu(), torch.is_autocast_cache_enabled()

    with torch.autocast(device.type, torch.float16, cache_enabled=cache_enabled):
        expected, pending = linear(batch(0)), workers[0].call(linear, batch(0))
    assert expected[0].dtype is torch.float16
    same(await pending, expected)
    assert (await workers[0].call(linear, batch(0)))[0].dtype is torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
async def test_the_devices_generator_gives_overlapping_checkpoints_their_masks(workers, device, reentrant):
    await masks.check_overlapping_checkpoints(workers[0], device, reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_devices_generator_is_replayed_for_a_checkpoint_around_a_call(plain_workers, device, reentrant):
    def forward(x):
        return plain_workers[0].call(lambda x: masks.dropout(x.to(device)), x).wait().to(device) * scale

    x, scale = (torch.ones(256, device=device, requires_grad=True) for _ in range(2))
    y = checkpoint(forward, x, use_reentrant=reentrant)
    y.sum().backward()
    same((x.grad, scale.grad), (y.detach(), y.detach()))


def test_random_programs_have_the_gradients_of_one_process(plain_workers, device, second):
    programs.check_all(plain_workers, range(20), ["cpu", device, second])


async def test_a_split_model_on_mixed_devices_steps_as_one_process(workers, device, second):
    local = nn.Sequential(layer(0), layer(1), layer(2), layer(0))
    local[3][0].weight = local[0][0].weight
    placement = {"0": (workers[0], device), "2": workers[0], "3": (workers[1], second)}
    model = await split(copy.deepcopy(local), placement)
    ours = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1, momentum=0.9)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        ours.zero_grad(), theirs.zero_grad()
        for each in (model, local):
            each(batch(step)).square().mean().backward()
        assert_same_split_gradients(model, local)
        await ours.step()
        theirs.step()
    same(model.state_dict(), local.state_dict())


async def test_the_callers_autocast_applies_on_a_parts_device(workers, device):
    model = await split(nn.Sequential(nn.Linear(4, 4)), {"0": (workers[0], device)})
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.ones(2, 4)).dtype is torch.bfloat16


async def test_forward_backward_on_mixed_devices(workers, device, second):
    local = nn.Sequential(layer(0), layer(1), layer(2))
    places = zip(workers, range(3), (device, "cpu", second), strict=True)
    stages = [await RemoteModule.create(w, layer, (seed,), device=at) for w, seed, at in places]
    ours, theirs = batch(0).to(device).requires_grad_(), batch(0).requires_grad_()
    pipeline, loss_fn = Pipeline(stages, microbatches=3), nn.functional.mse_loss
    loss = await pipeline.forward_backward(ours, target=batch(1), loss_fn=loss_fn)
    (expected := loss_fn(local(theirs), batch(1))).backward()
    same((loss, ours.grad.cpu()), (expected, theirs.grad))
    for stage, each in zip(stages, local, strict=True):
        await assert_same_gradients(stage, each)
