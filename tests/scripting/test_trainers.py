"""Pipelines and replicas follow the script's variables, and send the gradients of its leaves home."""

import pytest
import torch

import aiorpc
from aiorpc.nn import DataParallel, Pipeline, RemoteModule
from tests.scripting.test_methods import SCRIPT


async def pipeline(run, workers):
    model = Pipeline([await RemoteModule.create(each, run.Scaled) for each in workers[:2]], microbatches=2)
    return lambda x: model.forward_backward(x, target=x, loss_fn=torch.nn.functional.mse_loss)


def with_backward(model):
    async def step(x):
        await aiorpc.backward(loss := torch.nn.functional.mse_loss(await model(x), x))
        return loss

    return step


async def called_pipeline(run, workers):
    stages = [await RemoteModule.create(each, run.Scaled) for each in workers[:2]]
    return with_backward(Pipeline(stages, microbatches=2))


async def replicas(run, workers):
    return with_backward(await DataParallel.create(workers[:2], run.both))


@pytest.mark.parametrize("make", [pipeline, called_pipeline, replicas])
async def test_a_step_is_that_of_one_process(run, workers, make):
    step = await make(run(SCRIPT)("def both(): return torch.nn.Sequential(Scaled(), Scaled())"), workers)
    for run.factor in (1, 2):
        x = torch.rand(4, 2)
        expected = torch.nn.functional.mse_loss(run.both()(x), x)
        torch.testing.assert_close(await step(x), expected)
        torch.testing.assert_close(run.leaf.grad, *torch.autograd.grad(expected, run.leaf))
        run("leaf.grad = None; leaf.data += 1")
