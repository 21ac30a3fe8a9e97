import asyncio
import itertools
import json
import threading

import pytest
import torch

import aiorpc
from aiorpc.profiler import events as event_builder
from aiorpc.profiler.spans import Record

PARTS = ("encode", "wire", "queue", "run", "decode")


def double(x):
    return x * 2


def fail():
    raise KeyError("missing")


def ask_peer(x):
    return aiorpc.current().peers["worker1"].call(double, x).wait()


async def never():
    await asyncio.Future()


def count_to(n):
    yield from (torch.ones(4) * i for i in range(n))


def assert_inside(inner_start, inner_duration, outer):
    assert outer.start - 1e-9 <= inner_start
    assert inner_start + inner_duration <= outer.start + outer.duration + 1e-9


async def test_an_event_names_both_ends_and_splits_its_time(workers):
    async with aiorpc.profile() as prof:
        await workers[0].call(double, torch.ones(100_000))
    (event,) = prof.events()
    assert (event.kind, event.function, event.callee, event.outcome) == ("call", "double", "worker0", "ok")
    assert 400_000 < event.bytes_sent < 401_000 and 400_000 < event.bytes_received < 401_000
    assert all(getattr(event, part) > 0 for part in PARTS)
    assert sum(getattr(event, part) for part in PARTS) == pytest.approx(event.duration)
    assert_inside(event.handler_start, event.handler_duration, event)
    assert event.operators == ()


async def test_every_kind_of_request_is_recorded(workers):
    a, b, _ = workers
    x = torch.ones(3, requires_grad=True)
    async with aiorpc.profile() as prof:
        hidden = a.remote(double, x)
        await aiorpc.backward(await b.call(torch.sum, hidden.by_value()))
        await hidden.to_here()
        assert len([item async for item in a.stream(count_to, 3)]) == 3
        await a.stats()
    here = prof.events()[0].caller
    assert sorted((e.kind, e.function, e.caller, e.callee) for e in prof.events()) == sorted(
        [
            ("remote", "double", here, "worker0"),
            ("call", "torch.sum", here, "worker1"),
            ("fetch", "to_here", "worker1", "worker0"),
            ("backward", "torch.sum", here, "worker1"),
            ("backward", "to_here", "worker1", "worker0"),
            ("backward", "double", here, "worker0"),
            ("fetch", "to_here", here, "worker0"),
            ("stream", "count_to", here, "worker0"),
        ]
    )


async def test_a_nested_call_lies_inside_its_parent(workers):
    async with aiorpc.profile() as prof:
        await workers[0].call(ask_peer, 1)
    outer, inner = prof.events()
    assert (inner.parent, inner.caller, inner.callee) == (outer.id, "worker0", "worker1")
    assert_inside(inner.start, inner.duration, outer)


async def test_calls_that_go_wrong_are_recorded_and_fail_as_usual(workers):
    worker = workers[0]
    async with aiorpc.profile() as prof:
        with pytest.raises(KeyError, match="missing"):
            await worker.call(fail)
        with pytest.raises(aiorpc.DeadlineExceeded):
            await worker.with_options(timeout=0.01).call(never)
        with pytest.raises(aiorpc.SerializationError):
            await worker.call(double, threading.Lock())
        worker.call(never).cancel()
        pending = worker.call(never)
    outcomes = ["KeyError", "DeadlineExceeded", "SerializationError", "cancelled", "unfinished"]
    assert [event.outcome for event in prof.events()] == outcomes
    pending.cancel()


@pytest.mark.parametrize("fn", [torch.neg, double], ids=["builtin", "user"])
class TestARecordIsThereWithItsResult:
    REPETITIONS = 1000
    X = torch.ones(2)

    async def test_awaited(self, workers, fn):
        for _ in range(self.REPETITIONS):
            async with aiorpc.profile() as prof:
                assert torch.equal(await workers[0].call(fn, self.X), fn(self.X))
                (event,) = prof.events()
                assert event.outcome == "ok" and event.handler_start is not None

    def test_waited_for(self, plain_workers, fn):
        for _ in range(self.REPETITIONS):
            with aiorpc.profile() as prof:
                assert torch.equal(plain_workers[0].call(fn, self.X).wait(), fn(self.X))
                (event,) = prof.events()
                assert event.outcome == "ok" and event.handler_start is not None

    def test_remote(self, plain_workers, fn):
        for _ in range(self.REPETITIONS):
            with aiorpc.profile() as prof:
                plain_workers[0].remote(fn, self.X)
            (event,) = prof.events()
            assert (event.kind, event.outcome) == ("remote", "ok") and event.handler_start is not None


async def test_a_profile_belongs_to_its_task_and_nests(workers):
    other = asyncio.ensure_future(asyncio.sleep(0))
    other.add_done_callback(lambda _: workers[0].call(abs, 1))
    async with aiorpc.profile() as outer:
        await other
        async with aiorpc.profile() as inner:
            await workers[0].call(double, 1)
        await workers[0].call(torch.ones, 1)
    await workers[0].call(abs, 1)
    assert [event.function for event in inner.events()] == ["double"]
    assert [event.function for event in outer.events()] == ["double", "torch.ones"]


