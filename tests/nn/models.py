"""Small models, built the same way here and on the workers."""

import copy

import torch
from torch import nn

from aiorpc.nn import split


def layer(seed, inputs=4, outputs=4):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def stack(count=4):
    return nn.Sequential(*map(layer, range(count)))


def batch(seed, rows=6):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))


def gradients_of(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


async def assert_same_state(remote, local):
    torch.testing.assert_close(await remote.state_dict(), local.state_dict())


async def assert_same_gradients(remote, local):
    torch.testing.assert_close(await remote.ref.call(gradients_of), gradients_of(local))


def twins(model, placement):
    """A split copy, and the model."""
    return split(copy.deepcopy(model), placement).wait(), model


def assert_same_split_gradients(ours, theirs, **tolerances):
    found = [
        {
            name: None if (grad := each.grad) is None else grad.clone()
            for name, each in model.named_parameters()
        }
        for model in (ours, theirs)
    ]
    torch.testing.assert_close(*found, **tolerances)


def train_once(model, *args):
    output = model(*args)
    output.square().sum().backward()
    return output


def assert_trains_alike(ours, theirs, rounds=3):
    for seed in range(rounds):
        found = []
        for model in (ours, theirs):
            torch.manual_seed(seed)
            inputs = batch(seed).requires_grad_()
            found.append((train_once(model, inputs * 1), inputs.grad, torch.rand(2)))
        torch.testing.assert_close(*found)
    assert_same_split_gradients(ours, theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
