"""Which device is current for a handler, and whose autocast it gets."""

import asyncio
import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel, Pipeline, RemoteModule, split

current = torch.accelerator.current_device_index


class Telling(nn.Linear):
    def forward(self, x):
        is_casting = torch.is_autocast_enabled(self.weight.device.type)
        return torch.tensor([[current(), is_casting]], dtype=torch.float32).expand(len(x), 2).to(x.device)

    def where(self):
        return current()


@pytest.mark.parametrize("is_casting", [False, True])
def test_a_module_has_its_own_device_and_the_callers_autocast(plain_workers, second, is_casting):
    worker, x = plain_workers[0], torch.ones(2, 2)
    remote = RemoteModule.create(worker, Telling, (2, 2), device=second).wait()
    model = split(nn.Sequential(Telling(2, 2)), {"0": (worker, second)}).wait()
    replicas = DataParallel.create([worker], Telling(2, 2), devices=[second]).wait()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_casting):
        pipelines = [Pipeline(each, microbatches=2) for each in ([remote], model)]
        found = [model(x), *(each(x).wait() for each in (remote, replicas, *pipelines))]
    assert [each[0].tolist() for each in found] == [[second.index, is_casting]] * 5
    assert worker.remote(lambda: Telling(2, 2).to(second)).call("where").wait() == second.index
    assert worker.call(current).wait() == 0


@pytest.mark.parametrize("chooser", ["program", "lifespan", "handler"])
async def test_every_kind_of_handler_starts_on_the_workers_device(second, chooser):
    service, meeting = aiorpc.Service(), threading.Barrier(3)
    service.expose(lambda: (meeting.wait(30), current())[1], name="plain")
    service.expose(lambda: (current() for _ in range(2)), name="generator")
    service.expose(lambda items: [current()] * len(items), name="batched", batch=aiorpc.Batch())
    service.expose(lambda: torch.accelerator.set_device_index(second.index), name="choose")

    @service.expose
    async def on_the_loop():
        await asyncio.sleep(0)
        return current()

    @service.lifespan
    async def lifespan():
        if chooser == "lifespan":
            torch.accelerator.set_device_index(second.index)
        yield

    torch.empty(1, device=second)
    with torch.accelerator.device_index(second.index) if chooser == "program" else contextlib.nullcontext():
        opening = aiorpc.serve(service)
    async with opening as server, aiorpc.connect(server.address) as client:
        if chooser == "handler":
            await client.call("choose")
        found = await asyncio.gather(*(client.call("plain") for _ in range(3)))
        found += [await client.call("on_the_loop"), await client.call("batched", 0)]
        found += [each async for each in client.stream("generator")]
    assert found == [second.index] * 7 and current() == 0


async def test_a_block_around_an_await_is_its_handlers_own(second):
    service, entered, opened = aiorpc.Service(), asyncio.Semaphore(0), asyncio.Event()
    service.expose(current, name="current")

    @service.expose
    async def inside(index):
        with torch.accelerator.device_index(index):
            entered.release()
            await opened.wait()
            return current()

    torch.empty(1, device=second)
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        calls = [client.call("inside", index) for index in (second.index, 0, second.index)]
        for _ in calls:
            await entered.acquire()
        meanwhile = await client.call("current")
        opened.set()
        assert await asyncio.gather(*calls) == [second.index, 0, second.index]
        assert (meanwhile, await client.call("current")) == (0, 0)


async def test_a_module_stays_on_the_device_that_was_current_for_it(workers, second):
    module = await RemoteModule.create(workers[0], Telling, (2, 2), device=second.type)
    await workers[0].call(torch.accelerator.set_device_index, second.index)
    try:
        with torch.no_grad():
            assert (await module(torch.ones(1, 2)))[0, 0] == 0
    finally:
        await workers[0].call(torch.accelerator.set_device_index, 0)


async def test_a_process_group_gives_each_rank_its_device(workers, device, second):
    def look():
        dist.barrier()
        return current()

    for devices in ([second, device], [device.index] * 2):
        async with aiorpc.process_group(workers[:2], devices=devices, backend="gloo"):
            found = await asyncio.gather(*(each.call(look) for each in workers[:2]))
            assert found == [torch.device(each).index for each in devices]
    with pytest.raises(ValueError, match="no device"):
        await aiorpc.process_group(workers[:1], devices=[f"{device.type}:99"], backend="gloo")
