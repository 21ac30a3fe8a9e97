import asyncio
import copy
import gc
import io
import operator
import os
import pickle
import threading
import weakref

import pytest
import torch

import aiorpc
from aiorpc import RRef
from tests.runtime.handlers import (
    Log,
    client_of,
    client_through,
    drop,
    echo,
    fail,
    fetch_kept,
    in_process,
    keep,
    raise_flag,
    take,
    wait_for_flag,
    without_collector,
)
from tests.runtime.proxy import Proxy
from tests.support import both_lanes, eventually, stat_reaches

pytestmark = both_lanes

LARGE = 1 << 18


def fetch(ref):
    return ref.to_here().wait()


def own(value):
    return RRef(value)


def where(ref):
    return ref.owner, ref.is_owner()


async def test_a_result_stays_on_the_worker_until_it_is_fetched(workers):
    a = workers[0]
    before = (await a.stats())["bytes_sent"]
    ref = a.remote(torch.arange, LARGE)
    assert await ref.call("numel") == LARGE
    assert (await a.stats())["bytes_sent"] - before < LARGE
    assert torch.equal(await ref.to_here(), torch.arange(LARGE))
    assert where(ref) == ("worker0", False)


async def test_methods_and_functions_run_on_the_owner(workers):
    ref = workers[1].remote(list, "ab")
    await ref.call("append", "c")
    assert await ref.remote("copy").call(len) == 3
    assert await ref.call(lambda value, extra: (value + extra, os.getpid()), extra=["d"]) == (
        list("abcd"),
        (await workers[1].stats())["pid"],
    )
    with pytest.raises(aiorpc.NotFound, match="list has no method 'push'"):
        await ref.call("push")


async def test_a_fetched_value_is_a_copy(workers):
    ref = workers[0].remote(torch.zeros, LARGE)
    first = await ref.to_here()
    first += 1
    await ref.call("add_", 2)
    assert first.unique().tolist() == [1]
    assert (await ref.to_here()).unique().tolist() == [2]


async def test_on_its_owner_a_ref_is_the_object_itself(workers):
    def same(one, other, value):
        return one.local_value() is other.to_here().wait() is value, where(one)

    ref = workers[0].remote(list)
    assert await workers[0].call(same, ref, ref, ref.by_value()) == (True, ("worker0", True))
    with pytest.raises(RuntimeError, match="on worker0, not here; use to_here"):
        ref.local_value()


async def test_refs_travel_anywhere_in_arguments_and_results(workers):
    a, b, _ = workers
    box = Log()
    box.add(a.remote(int, 3))
    sent = {"deep": [(a.remote(int, 1),)], "there": b.remote(int, 2), "box": box, "here": RRef(4)}
    for worker in workers:
        back = await worker.call(echo, sent)
        refs = [back["deep"][0][0], back["there"], back["box"].items[0], back["here"]]
        assert [await ref.to_here() for ref in refs] == [1, 2, 3, 4]
        assert [ref.is_owner() for ref in refs] == [False, False, False, True]
        assert [ref.owner for ref in refs[:3]] == ["worker0", "worker1", "worker0"]


async def test_a_value_may_be_a_ref(workers):
    a, b, _ = workers
    inner = await b.remote(echo, a.remote(int, 7)).to_here()
    await stat_reaches(b, "rrefs", 0)
    assert await inner.to_here() == 7


async def test_a_handler_returns_a_ref_to_its_own_value(workers):
    ref = await workers[0].call(own, [1])
    assert await workers[1].call(fetch, ref) == [1]
    assert where(ref) == ("worker0", False)


async def test_a_client_owns_a_value_that_workers_use(workers):
    def add_through(ref, item):
        return ref.call("add", item).wait()

    def pass_on(ref):
        return aiorpc.current().peers["worker1"].call(add_through, ref, "second").wait()

    log = Log()
    ref = RRef(log)
    assert await workers[0].call(add_through, ref, "first") == 1
    assert await workers[0].call(pass_on, ref) == 2
    assert await ref.call("add", "own") == 3
    assert log.items == ["first", "second", "own"]
    assert ref.local_value() is log
    assert await ref.to_here() is log


