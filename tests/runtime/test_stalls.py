"""Programs that could hang, hold up the loop or their neighbours, or leak."""

import asyncio
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.autograd import isolation
from aiorpc.concurrency import loops
from tests.codec.support import encode, round_trip
from tests.support import PATIENCE, TOKEN, run_python


def count_down(peer, other, depth, ballast):
    if not depth:
        return 0
    calls = [aiorpc.current().peers[peer].call(count_down, other, peer, depth - 1, ballast) for _ in range(2)]
    return 1 + min(call.wait() for call in calls)


async def test_nested_calls_get_through_when_their_callers_have_all_the_credit():
    limits = aiorpc.Limits(max_calls_in_flight=4, max_buffered_bytes=1 << 20)
    async with aiorpc.spawn(2, limits=limits) as (first, _):
        for ballast in (b"", bytes(300 << 10)):
            calls = [first.call(count_down, "worker1", "worker0", 5, ballast) for _ in range(6)]
            assert await asyncio.gather(*calls) == [5] * 6


async def test_a_call_gets_through_when_streams_have_all_the_credit():
    service = aiorpc.Service()
    service.expose(lambda: range(100), name="count")
    service.expose(abs)
    limits = aiorpc.Limits(max_calls_in_flight=2)
    async with aiorpc.serve(service, limits=limits) as server, aiorpc.connect(server.address) as client:
        with client.stream("count") as one, client.stream("count") as other:
            assert [await anext(one), await anext(other)] == [0, 0]
            assert await asyncio.gather(*(client.call("abs", -n) for n in range(3))) == [0, 1, 2]


def test_keys_with_small_groups_of_equal_hashes_arrive():
    grid = {(x, y): x for x in range(-300, 300) for y in (-2, -1, 0)}
    cube = {(x, y, z) for x in range(-20, 20) for y in range(-20, 20) for z in range(-3, 3)}
    assert round_trip([grid, cube]) == [grid, cube]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [bytes(1000)] * 50_000,
        lambda: "x" * 50_000_000,
        lambda: {"rows": [[0.5] * 1000] * 20_000},
        lambda: np.zeros((5000, 2500))[:, ::2],
        lambda: bytearray(50_000_000),
        lambda: Holder([bytes([row % 256]) * 1000 for row in range(50_000)]),
    ],
    ids=["blobs", "text", "numbers", "array", "pickled", "pickled rows"],
)
def test_a_value_past_the_limit_is_refused_before_it_is_copied(make):
    value = make()
    tracemalloc.start()
    try:
        with pytest.raises(aiorpc.LimitExceeded, match="max_message_bytes"):
            encode(value, allow_code=True, limits=aiorpc.Limits(max_message_bytes=1 << 20))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


class Holder:
    def __init__(self, value):
        self.value = value


async def test_the_workers_limit_counts_before_the_copy_too():
    limits = aiorpc.Limits(max_message_bytes=1000)
    async with (
        aiorpc.serve(aiorpc.Service(), limits=limits) as server,
        aiorpc.connect(server.address) as client,
    ):
        refused = client.call("any", [bytes(100)] * 100)
        assert refused.done() and "at least" in str(refused.exception())


def is_on_a_loop():
    return loops.running() is not None


class TellsWhereItIsLoaded:
    def __reduce__(self):
        return is_on_a_loop, ()


class Recorder:
    def __init__(self):
        self.seen = []

    async def note(self, value):
        self.seen.append(value)

    async def items(self):
        yield TellsWhereItIsLoaded()
        yield "plain"


async def test_pickles_are_loaded_off_the_loop_and_order_is_kept(workers):
    assert await workers[0].call(TellsWhereItIsLoaded) is False
    recorder = workers[0].remote(Recorder)
    assert [item async for item in recorder.stream("items")] == [False, "plain"]
    await asyncio.gather(*(recorder.call("note", each) for each in [TellsWhereItIsLoaded(), "plain"] * 20))
    assert await recorder.call(getattr, "seen") == [False, "plain"] * 20


def test_a_step_walks_no_graph_of_another_model(monkeypatch):
    class Graph:
        def __init__(self, root):
            self.pending_roots = [root]

    model, other, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    graphs = [Graph(early := model(x).sum()), *(Graph(other(x)) for _ in range(200))]
    isolation.add_updater(model, model)
    for each in graphs:
        isolation.add_graph(each)
    assert len(isolation._unindexed) < 100, "the first step would walk them all"
    isolation.preserve(list(model.parameters()))
    expected = model.weight.detach().sum(0)
    model.weight.detach().zero_()

    monkeypatch.setattr(isolation, "nodes_under", lambda _: pytest.fail("a graph was walked again"))
    isolation.preserve(list(model.parameters()))
    torch.testing.assert_close(torch.autograd.grad(early, x)[0], expected)


def test_finished_loops_are_let_go(plain_workers):
    async def call_once():
        async with aiorpc.connect(plain_workers[0].address, token=TOKEN) as client:
            await client.stats()
        return weakref.ref(asyncio.get_running_loop())

    finished = [asyncio.run(call_once()) for _ in range(5)]
    gc.collect()
    assert [loop() for loop in finished[:-1]] == [None] * 4


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_stray_thread_does_not_get_its_worker_killed(start_method):
    script = f"""
        import logging, threading, aiorpc

        def leave_one_behind():
            logging.disable()
            threading.Thread(target=threading.Event().wait, args=({3 * PATIENCE},), daemon=False).start()

        with aiorpc.spawn(1, start_method={start_method!r}) as workers:
            workers[0].call(leave_one_behind).wait()
        print(workers.exit_codes)
    """
    assert run_python(script) == "[0]\n"
