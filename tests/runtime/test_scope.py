"""Deadlines and cancellation reach a handler and its nested calls, and those do not starve the pool."""

import asyncio
import gc
import time

import pytest

import aiorpc
from aiorpc.protocol.owned import OwnedValue
from aiorpc.runtime.handlers import HandlerRequest
from tests.runtime.handlers import client_of, echo, in_process, keep, raise_flag, take, wait_for_flag
from tests.support import PATIENCE, free_port, stat_reaches


def peer(index):
    return aiorpc.current().peers[f"worker{index}"]


def deadline():
    return aiorpc.current().deadline


def plain_hop(fn, *args):
    return peer(1).call(fn, *args).wait()


async def async_hop(fn, *args):
    return await peer(1).call(fn, *args)


async def hop_in_a_task(fn, *args):
    return await asyncio.shield(asyncio.create_task(async_hop(fn, *args)))


def hop_by_ref(fn, *args):
    return peer(1).remote(fn, *args).to_here().wait()


def poll_until_cancelled():
    raise_flag("started")
    give_up = time.monotonic() + PATIENCE
    while not aiorpc.current().cancelled and time.monotonic() < give_up:
        time.sleep(0.002)
    keep(aiorpc.current().cancelled)


async def sleep_until_cancelled():
    raise_flag("started")
    try:
        await asyncio.sleep(PATIENCE)
    finally:
        keep(aiorpc.current().cancelled)


all_hops = pytest.mark.parametrize("hop", [plain_hop, async_hop, hop_in_a_task, hop_by_ref])


async def test_there_is_no_deadline_unless_one_is_set(workers):
    timed = workers[0].with_options(timeout=5)
    for client in (workers[0], timed.with_options(timeout=None), timed.with_options(timeout=float("inf"))):
        assert await client.call(plain_hop, deadline) is None


@all_hops
async def test_a_nested_call_inherits_the_deadline(workers, hop):
    start = time.monotonic()
    inherited = await workers[0].with_options(timeout=1000).call(hop, deadline)
    assert start + 1000 <= inherited <= time.monotonic() + 1000


async def test_a_nested_call_may_shorten_the_deadline_but_not_extend_it(workers):
    def nested():
        return [peer(1).with_options(timeout=seconds).call(deadline).wait() for seconds in (100, 10_000)]

    shorter, longer = await workers[0].with_options(timeout=1000).call(nested)
    assert shorter <= time.monotonic() + 100 and longer <= time.monotonic() + 1000


@all_hops
@pytest.mark.parametrize("handler", [poll_until_cancelled, sleep_until_cancelled])
@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_giving_up_reaches_the_end_of_a_chain(workers, hop, handler, how):
    async with client_of(workers[0].address) as client:
        call = client.call(hop, handler)
        await workers[1].call(wait_for_flag, "started")
        if how == "close":
            await client.close()
            assert type(call.exception()) is aiorpc.Disconnected
        call.cancel()
        await stat_reaches(workers[1], "calls_in_flight", 0)
    assert await workers[1].call(take) is True


@all_hops
async def test_a_timeout_ends_a_chain_as_a_timeout(workers, hop):
    client = workers[0].with_options(timeout=0.1)
    calls = [client.call(hop, asyncio.sleep, 1000) for _ in range(10)]
    calls += [client.remote(hop, asyncio.sleep, 1000).to_here() for _ in range(10)]
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert type(error) is aiorpc.DeadlineExceeded and isinstance(error, TimeoutError)
    await stat_reaches(workers[1], "calls_in_flight", 0)


async def test_a_failure_that_comes_after_the_deadline_is_a_timeout(workers):
    async def fail_before_the_timer_can_fire():
        time.sleep(max(deadline() - time.monotonic(), 0))
        raise KeyError

    with pytest.raises(aiorpc.DeadlineExceeded):
        await workers[0].with_options(timeout=0.1).remote(fail_before_the_timer_can_fire).to_here()


