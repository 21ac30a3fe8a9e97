import copy

import pytest
import torch
from torch import nn
from torch.autograd import functional, gradgradcheck
from torch.func import functional_call

import aiorpc
from aiorpc.nn import RemoteModule
from tests.autograd.test_backward import leaf, same
from tests.nn.models import gradients_of


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def curved(x, y):
    return (x * y).sin() * x, y.exp()


def nested(peer, x, y):
    return aiorpc.current().peers[peer].call(curved, x.tanh(), y).wait()


@pytest.mark.parametrize("way", ["call", "nested", "by value", "callback"])
def test_gradgradcheck(plain_workers, way):
    a, b, _ = plain_workers
    function = {
        "call": lambda x, y: a.call(curved, x, y).wait(),
        "nested": lambda x, y: a.call(nested, b.name, x, y).wait(),
        "by value": lambda x, y: a.call(curved, b.remote(torch.cos, x).by_value(), y).wait(),
        "callback": lambda x, y: a.call(curved, aiorpc.RRef(x.cos()).by_value(), y).wait(),
    }[way]
    assert gradgradcheck(function, [torch.randn(2, dtype=torch.float64, requires_grad=True) for _ in "xy"])


async def test_the_fourth_derivative(workers):
    x = leaf()
    value = await workers[1].call(torch.sin, workers[0].remote(torch.mul, x, 2).by_value())
    for _ in range(4):
        (value,) = await aiorpc.grad(value.sum(), x, create_graph=True)
    same(value, 16 * (2 * x).sin())


def test_hessians_and_their_products(plain_workers):
    def ours(x):
        return plain_workers[0].call(theirs, x).wait()

    def theirs(x):
        return (x.sin() * x.roll(1)).sum()

    x, v = torch.randn(2, 4)
    same(functional.hvp(ours, x, v), functional.hvp(theirs, x, v))
    same(functional.hessian(ours, x), functional.hessian(theirs, x))


def penalized(critic, x):
    score = critic(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + 10 * (slope.norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize("way", ["remote module", "argument", "fetched", "by value"])
def test_a_gradient_penalty(plain_workers, way):
    a, b, _ = plain_workers
    theirs, ours, x = network(), network(), torch.randn(4, 3, requires_grad=True)
    remote = RemoteModule.create(a, ours).wait()
    critic = {
        "remote module": lambda x: remote(x).wait(),
        "argument": lambda x: a.call(ours, x).wait(),
        "fetched": lambda x: remote.ref.to_here().wait()(x),
        "by value": lambda x: b.call(nn.Sequential.forward, remote.ref.by_value(), x).wait(),
    }[way]
    penalized(critic, x).backward()
    found, x.grad = x.grad, None
    penalized(theirs, x).backward()
    same(found, x.grad)
    same(
        gradients_of(ours) if way == "argument" else remote.ref.call(gradients_of).wait(),
        gradients_of(theirs),
    )


def test_training_with_a_penalty(plain_workers):
    local = network()
    remote = RemoteModule.create(plain_workers[0], local).wait()
    ours = aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.01).wait()
    theirs = torch.optim.SGD(local.parameters(), lr=0.01)
    for _ in range(5):
        x, losses = torch.randn(4, 3, requires_grad=True), []
        for optimizer, critic in ((ours, lambda x: remote(x).wait()), (theirs, local)):
            optimizer.zero_grad()
            losses.append(penalized(critic, x))
            losses[-1].backward()
            optimizer.step()
        same(*losses)
    ours.zero_grad().wait()


def adapted_loss(weights, forward, support, query):
    for _ in range(2):
        slopes = torch.autograd.grad(
            forward(weights, support).square().mean(), [*weights.values()], create_graph=True
        )
        weights = {
            name: each - 0.1 * slope for (name, each), slope in zip(weights.items(), slopes, strict=True)
        }
    return forward(weights, query).square().mean()


def test_maml_through_a_remote_module(plain_workers):
    local, (support, query) = network(), torch.randn(2, 4, 3)
    ref = plain_workers[0].remote(copy.copy, local)
    weights = ref.call(lambda module: {name: each * 1 for name, each in module.named_parameters()}).wait()
    adapted_loss(weights, lambda *args: ref.call(functional_call, *args).wait(), support, query).backward()
    own = dict(local.named_parameters())
    adapted_loss(own, lambda *args: functional_call(local, *args), support, query).backward()
    same(ref.call(gradients_of).wait(), gradients_of(local))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
async def test_a_workers_grad_can_be_differentiated(workers):
    def norm(module):
        found = sum(each.grad.square().sum() for each in module.parameters())
        module.zero_grad()
        return found

    local, x = network(), torch.randn(4, 3, requires_grad=True)
    remote = await RemoteModule.create(workers[0], local)
    await aiorpc.backward((await remote(x)).square().sum(), create_graph=True)
    found = await aiorpc.grad(await remote.ref.call(norm), x)
    local(x).square().sum().backward(create_graph=True)
    x.grad = None
    same(found, torch.autograd.grad(norm(local), x))


async def test_a_second_derivative_that_needs_no_call_does_not_block_the_loop(workers):
    head, x = nn.Linear(3, 1), torch.randn(4, 3, requires_grad=True)
    hidden = await workers[0].call(torch.sin, x)
    (slope,) = torch.autograd.grad(head(hidden).sum(), head.weight, create_graph=True)
    await aiorpc.backward(slope.sum())
    same(x.grad, x.cos())
