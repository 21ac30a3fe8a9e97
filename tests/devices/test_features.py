"""Tensors on a device, in the features that handle values themselves."""

import asyncio

import torch

import aiorpc
from tests.gateway.conftest import Stub, open_channel

same = torch.testing.assert_close


async def test_a_stream_sends_each_item_as_it_was(mapped, device):
    def running_sums(items):
        total = 0
        for item in items:
            total += item
            yield total

    items = aiorpc.streamed(torch.ones(20_000, device=device) for _ in range(4))
    found = [each async for each in mapped.stream(running_sums, items)]
    same(found, [torch.full([20_000], step + 1.0).to(device) for step in range(4)])


async def test_a_captured_tensor_follows_its_changes(mapped, device):
    def scaled(x):
        return x * scale

    scale, x = torch.ones(20_000, device=device), torch.ones(1, device=device)
    for step in range(3):
        same(await mapped.call(scaled, x), scale)
        scale.data += step


async def test_a_broadcast_has_the_values(workers, device):
    x = torch.arange(100_000.0)
    for ref in await aiorpc.broadcast(workers, x.to(device)):
        same(await ref.to_here(), x)


async def test_an_exception_may_hold_one(workers, device):
    def fail():
        raise ValueError(torch.ones(2, device=device))

    (error,) = await asyncio.gather(workers[0].call(fail), return_exceptions=True)
    assert type(error) is ValueError and error.args[0].tolist() == [1, 1]


async def test_a_batch_has_its_items_on_the_device(device):
    service, sizes = aiorpc.Service(), []

    @service.expose(batch=aiorpc.Batch(max_size=4, max_wait=30))
    def double(items):
        x = torch.stack(items)
        sizes.append((len(x), x.device))
        return 2 * x

    rows = [torch.full([1, 3], float(number)).to(device) for number in range(4)]
    async with (
        aiorpc.serve(service) as server,
        aiorpc.connect(server.address, device_map={device: device}) as client,
    ):
        found = await asyncio.gather(*(client.call("double", row) for row in rows))
    same(found, [2 * row for row in rows])
    assert sizes == [(4, device)]


async def test_a_stock_caller_gets_a_result_from_the_device(device):
    service = aiorpc.Service()
    service.expose(lambda: torch.arange(6.0).view(2, 3).to(device).t(), name="numbers")
    async with aiorpc.serve(service) as server, open_channel(server) as channel:
        tensor = (await Stub(server, channel).result("numbers")).tensor
    assert tensor.data == torch.arange(6.0).view(2, 3).t().contiguous().numpy().tobytes()