async def test_a_clients_value_lives_until_the_last_worker_drops_it(workers):
    async with without_collector(workers[0]):
        value = torch.ones(3)
        alive = weakref.ref(value)
        await workers[0].call(keep, RRef(value))
        del value
        assert (await workers[0].call(fetch_kept)).sum() == 3
        await workers[0].call(drop)
        await eventually(lambda: alive() is None)


async def test_a_value_outlives_its_creators_handle(workers):
    a, b, c = workers
    async with without_collector(*workers):
        await b.call(keep, a.remote(str, "kept"))
        await c.call(keep, await b.call(take))
        await asyncio.gather(a.stats(), b.stats())
        assert await c.call(fetch_kept) == "kept"
        await c.call(drop)
        await stat_reaches(a, "rrefs", 0)


async def test_a_chain_of_dependent_calls_costs_one_round_trip(workers, lane):
    def last_step(value):
        raise_flag("end of the chain")
        return value

    async with Proxy(workers[0].address) as proxy, client_through(proxy, lane) as client:
        proxy.to_client.open.clear()
        heard = proxy.to_client.passed
        ref = client.remote(torch.zeros, ())
        for _ in range(50):
            ref = client.remote(operator.add, ref.remote("add", 1).by_value(), 1)
        result = ref.remote(last_step).to_here()

        await workers[0].call(wait_for_flag, "end of the chain")
        await stat_reaches(workers[0], "calls_in_flight", 0)
        assert proxy.to_client.passed == heard and not result.done()
        # All has run with no byte coming back. Now the result arrives with no byte going out.
        proxy.to_worker.open.clear()
        proxy.to_client.open.set()
        assert await result == 100
        proxy.to_worker.open.set()


async def test_by_value_moves_data_between_peers_and_not_through_the_caller(workers):
    async def traffic():
        stats = [await worker.stats() for worker in workers[:2]]
        return torch.tensor([[each["bytes_sent"], each["bytes_received"]] for each in stats])

    a, b, _ = workers
    before = await traffic()
    assert await b.call(torch.sum, a.remote(torch.ones, LARGE).by_value()) == LARGE
    copies = (await traffic() - before) / (4 * LARGE)
    assert copies.round(decimals=1).tolist() == [[1, 0], [0, 1]]
    # A relay would show the same counts at both ends, so the caller's own are checked too.
    own = a._dialer.endpoint.stats
    received = own()["bytes_received"]
    await b.call(torch.sum, a.remote(torch.ones, LARGE).by_value())
    assert own()["bytes_received"] - received < LARGE // 8


async def test_by_value_works_inside_containers_and_results(workers):
    a, b, _ = workers
    ref = a.remote(int, 5)
    assert await b.call(echo, {"x": [ref.by_value(), RRef(6).by_value()]}) == {"x": [5, 6]}
    assert await b.call(lambda ref: ref.by_value(), ref) == 5


async def test_a_failed_creation_fails_every_use_at_every_holder(workers):
    a, b, _ = workers
    ref = a.remote(fail, KeyError("no such layer"))
    uses = [
        ref.to_here(),
        ref.call("anything"),
        ref.remote("anything").remote("more").to_here(),
        *(worker.call(echo, ref.by_value()) for worker in (a, b)),
        *(worker.call(fetch, ref) for worker in (a, b)),
        a.call(RRef.local_value, ref),
    ]
    for error in await asyncio.gather(*uses, return_exceptions=True):
        assert type(error) is KeyError and error.args == ("no such layer",)
        assert "in fail" in str(error.__cause__)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(("missing",), aiorpc.NotFound), ((echo, threading.Lock()), aiorpc.SerializationError)],
)
async def test_a_creation_that_never_ran_fails_every_use_too(workers, arguments, error):
    ref = workers[0].remote(*arguments)
    for use in (ref.to_here(), ref.call("method"), workers[1].call(echo, ref.by_value())):
        with pytest.raises(error):
            await use


