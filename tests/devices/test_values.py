"""Tensors on a device, there and back."""

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule
from tests.codec.support import round_trip
from tests.devices import standin
from tests.support import TOKEN

same = torch.testing.assert_close


def echo(value):
    return value


async def echo_on_the_loop(value):
    return value


def views_of(matrix):
    return [
        matrix,
        matrix.t(),
        matrix[:, 3],
        matrix[0].expand(2, -1),
        matrix[1, 1],
        matrix[:0],
        matrix[2:, 2:],
    ]


@pytest.mark.parametrize("size", [8, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_tensor_arrives_on_the_cpu_without_a_map(device, size, dtype):
    matrix = torch.randn(size, size).clamp(min=0).to(dtype)
    for view, expected in zip(views_of(matrix.to(device)), views_of(matrix), strict=True):
        same(round_trip(view), expected, rtol=0, atol=0)


@pytest.mark.parametrize("handler", [echo, echo_on_the_loop])
@pytest.mark.parametrize("size", [8, 300])
async def test_only_tensors_that_overlapped_do_so_under_a_map(mapped, device, size, handler):
    one, other = torch.rand(size, size), torch.rand(size, size)
    sent = [*views_of(one.to(device)), other.to(device), other]
    arrived = await mapped.call(handler, sent)
    same(arrived, sent, rtol=0, atol=0)
    arrived[0].zero_()
    assert not arrived[2].any() and not arrived[6].any()
    same([sent[0].cpu(), arrived[7].cpu()], [one, other])


async def test_a_device_map_works_both_ways(mapped, device, second):
    seen, doubled = await mapped.call(lambda x: (x.device, 2 * x), torch.ones(2, device=device))
    assert (seen, doubled.device, doubled.tolist()) == (second, device, [2, 2])


async def test_a_number_in_a_device_map_is_one_of_the_accelerators(workers, device, second):
    options = {"token": TOKEN, "allow_code": True, "device_map": {0: second.index}}
    async with aiorpc.connect(workers[0].address, **options) as client:
        assert await client.call(getattr, torch.ones(1, device=device), "device") == second


async def test_a_state_dict_keeps_its_values(workers, device):
    local = nn.Linear(16, 16)
    remote = await RemoteModule.create(workers[0], local, device=device)
    same(await remote.state_dict(), local.state_dict())


@pytest.mark.parametrize("size", [4, 100_000])
async def test_calls_on_the_loop_have_their_snapshots_and_keep_their_order(workers, device, size):
    kept, x = workers[0].remote(list), torch.zeros(size, device=device)
    for _ in range(10):
        kept.call("append", x)
        kept.call("append", "plain")
        x += 1
    found = await kept.to_here()
    assert found[1::2] == ["plain"] * 10
    same(found[::2], [torch.full((size,), float(step)) for step in range(10)])


async def test_a_call_on_the_loop_may_be_in_inference_mode(workers, device):
    with torch.inference_mode():
        pending = workers[0].call(echo, torch.ones(4, device=device))
    same(await pending, torch.ones(4))


async def transfers_on_the_loop():
    return standin.load().transfers_on_this_thread()


async def items_on_the_loop(value):
    yield value


@pytest.mark.parametrize("size", [4, 100_000])
async def test_no_loop_waits_for_a_device(mapped, device, counters, size):
    x = torch.rand(size).to(device)
    before = await transfers_on_the_loop(), await mapped.call(transfers_on_the_loop)
    results = [
        await mapped.call(echo, x),
        await mapped.call(echo_on_the_loop, aiorpc.borrow(x)),
        (await mapped.call(echo, [x, x[1:]]))[0],
        await mapped.remote(echo, x).to_here(),
        await mapped.remote(Echoing).call("echo", x),
        *[item async for item in mapped.stream(items_on_the_loop, x)],
    ]
    assert (await transfers_on_the_loop(), await mapped.call(transfers_on_the_loop)) == before
    same(results, [x] * 6)
    x.cpu()
    assert await transfers_on_the_loop() > before[0]


class Echoing:
    async def echo(self, value):
        return value


async def test_only_a_piece_of_a_message_is_pinned(mapped, device, counters):
    x = torch.arange(10_000_001, dtype=torch.int32)
    counters.take_largest_pinned()
    assert torch.equal((await mapped.call(echo, x.to(device))).cpu(), x)
    assert 0 < counters.take_largest_pinned() <= 8 << 20
