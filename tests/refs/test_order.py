"""Whoever is handed a ref comes after the methods that its sender had started."""

import asyncio
import threading
import time

import pytest

import aiorpc
from tests.support import TOKEN


class Tally:
    def __init__(self):
        self.total, self.go = 0, None

    def add(self, _needed=None):
        time.sleep(0.01)
        self.total += 1

    def read(self):
        return self.total

    def block(self):
        self.go = threading.Event()
        return self.go.wait(20)

    async def unblock(self):
        while self.go is None:
            await asyncio.sleep(0.01)
        self.go.set()


USES = {
    "by value": lambda worker, ref: worker.call(Tally.read, ref.by_value()),
    "to_here": lambda worker, ref: worker.call(lambda it: it.to_here().wait().total, ref),
    "method": lambda worker, ref: worker.call(lambda it: it.call("read").wait(), ref),
    "captured": lambda worker, ref: worker.call(lambda: ref.call("read").wait()),
}


@pytest.fixture(params=["peer", "owner", "owner's other connection", "relayed"])
async def reader(request, workers):
    if request.param in ("peer", "owner"):
        yield workers[request.param == "peer"]
        return
    async with aiorpc.serve(aiorpc.Service(), allow_code=True, token=TOKEN) as stranger:
        address = stranger.address if request.param == "relayed" else workers[0].address
        async with aiorpc.connect(address, token=TOKEN, allow_code=True) as client:
            yield client


async def test_a_use_elsewhere_sees_the_earlier_methods(workers, reader):
    tally, total = workers[0].remote(Tally), 0
    for name, use in [*USES.items()] * 2:
        calls = [tally.call("add") for _ in range(4)]
        assert await use(reader, tally) == (total := total + len(calls)), name
        await asyncio.gather(*calls)


async def test_also_those_that_still_wait_for_their_arguments(workers, reader):
    tally = workers[0].remote(Tally)
    for total, use in enumerate(USES.values(), 1):
        call = tally.call("add", workers[2].remote(time.sleep, 0.04).by_value())
        assert await use(reader, tally) == total
        await call


async def test_also_for_a_value_of_the_sender(workers):
    tally = aiorpc.RRef(Tally())
    calls = [tally.call("add") for _ in range(4)]
    assert await workers[0].call(Tally.read, tally.by_value()) == 4
    calls += [tally.call("add") for _ in range(4)]
    assert (await tally.to_here()).total == 8
    await asyncio.gather(*calls)


async def test_also_for_a_ref_in_a_result(workers):
    def add_and_return(tally):
        for _ in range(4):
            tally.call("add")
        return tally

    returned = await workers[1].call(add_and_return, workers[0].remote(Tally))
    assert await returned.call("read") == 4


async def test_a_long_method_delays_neither_the_receiver_nor_its_async_methods(workers, reader):
    tally = workers[0].remote(Tally)
    blocked = tally.call("block")
    await reader.call(lambda it: it.call("unblock").wait(), tally)
    assert await blocked


@pytest.mark.parametrize("is_local", [True, False])
async def test_methods_may_take_their_own_object_and_each_others(workers, is_local):
    a, b = (aiorpc.RRef(Tally()) if is_local else workers[0].remote(Tally) for _ in range(2))
    calls = [a.call("add"), b.call("add")]
    calls += [each.call("add", other.by_value()) for each, other in ((a, a), (a, b), (b, a))]
    await asyncio.gather(*calls)
    assert (await a.call("read"), await b.call("read")) == (3, 2)
