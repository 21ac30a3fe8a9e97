import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.nn.models import batch, layer

SETTINGS = {"init_scale": 1000.3, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 2}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("fused", [False, True])
async def test_it_equals_torchs_step_for_step(workers, clips, fused):
    local = nn.ModuleList(map(layer, range(3)))
    here, remote = layer(2), [await RemoteModule.create(workers[at], local[at]) for at in range(2)]
    ours = await DistributedOptimizer.create(torch.optim.Adam, [*remote, here], lr=0.1, fused=fused)
    theirs = torch.optim.Adam(local.parameters(), lr=0.1, fused=fused)
    scaler, twin = GradScaler("cpu", **SETTINGS), torch.amp.GradScaler("cpu", **SETTINGS)
    for step, bad in enumerate([None, None, 0, None, 1, 2, None, None, None]):
        factors = torch.tensor([(torch.inf, torch.nan)[at % 2] if at == bad else 1.0 for at in range(3)])
        ours.zero_grad(), theirs.zero_grad()
        outputs = [*[await each(batch(step)) for each in remote], here(batch(step))]
        await aiorpc.backward(scaler.scale(torch.stack(outputs).sum((1, 2)) @ factors))
        twin.scale(torch.stack([each(batch(step)) for each in local]).sum((1, 2)) @ factors).backward()
        if clips:
            scaler.unscale_(ours), twin.unscale_(theirs)
            norms = await ours.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(local.parameters(), 1.0)
            assert_close(*norms, equal_nan=True)
        await scaler.step(ours)
        twin.step(theirs)
        scaler.update(), twin.update()
        assert scaler.state_dict() == twin.state_dict()
        scaler = GradScaler()
        scaler.load_state_dict(twin.state_dict())
    found = [*[await each.state_dict() for each in remote], here.state_dict()]
    assert_close(found, [each.state_dict() for each in local])
    assert_close((await ours.state_dict())["state"], theirs.state_dict()["state"])


async def test_a_pipelines_loss_function_scales(workers):
    local, scaler = nn.Sequential(layer(0), layer(1)), GradScaler()
    pipeline = Pipeline(
        [await RemoteModule.create(workers[at], local[at]) for at in range(2)], microbatches=2
    )
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, pipeline, lr=0.5)
    await pipeline.forward_backward(batch(0), target=batch(1), loss_fn=lambda *x: scaler.scale(mse_loss(*x)))
    await scaler.step(optimizer)
    mse_loss(local(batch(0)), batch(1)).backward()
    torch.optim.SGD(local.parameters(), lr=0.5).step()
    assert_close(await pipeline.state_dict(), local.state_dict())


async def test_disabled_it_only_steps(workers):
    remote, scaler = await RemoteModule.create(workers[0], layer(0)), GradScaler(enabled=False)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.5)
    await aiorpc.backward(scaler.scale((await remote(batch(0))).sum()))
    await scaler.step(optimizer)
    scaler.update()
    (local := layer(0))(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.5).step()
    assert_close(await remote.state_dict(), local.state_dict())
    assert (scaler.get_scale(), scaler.state_dict()) == (1.0, {})


async def test_calls_out_of_order_are_refused(workers):
    remote, scaler = await RemoteModule.create(workers[0], layer(0)), GradScaler()
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.5)
    with pytest.raises(RuntimeError, match="needs a step"):
        scaler.update()
    await aiorpc.backward(scaler.scale((await remote(batch(0))).sum()))
    stepped = scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="have been unscaled"):
        scaler.unscale_(optimizer)
    await stepped
    with pytest.raises(TypeError, match="not SGD"):
        scaler.step(torch.optim.SGD(layer(0).parameters()))
    with pytest.raises(ValueError, match="growth factor"):
        GradScaler(growth_factor=1)


async def test_it_steps_only_with_gradients_that_it_has_unscaled(workers):
    module, scaler = await RemoteModule.create(workers[0], layer(0)), GradScaler()
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [module], lr=0.1)
    with pytest.raises(RuntimeError, match="no gradients"):
        await scaler.step(optimizer)
    scaler.update(4)
    async with aiorpc.autograd.context() as first:
        await aiorpc.backward(scaler.scale((await module(batch(0))).sum()))
        async with aiorpc.autograd.context():
            await scaler.unscale_(optimizer, first)
            with pytest.raises(RuntimeError, match="same context"):
                scaler.step(optimizer)
            await scaler.step(optimizer, first)
    local = layer(0)
    local(batch(0)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    assert_close(await module.state_dict(), local.state_dict())
