"""What a leaf gets from a pass: its whole gradient, in its own layout, through its hooks."""

import copy

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_state

same = torch.testing.assert_close


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("images", [torch.contiguous_format, torch.channels_last])
async def test_a_fused_step_in_a_context_equals_one_process(workers, weights, images):
    local = nn.Conv2d(2, 3, 2).to(memory_format=weights)
    remote = await RemoteModule.create(workers[0], copy.deepcopy(local))
    optimizer = await DistributedOptimizer.create(torch.optim.AdamW, [remote], lr=0.1, fused=True)
    with aiorpc.autograd.context():
        for x in torch.randn(2, 4, 2, 5, 5):
            x = x.contiguous(memory_format=images)
            await aiorpc.backward((await remote(x)).sin().sum())
            local(x).sin().sum().backward()
        await optimizer.step()
    torch.optim.AdamW(local.parameters(), lr=0.1, fused=True).step()
    await assert_same_state(remote, local)


async def test_a_named_input_gets_a_gradient_in_its_own_layout(workers):
    weight, factor = torch.randn(3, 4).t().requires_grad_(), torch.randn(4, 3)
    await aiorpc.backward((await workers[0].call(torch.mul, weight, 2) * factor).sum(), inputs=[weight])
    same(weight.grad, 2 * factor)
    assert weight.grad.stride() == weight.stride()
