"""A leaf's hooks see what they would in one process."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aiorpc

pytestmark = pytest.mark.filterwarnings("ignore:.*hook")

Scaled = collections.namedtuple("Scaled", "value scale")


class Clipping(nn.Module):
    def __init__(self, limit=100):
        super().__init__()
        self.weight, self.limit = nn.Parameter(torch.ones(1)), limit
        self.weight.register_hook(self.clip)

    def clip(self, grad):
        return grad.clamp(-self.limit, self.limit)

    def forward(self, x):
        return Scaled(x * self.weight, self.weight)


def clip(grad):
    return grad.clamp(-1, 1)


def gradient_of(module):
    return module.weight.grad


def through_a_fetch(ref, x):
    return ref.to_here().wait()(x)


def double_first(x, _unused):
    return x * 2


async def test_a_hooked_parameter_in_a_result_gets_its_gradient(workers):
    module = workers[0].remote(Clipping)
    value, scale = await module.call("forward", torch.ones(1))
    await aiorpc.backward((value + 10 * scale).sum())
    assert_close(await module.call(gradient_of), torch.tensor([11.0]))


def train_copy(pair):
    (pair.scale(torch.tensor([5.0])).value).sum().backward()
    return pair.value.grad


async def test_a_module_takes_its_hooks_along_though_its_parameter_comes_first(workers):
    module = Clipping(limit=1)
    kept = workers[0].with_options(grad=False).remote(copy.copy, Scaled(module.weight, module))
    assert_close(await kept.call(train_copy), torch.tensor([1.0]))


@pytest.mark.parametrize("is_fetched_twice", [False, True])
async def test_a_fetched_modules_hook_sees_the_whole_gradient(workers, is_fetched_twice):
    module = nn.Linear(1, 1, bias=False)
    module.weight.register_hook(clip)
    ref, x = aiorpc.RRef(module), torch.ones(1)
    first = await workers[0].call(through_a_fetch, ref, 5 * x)
    second = await workers[1].call(through_a_fetch, ref, -4.5 * x) if is_fetched_twice else module(-4.5 * x)
    with pytest.raises(RuntimeError, match="came in parts"):
        await aiorpc.grad(first + second, module.weight, retain_graph=True)
    await aiorpc.backward((first + second).sum())
    assert_close(module.weight.grad, torch.tensor([[0.5]]))


def append_triple(x, log):
    log.call("append", x * 3).wait()


async def test_grad_follows_a_tensor_that_a_callback_has_kept(workers):
    log, x = [], torch.ones(2, requires_grad=True)
    await workers[0].call(append_triple, x, aiorpc.RRef(log))
    assert_close(await aiorpc.grad(log.pop().sum() + x.sum(), x), (torch.full((2,), 4.0),))


async def test_an_unused_argument_runs_no_hook_and_no_checkpoint(workers):
    x, leaf, layer, runs = torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2)), nn.Linear(2, 2), []
    leaf.register_post_accumulate_grad_hook(runs.append)
    leaf.sum().backward()
    for unused in leaf, checkpoint(layer, x, use_reentrant=True):
        await aiorpc.backward((await workers[0].call(double_first, x, unused)).sum())
    assert (len(runs), layer.bias.grad) == (1, None)
    leaf.sum().backward()
    assert len(runs) == 2