async def sine_in_steps(x):
    await asyncio.sleep(0)
    return x.sin()


async def test_operators_are_filed_under_the_call_that_ran_them(workers):
    x = torch.ones(8, 8, requires_grad=True)
    async with aiorpc.profile(operators=True) as prof:
        await aiorpc.backward((await workers[0].call(torch.tanh, x)).sum())
        await workers[0].call(sine_in_steps, x.detach())
    forward, backward, stepped = ([op.name for op in event.operators] for event in prof.events())
    assert "aten::tanh" in forward and "aten::tanh_backward" in backward and "aten::sin" in stepped
    for event in prof.events():
        for operator in event.operators:
            assert operator.duration > 0
            assert_inside(operator.start, operator.duration, event)


_meeting = threading.Barrier(2)


def meet_around(name):
    _meeting.wait(30)
    getattr(torch, name)(torch.ones(4))
    _meeting.wait(30)


async def test_two_clients_that_profile_at_once_see_only_their_own(workers, plain_workers):
    async def profiled(client, name):
        async with aiorpc.profile(operators=True) as prof:
            await client.call(meet_around, name)
        (event,) = prof.events()
        return {operator.name for operator in event.operators} & {"aten::sin", "aten::cos"}

    seen = await asyncio.gather(profiled(workers[0], "sin"), profiled(plain_workers[0], "cos"))
    assert seen == [{"aten::sin"}, {"aten::cos"}]


@pytest.mark.parametrize("opts_in", [False, True])
async def test_a_worker_without_code_gives_operators_only_if_it_opts_in(opts_in):
    service = aiorpc.Service()
    service.expose(double)
    async with (
        aiorpc.serve(service, profile_operators=opts_in) as server,
        aiorpc.connect(server.address) as client,
        aiorpc.profile(operators=True) as prof,
    ):
        await client.call("double", torch.ones(2))
    (event,) = prof.events()
    assert event.run > 0
    assert ("aten::mul" in [operator.name for operator in event.operators]) == opts_in


def test_a_handler_lies_inside_its_call_whatever_its_clock_says():
    def record(start, skew):
        remote = [start + skew + moment for moment in (300, 350, 400, 600, 700)]
        return Record(
            "call",
            "f",
            "here",
            "far",
            "ok",
            0,
            0,
            (start, start + 100, start + 900, start + 1000),
            remote,
            b"",
        )

    hour = 3600 * 10**9
    # The second call comes after the far clock has drifted by more than a round trip.
    events, _ = event_builder.build([record(1000, hour), record(10**6, hour + 5000)], origin=0)
    for event in events:
        assert_inside(event.handler_start, event.handler_duration, event)
        assert (event.run, event.wire) == pytest.approx((200e-9, 400e-9))


async def test_the_table_sums_by_function(workers):
    async with aiorpc.profile() as prof:
        await asyncio.gather(*(workers[0].call(double, 1) for _ in range(3)))
        await asyncio.gather(workers[1].call(fail), return_exceptions=True)
    header, *rows = (line.split() for line in prof.table().splitlines())
    assert header[:6] == ["kind", "function", "caller", "callee", "count", "failed"]
    assert sorted((row[1], *row[3:6]) for row in rows) == [
        ("double", "worker0", "3", "0"),
        ("fail", "worker1", "1", "1"),
    ]


async def test_the_trace_has_a_track_for_each_worker_and_an_arrow_for_each_call(workers, tmp_path):
    async with aiorpc.profile(operators=True) as prof:
        await asyncio.gather(*(workers[0].call(ask_peer, torch.ones(2)) for _ in range(4)))
    prof.export_chrome_trace(tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {entry["args"]["name"]: entry["pid"] for entry in entries if entry["name"] == "process_name"}
    assert len(processes) == 3
    arrow_ends = {phase: sorted(e["id"] for e in entries if e["ph"] == phase) for phase in "sf"}
    assert arrow_ends["s"] == arrow_ends["f"] == list(range(1, 9))
    assert {e["pid"] for e in entries if e["name"] == "aten::mul"} == {processes["worker1"]}
    handlers = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in entries if e.get("cat") == "handler")
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(handlers))


def test_calls_are_ranges_in_torchs_profiler_until_their_reply(plain_workers):
    worker = plain_workers[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as prof:
        first = worker.call(meet_around, "sin")
        with torch.profiler.record_function("meanwhile"):
            second = worker.call(meet_around, "cos")
        first.wait(), second.wait()
        with torch.profiler.record_function("afterwards"):
            outliving = worker.call(never)
    outliving.cancel()
    ranges = {event.name: event.time_range for event in reversed(prof.events())}
    call = ranges["aiorpc::call meet_around"]
    assert (
        call.start
        < ranges["meanwhile"].start
        < ranges["meanwhile"].end
        < call.end
        < ranges["afterwards"].start
    )
    assert "aiorpc::call never" in ranges
