"""Streamed arguments, and everyday values."""

import asyncio
import datetime
import decimal
import enum
import itertools
import pathlib
import threading
import uuid
import zoneinfo

import pytest
import torch

import aiorpc
from aiorpc.v1 import call_pb2 as pb
from tests.gateway.conftest import failure, request
from tests.support import eventually, stat_reaches


async def total(numbers, start=0):
    return sum([each async for each in numbers], start)


def running(numbers):
    yield from itertools.accumulate(numbers)


@pytest.fixture
async def served(service, start):
    for target in (total, running, next):
        service.expose(target)
    service.expose(lambda value: value, name="echo")
    return await start()


async def count(to):
    for n in range(to):
        yield n


async def test_any_iterable_arrives_as_an_iterator(served):
    client = served.client
    assert await client.call("total", aiorpc.streamed(count(100)), start=1) == 4951
    assert await client.call("total", numbers=aiorpc.streamed([])) == 0
    assert await client.remote("total", aiorpc.streamed(torch.ones(3, 1 << 15))).to_here() is not None
    async with aiorpc.pool([client]) as pool:
        assert [n async for n in pool.stream("running", aiorpc.streamed(range(4)))] == [0, 1, 3, 6]
    once = aiorpc.streamed(iter([1]))
    assert await client.call("total", once) == 1
    with pytest.raises(RuntimeError, match="already read"):
        await client.call("total", once)


@pytest.mark.parametrize("end", ["returns", "is closed"])
async def test_the_source_runs_only_a_little_ahead_and_is_closed_with_the_handler(served, end):
    read, closed = [], threading.Event()

    def endless():
        try:
            for n in itertools.count():
                read.append(n)
                yield n
        finally:
            closed.set()

    source = aiorpc.streamed(endless())
    if end == "returns":
        assert await served.client.call("next", source) == 0
    else:
        async with served.client.stream("running", source) as sums:
            assert [await anext(sums) for _ in range(3)] == [0, 1, 3]
    await eventually(closed.is_set)
    assert len(read) <= 3 * aiorpc.Limits().stream_window


async def test_the_sources_error_reaches_the_handler_and_a_cancellation_the_source(served):
    waiting, cancelled = asyncio.Event(), asyncio.Event()

    async def stuck():
        try:
            yield waiting.set() or await asyncio.Future()
        finally:
            cancelled.set()

    with pytest.raises(ZeroDivisionError):
        await served.client.call("total", aiorpc.streamed(1 // n for n in (1, 0)))
    call = served.client.call("total", aiorpc.streamed(stuck()))
    await waiting.wait()
    call.cancel()
    await cancelled.wait()
    await stat_reaches(served.client, "calls_in_flight", 0)


async def test_a_stream_can_be_passed_on_to_a_peer(workers):
    def forward(numbers):
        return aiorpc.current().peers["worker1"].call(total, aiorpc.streamed(numbers))

    assert await workers[0].call(forward, aiorpc.streamed(range(50))) == 1225


def with_input(stub, kind, name):
    codecs = pb.CallRequest.SerializeToString, pb.CallResponse.FromString
    return getattr(stub.channel, kind)(f"/aiorpc.v1.Worker/{name}WithInput", *codecs)


async def test_stock_callers_stream_input_too(served):
    items = [request("", pb.Value(integer=n)) for n in range(4)] + [request("")]
    call, stream = (
        with_input(served.stub, "stream_unary", "Call"),
        with_input(served.stub, "stream_stream", "Stream"),
    )
    assert (await call(iter([request("total", pb.Value(integer=10)), *items]))).result.integer == 16
    assert [each.result.integer async for each in stream(iter([request("running"), *items]))] == [0, 1, 3, 6]
    assert "without its last" in (await failure(call(iter([request("total"), items[0]])))).details()


async def test_a_stock_caller_that_leaves_does_not_look_like_the_end_of_its_input(service, start):
    events = asyncio.Queue()

    @service.expose
    async def upload(parts):
        try:
            async for part in parts:
                events.put_nowait(part)
            events.put_nowait("complete")
        finally:
            events.put_nowait("end")

    stub = (await start()).stub
    for _ in range(20):
        call = with_input(stub, "stream_unary", "Call")()
        await call.write(request("upload"))
        await call.write(request("", pb.Value(text="part")))
        assert await events.get() == "part"
        call.cancel()
        assert await events.get() == "end"


class Colour(enum.Enum):
    RED = "red"


BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
EVERYDAY = [
    uuid.UUID(int=7),
    datetime.datetime(2024, 10, 27, 2, 30, 0, 1, BERLIN, fold=1),
    datetime.datetime(1, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(minutes=-90))),
    datetime.datetime.max,
    datetime.date(2024, 2, 29),
    datetime.time(1, 2, tzinfo=BERLIN),
    datetime.timedelta(days=-999_999_999, microseconds=1),
    *map(decimal.Decimal, ("0.10", "-0", "NaN", "1E+99")),
    *(pathlib.Path("a/b"), pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/a")),
    *(bytearray(b"ab"), bytearray(100_000)),
]


async def test_everyday_values_need_no_code(served):
    assert repr(await served.client.call("echo", EVERYDAY)) == repr(EVERYDAY)
    assert await served.client.call("echo", {Colour.RED: {EVERYDAY[0]}}) == {"red": {EVERYDAY[0]}}
    with pytest.raises(aiorpc.SerializationError, match=r"allow_code.* run any code"):
        await served.client.call("echo", object())


async def test_a_stock_caller_gets_them_as_text(service, start):
    service.expose(lambda: [EVERYDAY[4], decimal.Decimal("0.10"), Colour.RED], name="values")
    result = await (await start()).stub.result("values")
    assert [each.text for each in result.list.items] == ["2024-02-29", "0.10", "red"]