async def test_a_handlers_own_nested_timeout_is_not_mistaken_for_the_callers(workers):
    async def impatient():
        await peer(1).with_options(timeout=0.01).call(asyncio.sleep, 1000)

    with pytest.raises(aiorpc.RemoteError, match="DeadlineExceeded") as caught:
        await workers[0].call(impatient)
    assert not isinstance(caught.value, TimeoutError)


async def test_a_cancelled_handler_can_start_no_more_calls(workers):
    def persist():
        poll_until_cancelled()
        keep(peer(1).call(echo).cancelled())

    call = workers[0].call(persist)
    await workers[0].call(wait_for_flag, "started")
    call.cancel()
    await stat_reaches(workers[0], "calls_in_flight", 0)
    assert await workers[0].call(take) is True


async def test_calls_that_a_handler_leaves_behind_run_on(workers):
    ref = await workers[0].call(lambda: peer(1).remote(wait_for_flag, "finish", "finished"))
    await workers[1].call(raise_flag, "finish")
    assert await ref.to_here() == "finished"


async def test_a_call_that_is_given_up_in_the_queue_never_runs():
    service, ran = aiorpc.Service(), []
    service.expose(ran.append, name="note")
    async with in_process(service, threads=1) as (_, client):
        blocker = client.call(wait_for_flag, "unblock")
        cancelled = client.call("note", "cancelled")
        with pytest.raises(aiorpc.DeadlineExceeded):
            await client.with_options(timeout=0.02).call("note", "timed out")
        cancelled.cancel()
        await client.stats()
        raise_flag("unblock")
        await asyncio.gather(blocker, client.call("note", "wanted"))
    assert ran == ["wanted"]


@pytest.mark.filterwarnings("error:coroutine .* was never awaited")
async def test_a_returned_coroutine_that_is_cancelled_before_it_starts_draws_no_warning(monkeypatch):
    start_task = HandlerRequest._start_task

    def start_and_cancel(execution, begun):
        start_task(execution, begun)
        execution.abort(aiorpc.Disconnected("the caller has gone"))

    monkeypatch.setattr(HandlerRequest, "_start_task", start_and_cancel)
    async with in_process() as (_, client):
        with pytest.raises(aiorpc.Disconnected):
            await client.call(lambda: asyncio.sleep(1000))
    gc.collect()


async def test_a_handler_that_ends_just_as_its_call_is_given_up_is_answered_once(monkeypatch):
    answered, fail = [], OwnedValue.fail

    def let_the_handler_end_first(entry, failure):
        raise_flag("finish")
        give_up = time.monotonic() + PATIENCE
        while not server._endpoint.loop._queue and time.monotonic() < give_up:
            time.sleep(0.001)
        fail(entry, failure)

    async with in_process() as (server, client):
        fetch = client.remote(lambda: (raise_flag("started"), wait_for_flag("finish"))).to_here()
        await client.call(wait_for_flag, "started")
        (creation,) = [each for each in server._endpoint.active if each.result_ref is not None]
        monkeypatch.setattr(OwnedValue, "fail", let_the_handler_end_first)
        monkeypatch.setattr(server._endpoint, "on_answered", [lambda each, *_: answered.append(each)])
        creation.abort(aiorpc.DeadlineExceeded("too late"))
        assert answered.count(creation) == 1
        with pytest.raises(aiorpc.DeadlineExceeded):
            await fetch


def count_down(depth):
    return depth and 1 + aiorpc.current().peers["me"].call(count_down, depth - 1).wait()


def own_peer(**options):
    address = f"127.0.0.1:{free_port()}"
    return in_process(listen=address, peers={"me": address}, threads=1, **options)


async def test_nested_calls_go_deeper_than_the_pool_is_wide():
    async with own_peer() as (_, client):
        assert await asyncio.gather(*(client.call(count_down, 10) for _ in range(4))) == [10] * 4


async def test_past_the_cap_on_threads_a_call_is_overloaded_and_the_worker_recovers():
    async with own_peer(limits=aiorpc.Limits(max_threads=4)) as (_, client):
        with pytest.raises(aiorpc.RemoteError, match=r"(?s)Overloaded.*max_threads=4"):
            await client.call(count_down, 10)
        await stat_reaches(client, "calls_in_flight", 0)
        assert await client.call(count_down, 2) == 2
