"""What every lane does. A new lane joins `tests.support.LANES`, and has to pass this."""

import asyncio
import zlib
from random import Random

import numpy as np
import psutil
import pytest
import torch

import aiorpc
from aiorpc import Limits, borrow
from aiorpc.protocol.frames import MAX_FRAME_BYTES
from aiorpc.transport.chunks import CHUNK_BYTES
from tests.codec import samples
from tests.codec.support import assert_same
from tests.support import LANES
from tests.transport.support import MIB, echo, filled, holds_only, local_worker

pytestmark = pytest.mark.parametrize("lane", list(LANES))


@pytest.fixture
def client(workers):
    return workers[0]


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, borrow], ids=["snapshot", "borrowed"])
async def test_sizes_around_every_threshold_arrive_whole(client, wrap):
    for threshold in (1, 64 << 10, CHUNK_BYTES, MIB, MAX_FRAME_BYTES):
        for size in (threshold - 1, threshold, threshold + 1):
            tensor = samples.random_bits((size,), torch.uint8, size)
            assert torch.equal(await client.call(echo, wrap(tensor)), tensor)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, borrow], ids=["snapshot", "borrowed"])
async def test_large_data_takes_the_lane_both_ways(client, lane, wrap):
    before = (await client.stats())["lanes"][lane]
    await client.call(lambda tensor: wrap(tensor), wrap(filled(1)))
    after = (await client.stats())["lanes"][lane]
    for counter in ("bytes_received", "bytes_sent"):
        assert MIB <= after[counter] - before[counter] < 1.01 * MIB


async def test_every_kind_of_value_crosses_unchanged(client):
    values = [*samples.PLAIN, *samples.ARRAYS, *map(samples.tensor_named, samples.TENSORS)]
    values += [samples.random_value(Random(seed)) for seed in range(50)]
    assert_same(await client.with_options(grad=False).call(echo, values), values)


async def test_values_that_outgrow_a_frame_in_other_ways_cross_too(client):
    for value in (
        {f"layer{index}": torch.rand(1024) for index in range(1200)},
        [torch.rand(20_000) for _ in range(60)],
        "é" * MAX_FRAME_BYTES,
        Random(0).randbytes(MAX_FRAME_BYTES + 1),
        np.arange(1_000_000),
    ):
        assert_same(await client.call(echo, value), value)


async def test_arguments_are_as_they_were_at_the_call(client):
    tensor, calls = filled(0), []
    for value in range(20):
        calls.append(client.call(echo, tensor.fill_(value)))
    tensor.fill_(99)
    assert all(holds_only(result, value) for value, result in enumerate(await asyncio.gather(*calls)))


class Keeper:
    def __init__(self, tensor):
        self.tensor = tensor

    def add(self, amount):
        return self.tensor.add_(amount)


async def test_results_are_as_they_were_at_the_return_and_writes_stay_on_their_side(client):
    tensor = filled(0)
    keeper = client.remote(Keeper, tensor)
    results = await asyncio.gather(*(keeper.call("add", 1) for _ in range(10)))
    assert all(holds_only(result, value) for value, result in enumerate(results, 1))
    for result in results:
        result.fill_(77)
    assert holds_only(await keeper.call("add", 0), 10) and holds_only(tensor, 0)


