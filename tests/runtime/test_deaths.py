"""Workers, holders and connections that are killed, frozen or cut."""

import asyncio
import time

import pytest
import torch

import aiorpc
from aiorpc import RRef
from tests.runtime.handlers import client_of, drop, echo, fetch_kept
from tests.runtime.processes import lone_worker, running
from tests.runtime.proxy import Proxy
from tests.support import LANES, TOKEN, both_lanes, stat_reaches

IMPATIENT = aiorpc.Limits(peer_timeout=2)


async def kinds_of(*futures):
    return [(type(each), each.maybe_ran) for each in await asyncio.gather(*futures, return_exceptions=True)]


def holder(workers, lane):
    """Holds two values on the first worker, and shares one of them with the second."""
    return running(f"""
        from tests.runtime.handlers import client_of, keep
        a, b = (client_of(address, {lane!r}).wait() for address in {[each.address for each in workers[:2]]})
        own, shared = a.remote(torch.ones, 1 << 18), a.remote(str, "shared")
        b.call(keep, shared).wait()
        print(own.to_here().wait().sum(), flush=True)
        a.call(asyncio.sleep, 1000).wait()
    """)


async def only_the_shared_value_is_left(a, b):
    await stat_reaches(a, "rrefs", 1)
    await stat_reaches(a, "calls_in_flight", 0)
    assert await b.call(fetch_kept) == "shared"
    await b.call(drop)


@both_lanes
async def test_killing_a_holder_frees_what_only_it_held(workers, lane):
    async with holder(workers, lane) as process:
        await process.first_line()
        await stat_reaches(workers[0], "rrefs", 2)
        await process.kill()
        await only_the_shared_value_is_left(*workers[:2])


async def test_freezing_a_holder_frees_what_only_it_held(workers, lane):
    assert aiorpc.Limits().peer_timeout < 10
    async with holder(workers, lane) as process:
        await process.first_line()
        await stat_reaches(workers[0], "rrefs", 2)
        process.freeze()
        await only_the_shared_value_is_left(*workers[:2])


@both_lanes
async def test_killing_an_owner_loses_its_refs_even_if_another_takes_its_port(workers, lane):
    def uses():
        return [
            ref.to_here(),
            ref.call("sum"),
            ref.remote("sum").to_here(),
            workers[0].call(echo, ref.by_value()),
            client.call(echo, ref.by_value()),
        ]

    async with lone_worker(lanes=LANES[lane]) as process, client_of(process.address, lane) as client:
        ref = client.remote(torch.ones, 1 << 18)
        fetched, calls = (
            await ref.to_here(),
            [client.call(time.sleep, 1000), ref.call(lambda _: time.sleep(1000))],
        )
        await stat_reaches(client, "calls_in_flight", 2)
        await process.kill()
        assert await kinds_of(*calls) == [(aiorpc.Disconnected, True), (aiorpc.RefLost, True)]
        assert await kinds_of(*uses()) == [(aiorpc.RefLost, False)] * 4 + [(aiorpc.Disconnected, False)]
        assert fetched.sum() == 1 << 18

        async with lone_worker(process.address, lanes=LANES[lane]):
            successor = client.remote(torch.zeros, 2)
            assert await kinds_of(*uses()) == [(aiorpc.RefLost, False)] * 5
            assert await successor.call("numel") == 2


async def test_a_frozen_owner_is_given_up_on():
    async with lone_worker() as process, client_of(process.address, limits=IMPATIENT) as client:
        ref = client.remote(int)
        await ref.to_here()
        process.freeze()
        calls = [client.with_options(timeout=0.05).call(echo), client.call(echo), ref.to_here()]
        assert await kinds_of(*calls) == [
            (aiorpc.DeadlineExceeded, True),
            (aiorpc.Disconnected, True),
            (aiorpc.RefLost, True),
        ]


async def test_a_busy_worker_is_not_taken_for_a_dead_one():
    async def block_the_loop():
        time.sleep(1.5 * IMPATIENT.peer_timeout)

    async with lone_worker() as process, client_of(process.address, limits=IMPATIENT) as client:
        assert await client.call(block_the_loop) is None


async def test_a_client_that_dies_takes_its_own_values_with_it(workers):
    source = f"""
        from tests.runtime.handlers import keep
        with aiorpc.connect({workers[0].address!r}, token={TOKEN!r}) as client:
            client.call(keep, aiorpc.RRef("mine")).wait()
            print("sent", flush=True)
            aiorpc.Future().wait()
    """
    async with running(source) as process:
        await process.first_line()
        assert await workers[0].call(fetch_kept) == "mine"
        await process.kill()
    with pytest.raises(aiorpc.RemoteError, match="RefLost"):
        await workers[0].call(fetch_kept)
    await workers[0].call(drop)


@both_lanes
async def test_a_cut_that_is_not_resumed_loses_calls_and_refs_and_the_client_goes_on(
    workers, lane, no_resuming
):
    async with Proxy(workers[0].address) as proxy, client_of(proxy.address, lane) as client:
        ref, call = client.remote(int), client.call(asyncio.sleep, 1000, RRef("the client's"))
        await stat_reaches(workers[0], "calls_in_flight", 1)
        await proxy.cut()
        assert await kinds_of(call) == [(aiorpc.Disconnected, True)]
        await stat_reaches(workers[0], "rrefs", 0)
        assert await client.call(echo, 1) == 1
        assert await kinds_of(ref.to_here()) == [(aiorpc.RefLost, False)]
