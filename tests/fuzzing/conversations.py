"""A service, and clients' scripts that between them use every kind of envelope."""

import asyncio

import torch

import aiorpc

service = aiorpc.Service()


@service.expose
async def echo(*args, **kwargs):
    return args, kwargs


@service.expose(grad=True)
def square(x):
    return x * x if isinstance(x, torch.Tensor) and x.dim() == 1 and len(x) < 100 else None


@service.expose
async def count():
    for number in range(20):
        yield number


@service.expose
async def consume(items):
    return [each async for each in items]


@service.expose
async def fail():
    raise OSError(2, "no such thing", "name")


@service.expose
async def wait():
    await asyncio.Event().wait()


@service.expose
async def make_ref():
    return aiorpc.RRef(torch.ones(2))


@service.expose
class Counter:
    def add(self, amount):
        return [amount]


service.expose(Counter(), name="shared")


async def calls(client):
    await client.call("echo", 1, "two", [torch.ones(3)], key=None)
    await asyncio.gather(client.stats(), client.describe(), client.with_options(timeout=60).call("echo"))
    with torch.autocast("cpu"):
        inside = client.call("shared.add", 1)
    await inside


async def failures(client):
    waiting = client.call("wait")
    await asyncio.gather(client.call("fail"), client.call("missing"), return_exceptions=True)
    waiting.cancel()
    await client.call("echo")


async def buffers(client):
    await client.call("echo", torch.arange(100.0), aiorpc.borrow(torch.arange(80.0)), bytes(300))
    await client.call("echo", torch.arange(70.0))


async def streams(client):
    async for _ in client.stream("count"):
        pass


async def refs(client):
    counter = client.remote("Counter")
    await counter.call("add", 1)
    await client.ref("shared").remote("add", 2).to_here()
    theirs = await client.call("make_ref")
    await client.call("echo", counter, theirs.by_value(), aiorpc.RRef(3).by_value(), aiorpc.RRef(4))
    counter.release()
    await client.call("echo")


async def gradients(client):
    kept = client.remote("square", torch.ones(2, requires_grad=True))
    result = await client.call("square", kept.by_value())
    await aiorpc.backward(result, torch.ones(2))


async def plans(client):
    x = torch.ones(2, requires_grad=True)
    (slope,) = await aiorpc.grad(await client.call("square", x), x, torch.ones(2), create_graph=True)
    await aiorpc.backward(slope, torch.ones(2))


async def metadata_and_input(client):
    tagged = client.with_options(metadata={"x-request-id": "a", "tenant": "b"})
    await tagged.call("consume", aiorpc.streamed(range(3)))


SCRIPTS = [calls, failures, buffers, streams, refs, gradients, plans, metadata_and_input]
