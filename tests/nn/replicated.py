"""What the tests of data-parallel training share. The oracle is a copy of the model in this process."""

import asyncio
import copy

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(rows, *shape):
    return torch.randn(rows, *(shape or (4,)), dtype=torch.float64)


async def replicate(clients, model, **options):
    """Returns the group, and the oracle."""
    model = model.double()
    return await DataParallel.create(clients, model, **options), copy.deepcopy(model)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


async def on_each(group, fn, *args):
    return await asyncio.gather(*(replica.ref.call(fn, *args) for replica in group.replicas))


async def assert_same_gradients(group, oracle):
    found = await on_each(group, gradients)
    torch.testing.assert_close(found[0], gradients(oracle))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


async def step_both(group, oracle, *args, loss=lambda output: output.square().mean(), **kwargs):
    output, expected = await group(*args, **kwargs), oracle(*args, **kwargs)
    torch.testing.assert_close(output, expected)
    await aiorpc.backward(loss(output))
    loss(expected).backward()


async def assert_trains(group, oracle, *args, **options):
    """Three steps, because DDP rebuilds its buckets after the first."""
    for _ in range(3):
        oracle.zero_grad()
        await on_each(group, nn.Module.zero_grad)
        await step_both(group, oracle, *args, **options)
        await assert_same_gradients(group, oracle)


async def failure_of(awaitable, kind, match):
    """The promise is an error within 15 s, so waiting longer is a failure of another type."""
    with pytest.raises(kind, match=match) as caught:
        await asyncio.wait_for(awaitable, 15)
    return caught.value
