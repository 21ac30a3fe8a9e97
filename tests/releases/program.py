"""Uses two workers in the ways that every release has. Any release can run it."""

import asyncio
import copy
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.nn import DataParallel, Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer

same = torch.testing.assert_close


async def calls_and_streams(a, b):
    value = {"small": torch.ones(2), "large": torch.rand(300, 300).t(), "rest": (1, "two", None, {3.0})}
    echoed = await a.call(lambda **it: it, **value)
    assert echoed.pop("rest") == value.pop("rest")
    same(echoed, value)
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    assert (await a.call(torch.neg, jagged)).values().tolist() == [-1] * 3
    assert [item async for item in b.stream(range, 40)] == list(range(40))
    (error,) = await asyncio.gather(a.call(int, "x"), return_exceptions=True)
    assert type(error) is ValueError


async def refs_and_gradients(a, b):
    x = torch.randn(4, requires_grad=True)
    hidden = a.remote(torch.sin, x)
    loss = (
        await b.call(torch.dot, hidden.by_value(), aiorpc.RRef(x).by_value()) + (await hidden.to_here()).sum()
    )
    expected = x.sin() + (x + 1) * x.cos()
    same((await aiorpc.grad(loss, x, retain_graph=True))[0], expected)
    await aiorpc.backward(loss)
    same(x.grad, expected)

    def checkpointed(x):
        y = checkpoint(lambda x: a.call(torch.sin, x).wait().square(), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0]

    same(await asyncio.to_thread(checkpointed, x.detach().requires_grad_()), (2 * x).sin())


scale = torch.ones(2, requires_grad=True)


def scaled(x):
    return (x * scale).sum()


async def code_for_a_worker_that_is_yet_to_be_dialled(address, token):
    service = aiorpc.Service()
    service.expose(lambda x: aiorpc.current().peers["far"].call(scaled, x), name="forward", grad=True)
    options = {"token": token, "allow_code": True}
    async with (
        aiorpc.serve(service, peers={"far": address}, **options) as server,
        aiorpc.connect(server.address, **options) as client,
    ):
        x = torch.tensor([2.0, 3.0], requires_grad=True)
        scale.grad = None
        await aiorpc.backward(await client.call("forward", x))
        same((x.grad, scale.grad), (torch.ones(2), x.detach()))


async def train(model, local):
    ours = await DistributedOptimizer.create(torch.optim.Adam, [model], lr=0.1)
    theirs = torch.optim.Adam(local.parameters(), lr=0.1)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
    for _ in range(3):
        x = torch.randn(6, 4)
        ours.zero_grad(), theirs.zero_grad()
        await aiorpc.backward((await model(x)).square().mean())
        local(x).square().mean().backward()
        same(await ours.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(local.parameters(), 0.1))
        await ours.step()
        theirs.step()
        for schedule in schedules:
            schedule.step()
        saved = await ours.state_dict()
        same(saved["state"], theirs.state_dict()["state"])
        assert saved["param_groups"] == theirs.state_dict()["param_groups"]
        await ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    same(await model(x), local(x))


async def models(a, b):
    local = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    stages = [await RemoteModule.create(worker, layer) for worker, layer in zip((a, b), local, strict=True)]
    await train(Pipeline(stages, microbatches=2), local)
    same(await stages[1].state_dict(), local[1].state_dict())
    fetched = await stages[0].ref.to_here()
    fetched(torch.ones(4)).sum().backward()
    same(fetched.bias.grad, torch.ones(5))
    await train(await DataParallel.create([a, b], local), local)


async def main(token, first, second):
    torch.manual_seed(0)
    options = {"token": token, "allow_code": True}
    async with aiorpc.connect(first, **options) as a, aiorpc.connect(second, **options) as b:
        for part in (calls_and_streams, refs_and_gradients, models):
            await part(a, b)
        await code_for_a_worker_that_is_yet_to_be_dialled(first, token)
        print(aiorpc.__file__, *[await each.call(lambda: aiorpc.__file__) for each in (a, b)], sep="\n")


if __name__ == "__main__":
    aiorpc.run(main(*sys.argv[1:]))
