import asyncio
import gc
import itertools
import os
import threading
import time
import weakref

import pytest
import torch

import aiorpc
from tests.support import TOKEN, eventually, stat_reaches


@pytest.fixture
async def pool(workers):
    async with aiorpc.pool(workers) as pool:
        yield pool


async def collect(results):
    return [each async for each in results]


async def later(n):
    return -n


@pytest.mark.parametrize(
    "fn",
    [
        lambda n: -n,
        later,
        lambda n: later(n),
        lambda n: torch.tensor(-n),
        lambda n: time.sleep(n % 50 == 9 and 0.01) or -n,
    ],
    ids=["plain", "async", "awaitable", "tensor", "uneven"],
)
async def test_results_come_in_order(pool, fn):
    assert await collect(pool.map(fn, range(300))) == [-n for n in range(300)]
    assert await collect(pool.map(fn, [])) == []


def test_a_plain_loop_works_over_clients_and_leaves_them_open(plain_workers):
    with aiorpc.pool(plain_workers) as pool:
        assert len(set(pool.map(lambda _: os.getpid(), range(50)))) == 3
    assert plain_workers[0].call(abs, -1).wait() == 1


async def test_a_pool_can_be_on_another_loop_than_its_clients(workers, plain_workers):
    def use():
        with aiorpc.pool(workers) as pool:
            return list(pool.map(abs, [-1, -2]))

    assert await asyncio.to_thread(use) == [1, 2]
    async with aiorpc.pool([plain_workers[0], workers[1].address], token=TOKEN, allow_code=True) as pool:
        assert len(pool.live) == 2 and await pool.call(abs, -1) == 1


async def test_closing_a_pool_ends_its_calls_and_not_its_clients(workers):
    async with aiorpc.pool(workers) as pool:
        call, other = pool.call(asyncio.sleep, 100), workers[0].call(abs, -1)
    for ended in (call, pool.call(abs, -1)):
        with pytest.raises(aiorpc.Disconnected, match="the pool is closed"):
            await ended
    assert await other == 1


async def test_an_exposed_name_can_be_mapped_over_a_group(tmp_path):
    service = aiorpc.Service()
    service.expose(abs)
    async with (
        aiorpc.join("only", service, init_method=f"file://{tmp_path}/store", rank=0, world_size=1) as group,
        aiorpc.pool(group) as pool,
    ):
        assert await collect(pool.map("abs", [-1, -2, -3])) == [1, 2, 3]


async def test_items_may_come_from_an_async_source(pool):
    first_is_back = asyncio.Event()

    async def items():
        yield -1
        await first_is_back.wait()
        yield -2

    results = pool.map(abs, items())
    assert await anext(results) == 1
    first_is_back.set()
    assert await collect(results) == [2]


@pytest.mark.parametrize("make", [list, torch.tensor])
async def test_each_item_and_result_is_a_snapshot(pool, make):
    def items():
        reused = make([0])
        for n in range(200):
            reused[0] = n
            yield reused

    outputs = {}

    def fn(item):
        output = outputs.setdefault(threading.get_ident(), make([0]))
        output[0] = item[0]
        return output

    assert [int(each[0]) async for each in pool.map(fn, items())] == list(range(200))


async def test_gradients_flow_through_a_map(pool):
    x = torch.arange(4.0, requires_grad=True)
    await aiorpc.backward(sum(await collect(pool.map(lambda n: x[n] * n, range(4)))))
    assert x.grad.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("culprit", ["fn", "source"])
async def test_an_error_comes_after_the_results_before_it_and_is_not_retried(pool, tmp_path, culprit):
    def check(n):
        if n == 150:
            with open(tmp_path / "runs", "a") as runs:
                runs.write("x")
            raise KeyError(n)
        return n

    seen, results = (
        [],
        pool.map(check, range(300), retries=3) if culprit == "fn" else pool.map(abs, map(check, range(300))),
    )
    with pytest.raises(KeyError, match="150"):
        async for n in results:
            seen.append(n)
    assert (seen, await collect(results), (tmp_path / "runs").read_text()) == (list(range(150)), [], "x")


async def test_leaving_the_loop_stops_the_work_on_an_endless_source(workers, pool):
    async def slow_after_the_first(n):
        await asyncio.sleep(n and 100)

    source = itertools.count()
    async for _ in pool.map(slow_after_the_first, source):
        break
    for worker in workers:
        await stat_reaches(worker, "calls_in_flight", 0)
    assert next(source) <= 8


async def test_workers_go_on_behind_a_slow_item_up_to_the_bound(pool, tmp_path):
    async def fn(n):
        while n == 0 and not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        return n

    read = []
    results = pool.map(fn, (read.append(n) or n for n in itertools.count()))
    first = asyncio.ensure_future(anext(results))
    await eventually(lambda: len(read) == 3 * 256)
    (tmp_path / "go").touch()
    assert (await first, await anext(results), len(read)) == (0, 1, 3 * 256)
    await results.close()


@pytest.mark.parametrize("options", [{"retries": -1}, {"retries": 1.5}, {"concurrency": 0}])
async def test_bad_options_are_refused(pool, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pool.map(abs, [], **options)


async def test_a_broadcast_sends_the_value_once(workers):
    value, meters = {"weights": torch.rand(1 << 18)}, workers[0]._dialer.endpoint.meters.values()
    before = sum(each.bytes_sent + each.bytes_received for each in meters)
    refs = await aiorpc.broadcast(workers, value)
    assert sum(each.bytes_sent + each.bytes_received for each in meters) - before < 1.1 * (1 << 20)
    assert [ref.owner for ref in refs] == [each.name for each in workers]
    for ref in refs:
        torch.testing.assert_close(await ref.to_here(), value)
    assert await aiorpc.broadcast([], value) == []


@pytest.mark.parametrize("parts", ["x", "m", "xm"])
async def test_a_broadcast_trains_as_a_remote_on_each_worker_would(workers, parts, monkeypatch):
    monkeypatch.setattr("aiorpc.cluster.broadcasting._SENT_DIRECTLY_BYTES", 0)
    x, layer = torch.ones(1, requires_grad="x" in parts), torch.nn.Linear(1, 1, bias=False)
    refs = await aiorpc.broadcast(workers, (x, layer if "m" in parts else torch.neg))
    await aiorpc.backward(sum([await ref.call(lambda pair: pair[1](pair[0]).sum()) for ref in refs]))
    if "x" in parts:
        assert x.grad.item() == pytest.approx(3 * layer.weight.item() if "m" in parts else -3)
    if "m" in parts:
        assert [await ref.call(lambda pair: pair[1].weight.grad.item()) for ref in refs] == [1, 1, 1]


async def test_a_broadcast_that_cannot_be_sent_says_so(workers):
    with pytest.raises(aiorpc.SerializationError, match="lock"):
        await aiorpc.broadcast(workers, threading.Lock())
    with pytest.raises(TypeError, match="takes clients"):
        aiorpc.broadcast(["worker0"], 1)


async def test_clients_do_not_keep_a_closed_pool_alive(workers):
    async with aiorpc.pool(workers) as pool:
        assert [each async for each in pool.map(abs, [-1, -2])] == [1, 2]
        balancer = weakref.ref(pool._balancer)
    del pool
    await eventually(lambda: (gc.collect(), balancer() is None)[1], "the end of the pool")


async def test_a_long_sequence_keeps_its_order_around_items_that_are_not_plain(pool):
    items = [*range(20_000), [1, 2], "x" * 2000, torch.ones(1), *map(str, range(20_000))]
    assert [each async for each in pool.map(repr, items)] == list(map(repr, items))
