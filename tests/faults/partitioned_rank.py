"""Run by torchrun on each of two hosts. It reports what happens as lines of JSON."""

import asyncio
import copy
import json
import os
import time

import torch

import aiorpc

service = aiorpc.Service()


@service.expose
async def wait_for_ever():
    await asyncio.Event().wait()


@service.expose
async def tick_for_ever():
    while True:
        yield await asyncio.sleep(0.05)


def report(event, **details):
    print(json.dumps({"event": event, "at": time.monotonic(), **details}), flush=True)


async def report_end(event, awaitable):
    try:
        await awaitable
        report(event, error=None)
    except Exception as error:
        report(event, error=type(error).__name__, text=str(error))


def make_layer():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 256)


def descend(module):
    for parameter in module.parameters():
        parameter.detach().sub_(parameter.grad, alpha=0.5)
    module.zero_grad()


async def train(far):
    remote = await aiorpc.nn.RemoteModule.create(far, make_layer)
    head = torch.nn.Linear(256, 1)
    twin = torch.nn.Sequential(make_layer(), copy.deepcopy(head))
    x = torch.randn(512, 256) / 16

    async def step():
        loss = (head(await remote(x)) - x[:, :1]).square().mean()
        await aiorpc.backward(loss)
        descend(head)
        await remote.ref.call(descend)
        return loss.item()

    async def keep_stepping():
        while True:
            await step()
            await asyncio.sleep(0.05)

    async def consume(stream):
        async for _ in stream:
            pass

    losses, local_losses = [await step() for _ in range(5)], []
    for _ in losses:
        loss = (twin(x) - x[:, :1]).square().mean()
        loss.backward()
        descend(twin)
        local_losses.append(loss.item())
    ongoing = {
        "call": far.call("wait_for_ever"),
        "stream": consume(far.stream("tick_for_ever")),
        "training": keep_stepping(),
    }
    report("trained", losses=losses, local_losses=local_losses, address=far.address, stats=await far.stats())
    await asyncio.gather(*(report_end(*each) for each in ongoing.items()))
    await asyncio.gather(report_end("ref", remote.ref.to_here()), report_end("new call", far.stats()))


async def serve_until_cut_off(group):
    await report_end("barrier", group.barrier())
    while True:
        stats = await group[group.name].stats()
        if not any(stats[table] for table in ("rrefs", "graphs", "calls_in_flight")):
            return report("emptied")
        await asyncio.sleep(0.05)


async def main():
    async with aiorpc.join(f"host{os.environ['RANK']}", service) as group:
        await (train(group["host1"]) if group.rank == 0 else serve_until_cut_off(group))
        await report_end("close", group.close())


if __name__ == "__main__":
    aiorpc.run(main())
