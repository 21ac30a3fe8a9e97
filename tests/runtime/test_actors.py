"""The plain methods of one object run one at a time, in the order that each client sent them."""

import asyncio
import threading
import time

import torch

import aiorpc
from aiorpc import RRef
from aiorpc.runtime.handlers import HandlerRequest
from tests.runtime.handlers import Log, client_of, echo, in_process, raise_flag, wait_for_flag
from tests.support import PATIENCE, both_lanes


class Guarded(Log):
    def __init__(self):
        super().__init__()
        self._inside = threading.Lock()

    def add(self, item):
        assert self._inside.acquire(blocking=False), "two methods ran at once"
        time.sleep(0)
        self.items.append(item)
        self._inside.release()

    def hold(self):
        raise_flag("holding")
        wait_for_flag("let go")
        self.items.append("held")

    def descend(self, me, depth):
        self.items.append(depth)
        if depth:
            aiorpc.current().peers["worker1"].call(call_back, me, depth - 1).wait()
        self.items.append(depth)


async def call_back(ref, depth):
    await ref.call("descend", ref, depth)


async def send_many(ref, sender):
    await asyncio.gather(*(ref.call("add", (sender, index)) for index in range(100)))


@both_lanes
async def test_methods_from_many_clients_run_one_at_a_time_and_in_each_ones_order(workers):
    log = workers[0].remote(Guarded)
    await asyncio.gather(
        send_many(log, "client"), *(each.call(send_many, log, each.name) for each in workers)
    )
    items = await log.call("read")
    for sender in ("client", "worker0", "worker1", "worker2"):
        assert [index for name, index in items if name == sender] == list(range(100))


async def test_two_refs_to_one_object_share_its_turns(workers):
    one = workers[0].remote(Guarded)
    other = one.remote(echo)
    await other.call("read")
    calls = [(one, other)[index % 2].call("add", index) for index in range(200)]
    await asyncio.gather(*calls)
    assert await one.call("read") == list(range(200))


@both_lanes
async def test_a_small_call_does_not_overtake_a_large_one_on_the_same_object(workers):
    log = workers[0].remote(Log)
    for _ in range(2):  # While the object is being made, and after.
        calls = [log.call("add", "large", torch.ones(1 << 20)), log.call("add", "small")]
        await asyncio.gather(*calls)
    assert await log.call("read") == ["large", "small"] * 2


async def test_a_call_that_waits_for_an_argument_keeps_its_place(workers):
    a, b, _ = workers
    log = a.remote(Log)
    first = log.call("add", b.remote(wait_for_flag, "argument", "first").by_value())
    second = log.call("add", "second")
    await a.stats()
    await b.call(raise_flag, "argument")
    assert await asyncio.gather(first, second) == [1, 2]


async def test_a_fetch_sees_the_methods_sent_before_it(workers):
    ref = workers[0].remote(torch.zeros, 2)
    fetches = [(ref.call("add_", 1), ref.to_here())[1] for _ in range(50)]
    assert [value[0] for value in await asyncio.gather(*fetches)] == list(range(1, 51))


async def test_a_busy_object_delays_no_other(workers):
    a = workers[0]
    busy = a.remote(Guarded)
    waiting = [busy.call("hold"), *(busy.call("add", index) for index in range(40))]
    await a.call(wait_for_flag, "holding")
    assert await a.remote(Log).call("add", 0) == 1
    assert not any(call.done() for call in waiting)
    await a.call(raise_flag, "let go")
    await asyncio.gather(*waiting)


async def test_only_a_methods_own_chain_of_calls_may_reenter(workers):
    log = workers[0].remote(Guarded)
    await asyncio.gather(log.call("descend", log, 2), log.call("add", "outsider"))
    assert await log.call("read") == [2, 1, 0, 0, 1, 2, "outsider"]


@both_lanes
async def test_calls_that_reenter_keep_their_order(workers):
    def add_two(me):
        calls = [me.call("add", "large", torch.ones(1 << 20)), me.call("add", "small")]
        return [call.wait() for call in calls]

    def through_a_peer(_, me):
        return aiorpc.current().peers["worker1"].call(add_two, me).wait()

    log = workers[0].remote(Log)
    assert await log.call(through_a_peer, log) == [1, 2]


async def test_a_cancelled_method_keeps_the_object_until_it_returns(workers):
    a = workers[0]
    log = a.remote(Guarded)
    running, queued, last = log.call("hold"), log.call("add", "cancelled"), log.call("add", "last")
    await a.call(wait_for_flag, "holding")
    running.cancel()
    queued.cancel()
    await a.stats()
    assert not last.done()
    await a.call(raise_flag, "let go")
    await last
    assert await log.call("read") == ["held", "last"]


async def test_a_failed_method_passes_the_object_on(workers):
    ref = workers[0].remote(list)
    calls = [ref.call("pop"), ref.call("missing"), ref.call("append", 1), ref.call("pop")]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in outcomes] == [IndexError, aiorpc.NotFound, type(None), int]


async def test_async_methods_interleave_at_their_awaits(workers):
    class Mailbox:
        def __init__(self):
            self._letters = asyncio.Queue()

        async def get(self):
            return await self._letters.get()

        async def put(self, letter):
            self._letters.put_nowait(letter)

    box = workers[0].remote(Mailbox)
    assert await asyncio.gather(box.call("get"), box.call("put", "hello")) == ["hello", None]


async def test_an_exposed_object_takes_turns_by_name_by_ref_and_on_its_owner():
    service = aiorpc.Service()
    log = service.expose(Guarded(), name="log")
    async with in_process(service) as (server, one), client_of(server.address) as other:
        by_name = [one.call("log.add", ("name", index)) for index in range(100)]
        await asyncio.gather(*by_name, send_many(other.ref("log"), "ref"), send_many(RRef(log), "owner"))
    assert len(log.items) == 300


async def test_the_object_passes_on_even_if_the_reply_leaves_before_the_thread_does(monkeypatch):
    run_in_scope = HandlerRequest._run_in_scope

    def linger(execution):
        run_in_scope(execution)
        deadline = time.monotonic() + PATIENCE
        while execution in execution.connection.endpoint.active and time.monotonic() < deadline:
            time.sleep(0.001)

    monkeypatch.setattr(HandlerRequest, "_run_in_scope", linger)
    async with in_process() as (_, client):
        log = client.with_options(timeout=PATIENCE).remote(Log).with_options(timeout=PATIENCE)
        assert [await log.call("add", 0) for _ in range(3)] == [1, 2, 3]