async def test_a_creation_that_times_out_fails_for_every_holder(workers):
    ref = workers[0].with_options(timeout=0.05).remote(asyncio.sleep, 1000)
    for use in (ref.to_here(), workers[1].call(echo, ref.by_value())):
        with pytest.raises(aiorpc.DeadlineExceeded):
            await use


async def test_giving_up_on_a_fetch_leaves_the_creation_alone(workers):
    ref = workers[0].remote(wait_for_flag, "finish", "made")
    with pytest.raises(aiorpc.DeadlineExceeded):
        await ref.with_options(timeout=0.02).to_here()
    ref.to_here().cancel()
    await workers[0].call(raise_flag, "finish")
    assert await ref.to_here() == "made"


@pytest.mark.parametrize("argument", [ValueError("unheard"), {"unheard": threading.Lock()}])
async def test_the_failure_of_a_creation_that_nobody_uses_is_logged(workers, logged_errors, argument):
    async with without_collector():
        workers[0].remote(fail, argument)
        await eventually(lambda: logged_errors)
    assert "unheard" in logged_errors.pop()


@pytest.mark.parametrize("save", [pickle.dumps, lambda ref: torch.save({"ref": ref}, io.BytesIO())])
async def test_pickling_outside_a_call_is_refused(workers, save):
    with pytest.raises(aiorpc.SerializationError, match="outside a call"):
        save(workers[0].remote(int))


async def test_a_released_handle_is_lost_but_its_copies_live(workers):
    a = workers[0]
    ref = a.remote(int, 1)
    twins = [copy.copy(ref), copy.deepcopy([ref])[0], ref.with_options(timeout=60)]
    started = ref.to_here()
    ref.release()
    ref.release()
    for use in (ref.to_here(), ref.call("bit_length"), a.call(echo, ref)):
        with pytest.raises(aiorpc.RefLost, match="released"):
            await use
    assert await started == 1
    for twin in twins:
        assert await twin.to_here() == 1
        twin.release()
    await stat_reaches(a, "rrefs", 0)


async def test_a_handle_may_be_dropped_on_any_thread_or_by_the_collector(workers):
    a = workers[0]
    async with without_collector(a):
        plain, cyclic = [a.remote(int)], [a.remote(int)]
        cyclic.append(cyclic)
        await stat_reaches(a, "rrefs", 2)
        await asyncio.to_thread(plain.clear)
        del cyclic
        await stat_reaches(a, "rrefs", 1)
        await asyncio.to_thread(gc.collect)
        await stat_reaches(a, "rrefs", 0)


async def test_release_breaks_a_cycle_between_workers(workers):
    a, b, _ = workers
    left, right = a.remote(list), b.remote(list)
    await asyncio.gather(left.call("append", right), right.call("append", left))
    await left.call(lambda items: items[0].release())
    del left, right
    for worker in (a, b):
        await stat_reaches(worker, "rrefs", 0)


async def test_exposed_classes_make_instances_and_exposed_objects_are_shared(lane):
    service = aiorpc.Service()
    service.expose(Log)
    service.expose(Log(), name="shared")
    async with (
        in_process(service, lane, allow_code=False) as (server, one),
        client_of(server.address, lane) as other,
    ):
        assert [await client.remote("Log").call("add", 0) for client in (one, other)] == [1, 1]
        assert [await client.ref("shared").call("add", 0) for client in (one, other)] == [1, 2]
        with pytest.raises(aiorpc.NotFound, match="is a class, not an object"):
            await one.ref("Log").call("read")


def test_plain_code_uses_refs(plain_workers):
    a, b, _ = plain_workers
    ref = b.remote(torch.add, a.remote(torch.ones, 2).by_value(), 1)
    assert ref.remote("sum").call("item").wait() == 4
