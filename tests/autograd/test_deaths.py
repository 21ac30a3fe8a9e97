import os
import signal

import pytest
import torch

import aiorpc
from tests.support import TOKEN, stat_reaches

kept = []


def dies_in_backward(x):
    output = x.sin()
    output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return output


async def keeps_a_graph_on(address):
    client = await aiorpc.connect(address, token=TOKEN, allow_code=True)
    kept.append((client, await client.call(torch.sin, torch.ones(2, requires_grad=True))))


async def test_a_death_in_backward_reaches_the_caller_and_frees_the_dead_ones_graphs(workers):
    x = torch.ones(3, requires_grad=True)
    async with aiorpc.spawn(1) as (doomed,):
        await doomed.call(keeps_a_graph_on, workers[1].address)
        assert (await workers[1].stats())["graphs"] == 1
        shared = workers[0].remote(torch.exp, x)
        good = await workers[2].call(torch.sin, shared.by_value())
        bad = await doomed.call(dies_in_backward, shared.by_value())
        with pytest.raises(aiorpc.Disconnected):
            await aiorpc.backward((good + bad).sum(), retain_graph=True)
    await stat_reaches(workers[1], "graphs", 0)
    await aiorpc.backward(good.sum())
    torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())