async def test_large_views_still_overlap(client):
    base = filled(0)
    whole, half = await client.call(echo, (base, base[MIB // 2 :]))
    half += 1
    assert whole.sum() == MIB // 2


def _saved_by_autograd(tensor):
    weight = torch.ones(len(tensor) // 4, requires_grad=True)
    loss = (weight * tensor.view(torch.float32)).sum()
    return lambda: torch.autograd.grad(loss, weight)[0].view(torch.uint8)


def _holder(hold, read=lambda held: held):
    def keep(tensor):
        held = hold(tensor)
        return lambda: read(held)

    return keep


HOLDERS = {
    "itself": _holder(lambda tensor: tensor),
    "view": _holder(lambda tensor: tensor[5::2]),
    "numpy": _holder(lambda tensor: tensor.numpy()[5:]),
    "storage": _holder(
        torch.Tensor.untyped_storage, lambda held: torch.empty(0, dtype=torch.uint8).set_(held)
    ),
    "dlpack": _holder(np.from_dlpack),
    "graph": _saved_by_autograd,
}


@pytest.mark.parametrize("holder", HOLDERS)
async def test_memory_is_reused_but_never_under_a_holder(client, holder):
    tensor = await client.call(filled, 1)
    address, read = tensor.data_ptr(), HOLDERS[holder](tensor)
    del tensor
    seen = []
    while len(seen) < len(set(seen)) + 5:
        seen.append((await client.call(filled, 2)).data_ptr())
        assert len(seen) < 200, "no memory is reused"
    assert address not in seen and holds_only(read(), 1)


async def test_transfers_in_both_directions_at_once_do_not_mix(client):
    random = Random(0)
    tensors = [samples.random_bits((random.randrange(2 * MIB),), torch.uint8, seed) for seed in range(24)]
    calls = [client.call(echo, random.choice([tensor, borrow(tensor)])) for tensor in tensors]
    assert all(map(torch.equal, await asyncio.gather(*calls), tensors))


def _refill(count):
    tensor = filled(0)
    for value in range(count):
        yield tensor.fill_(value)


async def test_each_item_of_a_stream_is_a_snapshot(client):
    items = [item async for item in client.stream(_refill, 24)]
    assert len(items) == 24 and all(holds_only(item, value) for value, item in enumerate(items))


async def test_a_transfer_that_is_cancelled_or_refused_harms_no_other(client):
    large = filled(1, 16 * MIB)
    cancelled = client.call(echo, borrow(large))
    refused = client.call("missing", borrow(large))
    beside = client.call(echo, borrow(large))
    await asyncio.sleep(0)
    cancelled.cancel()
    with pytest.raises(aiorpc.NotFound):
        await refused
    assert torch.equal(await beside, large)


async def test_a_small_call_overtakes_a_large_argument(lane):
    service, order = aiorpc.Service(), []

    @service.expose
    async def arrive(name, _=None):
        order.append(name)

    async with local_worker(service, lanes=LANES[lane]) as client:
        large = client.call("arrive", "large", borrow(filled(1, 64 * MIB)))
        for _ in range(10):  # Each turn of the loop moves at most one piece, so this is mid-transfer.
            await asyncio.sleep(0)
        await asyncio.gather(large, client.call("arrive", "small"))
    assert order == ["small", "large"]


async def test_a_small_result_overtakes_a_large_one(lane):
    service, returned, order = aiorpc.Service(), asyncio.Event(), []

    @service.expose
    async def large():
        returned.set()
        return borrow(filled(1, 64 * MIB))

    @service.expose
    async def small():
        await returned.wait()
        for _ in range(10):
            await asyncio.sleep(0)

    async def finish(name):
        await client.call(name)
        order.append(name)

    async with local_worker(service, lanes=LANES[lane]) as client:
        await asyncio.gather(finish("large"), finish("small"))
    assert order == ["small", "large"]


async def test_a_borrowed_tensor_arrives_as_a_copy(client):
    tensor = filled(1)
    keeper = client.remote(Keeper, borrow(tensor))
    await keeper.call("add", 1)
    assert holds_only(tensor, 1)
    tensor.fill_(9)
    assert holds_only(await keeper.call("add", 0), 2)


async def test_a_gradient_reaches_a_borrowed_tensor(client):
    tensor = torch.ones(100_000, requires_grad=True)
    await aiorpc.backward(await client.call(lambda x: (3 * x).sum(), borrow(tensor)))
    assert holds_only(tensor.grad, 3)


@pytest.mark.timeout(300)
@pytest.mark.heavy
async def test_a_tensor_of_more_than_two_gib_arrives_whole(lane):
    size = 2560 * MIB
    if psutil.virtual_memory().available < 2 * size:
        pytest.skip("needs 5 GiB of free memory")
    array = np.zeros(size, np.uint8)  # Pages that are only read take no memory.
    array[:: 64 * MIB - 1] = range(1, 42)
    array[-1] = 99
    # Chunks are cut from the tensor itself, so that only one lane pays for a snapshot of this size.
    tensor = borrow(torch.from_numpy(array)) if lane != "shm" else torch.from_numpy(array)
    async with local_worker(lanes=LANES[lane], limits=Limits(shared_memory_bytes=2 * size)) as client:
        arrived = await client.call(lambda x: (x.shape, zlib.crc32(x.numpy())), tensor)
        assert (await client.stats())["lanes"][lane]["bytes_received"] >= size
    assert arrived == ((size,), zlib.crc32(array))
