"""Middleware, refusals, gates and validation."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import enum
import threading
from collections.abc import Iterable, Iterator

import pydantic
import pytest
import torch

import aiorpc
from tests.gateway.conftest import failure, request
from tests.support import eventually, stat_reaches


class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return self.entries


async def drain(stream):
    with stream if isinstance(stream, aiorpc.Stream) else contextlib.nullcontext():
        return [item async for item in stream]


async def test_middleware_sees_every_way_in(service, start):
    seen = []
    service.expose(Log)
    service.expose(log := Log(), name="log")
    service.expose(torch.ones(1), name="weights")
    service.expose(lambda x: x, name="batch", batch=aiorpc.Batch())
    service.expose(lambda: (yield), name="items")

    @service.middleware
    async def guard(call, next):
        seen.append(call.function)
        raise aiorpc.Rejected("no", status="PERMISSION_DENIED")

    served = await start("t", token="t", allow_code=True)
    client, stub, token = served.client, served.stub, [("authorization", "Bearer t")]
    ways = {
        "log.add": [client.call("log.add", 1), client.ref("log").call("add", 1)],
        "Log": [client.remote("Log").to_here()],
        "weights": [client.ref("weights").to_here()],
        "batch": [client.call("batch", 1)],
        "items": [drain(client.stream("items"))],
        None: [client.call(print), client.ref("log").call(Log.add, 1)],
    }
    for call in (call for calls in ways.values() for call in calls):
        with pytest.raises(aiorpc.Rejected, match="no") as caught:
            await call
        error = caught.value
        assert (error.status, error.maybe_ran, error.__cause__) == ("PERMISSION_DENIED", False, None)
    assert sorted(seen, key=str) == sorted((name for name, calls in ways.items() for _ in calls), key=str)
    for call in (
        stub.Call(request("batch"), metadata=token),
        drain(stub.Stream(request("items"), metadata=token)),
    ):
        assert (await failure(call)).code().name == "PERMISSION_DENIED"
    assert log.entries == []


async def test_middleware_nests_and_has_the_result_the_error_and_the_context(service, start):
    variable, events = contextvars.ContextVar("variable"), []
    service.expose(lambda n: {"value": variable.get() // n}, name="divide")
    service.expose(lambda: (events.append(n) or n for n in range(2)), name="items")

    @service.middleware
    async def outer(call, next):
        variable.set(6)
        try:
            return await next()
        except ZeroDivisionError:
            return "caught"
        finally:
            events.append("end")

    @service.middleware
    async def inner(call, next):
        if isinstance(result := await next(), dict):
            result["added"] = variable.get()
        return result

    client = (await start()).client
    assert await drain(client.stream("items")) == [0, 1] and events == [0, 1, "end"]
    assert [await client.call("divide", n) for n in (2, 0)] == [{"value": 3, "added": 6}, "caught"]
    with pytest.raises(TypeError, match="unsupported operand") as caught:
        await client.call("divide", "x")
    assert "variable.get() // n" in caught.value.__cause__.remote_traceback


async def test_slow_middleware_changes_neither_order_nor_snapshots_nor_gradients(service, start):
    buffer = torch.zeros(2)
    service.expose(Log)
    service.expose(torch.sin, name="sin", grad=True)
    service.expose(lambda x: buffer.copy_(torch.tensor(x))[: len(x)], name="batch", batch=aiorpc.Batch(2, 30))

    @service.middleware
    async def dawdle(call, next):
        await asyncio.sleep(float(call.metadata.get("before", 0)))
        result = await next()
        await asyncio.sleep(0.002)
        return result

    client = (await start()).client
    log = client.remote("Log")
    calls = [log.with_options(metadata={"before": str(0.02 / (n + 1))}).call("add", n) for n in range(4)]
    assert await asyncio.gather(*calls) == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]
    assert await asyncio.gather(*[client.call("batch", n) for n in range(6)]) == list(range(6))
    x = torch.zeros((), requires_grad=True)
    await aiorpc.backward(await client.call("sin", x))
    assert x.grad == 1


async def test_a_rejection_that_escapes_from_a_nested_call_is_the_handlers_failure(workers):
    def refuse():
        raise aiorpc.Rejected("no")

    with pytest.raises(aiorpc.RemoteError, match="Rejected") as caught:
        await workers[0].call(lambda: aiorpc.current().peers["worker1"].call(refuse).wait())
    assert caught.value.maybe_ran
    with pytest.raises(ValueError, match="status"):
        aiorpc.Rejected("no", status="OK")


@pytest.mark.parametrize("kind", ["plain", "async", "stream", "method", "batch"])
async def test_calls_past_the_queue_are_shed_and_a_place_that_is_left_is_free(service, start, kind):
    release, started = threading.Event(), []

    def plain(n):
        started.append(n)
        release.wait(30)
        return n

    async def awaiting(n):
        return await asyncio.to_thread(plain, n)

    targets = {"async": awaiting, "stream": lambda n: (yield plain(n))}
    targets["method"] = type("Model", (), {"__call__": lambda _, n: plain(n)})()
    batch = aiorpc.Batch() if kind == "batch" else None
    service.expose(targets.get(kind, plain), name="f", concurrency=1, max_queue=2, batch=batch)
    client = (await start()).client

    async def call(n):
        return (await drain(client.stream("f", n)))[0] if kind == "stream" else await client.call("f", n)

    calls = [asyncio.create_task(call(n)) for n in range(4)]
    try:
        with pytest.raises(aiorpc.Overloaded, match="max_queue=2") as caught:
            await calls[3]
        await eventually(lambda: started)
        calls[1].cancel()
        await stat_reaches(client, "calls_in_flight", 2)
        calls.append(asyncio.create_task(call(4)))
        await stat_reaches(client, "calls_in_flight", 3)
        assert len(started) == 1 and not caught.value.maybe_ran
    finally:
        release.set()
    assert await asyncio.gather(calls[0], calls[2], calls[4]) == [0, 2, 4]
    assert len(started) == 3


async def test_a_cancelled_thread_keeps_its_place_until_it_returns(service, start):
    release, entered = threading.Event(), threading.Event()
    service.expose(lambda: entered.set() or release.wait(30), name="f", concurrency=1, max_queue=0)
    client = (await start()).client
    first = client.call("f")
    await eventually(entered.is_set)
    first.cancel()
    with pytest.raises(aiorpc.Overloaded):
        await client.call("f")
    release.set()
    await stat_reaches(client, "calls_in_flight", 0)
    assert await client.call("f")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Query:
    vector: torch.Tensor
    mode: Mode = Mode.FAST
    day: datetime.date | None = None


def search(query: Query, k: int = pydantic.Field(3, gt=0), *tags: str, exact: bool = False, **weights: float):
    return repr((query, k, tags, exact, weights))


class Index:
    def __init__(self, size: int):
        self.size = size

    def grow(self, by: int):
        return self.size + by


async def test_arguments_are_converted_by_their_annotations(service, start):
    def doubled(n: list[int]):
        return [2 * each for each in n]

    def total(numbers: Iterator[int]):
        return sum(numbers)

    for target in (search, Index, total):
        service.expose(target, validate=True)
    service.expose(doubled, validate=True, batch=aiorpc.Batch())
    served = await start()
    client, query = served.client, Query(torch.ones(1), day=datetime.date(2024, 2, 29))
    assert await client.call("search", query) == repr((query, 3, (), False, {}))
    assert await client.call("search", query, "2", "a", exact=1, w=1) == repr(
        (query, 2, ("a",), True, {"w": 1.0})
    )
    assert await client.remote("Index", "2").call("grow", 1.0) == 3
    assert await client.call("doubled", "4") == 8
    assert await client.call("total", aiorpc.streamed(["1", 2])) == await client.call("total", ["1", 2]) == 3
    misfits = {
        r"query\['vector'\]: .*Tensor": client.call("search", {"vector": "secret"}),
        r"query\['mode'\]": client.call("search", {"vector": query.vector, "mode": "secret"}),
        "k: .*greater than 0": client.call("search", query, 0),
        "missing.*query": client.call("search"),
        "Index.grow.*by": client.remote("Index", 1).call("grow", "secret"),
        "doubled.*n: ": client.call("doubled", [1]),
        "an item of numbers": client.call("total", aiorpc.streamed(["secret"])),
    }
    for message, call in misfits.items():
        with pytest.raises(aiorpc.Rejected, match=message) as caught:
            await call
        assert "secret" not in str(caught.value)
    assert (await failure(served.stub.result("search"))).code().name == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "options", [{"concurrency": 0}, {"concurrency": 1, "max_queue": -1}, {"max_queue": 1}]
)
def test_bad_capacities_are_refused(service, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        service.expose(abs, **options)


async def test_a_ref_leads_round_no_middleware(service, start):
    service.expose(log := Log(), name="log")
    service.expose(lambda value: value.entries, name="show")
    service.expose(lambda ref: ref.call("add", 1), name="use")

    @service.middleware
    async def guard(call, next):
        if call.function.startswith("log") and "key" not in call.metadata:
            raise aiorpc.Rejected("no key")
        return await next()

    client = (await start()).client
    with pytest.raises(aiorpc.Unauthorized, match="by_value"):
        await client.call("show", client.ref("log").by_value())
    with pytest.raises(aiorpc.RemoteError, match="no key"):
        await client.call("use", client.ref("log"))
    assert (
        await client.with_options(metadata={"key": ""}).call("use", client.ref("log")) == log.entries == [1]
    )


@pytest.mark.parametrize("wrap", [lambda work: work, asyncio.shield], ids=["cancelled", "shielded"])
async def test_middleware_may_give_up_on_a_thread_which_keeps_its_place(service, start, wrap):
    release, entered, told = threading.Event(), threading.Event(), []

    class Slow:
        def __call__(self):
            entered.set()
            release.wait(30)
            told.append(aiorpc.current().cancelled)

    service.expose(Slow(), name="slow", concurrency=1, max_queue=0)

    @service.middleware
    async def impatient(call, next):
        waiting = asyncio.ensure_future(wrap(next()))
        await eventually(lambda: waiting.done() or entered.is_set())
        entered.clear()
        if waiting.cancel():
            await asyncio.wait([waiting])
            return "too slow"
        return waiting.result()

    client = (await start()).client
    try:
        assert await client.call("slow") == "too slow"
        with pytest.raises(aiorpc.Overloaded):
            await client.call("slow")
    finally:
        release.set()
    await stat_reaches(client, "calls_in_flight", 0)
    assert told == [wrap is not asyncio.shield]


async def test_middleware_holds_up_neither_other_middleware_nor_the_next_batch(service, start):
    arrived, all_here, second_is_done = [], asyncio.Event(), asyncio.Event()
    service.expose(Log(), name="log")
    service.expose(lambda x: x, name="batch", batch=aiorpc.Batch(1))

    @service.middleware
    async def meet(call, next):
        arrived.append(call)
        if len(arrived) == 3:
            all_here.set()
        await all_here.wait()
        result = await next()
        if result == "first":
            await second_is_done.wait()
        return result

    client = (await start()).client
    assert (await asyncio.gather(*[client.call("log.add", n) for n in range(3)]))[-1] == [0, 1, 2]
    first = client.call("batch", "first")
    assert await client.call("batch", "second") == "second"
    second_is_done.set()
    await first


async def test_a_calls_own_callback_needs_no_place(service, start):
    class Tree:
        async def depth(self, me, n):
            return n and 1 + await me.call("depth", me, n - 1)

    service.expose(Tree(), name="tree", concurrency=1)
    tree = (await start()).client.ref("tree")
    assert await tree.call("depth", tree, 3) == 3


async def test_lists_and_optional_streams_are_checked_too(service, start):
    def twice(numbers: Iterable[int] | None):
        return numbers and [sum(numbers), sum(numbers)]

    def scaled(x: list[int], by: list[int] | None = None):
        return [each * (factor or 1) for each, factor in zip(x, by, strict=True)]

    service.expose(twice, validate=True)
    service.expose(scaled, validate=True, batch=aiorpc.Batch())
    client = (await start()).client
    assert [await client.call("twice", ["1", 2]), await client.call("twice", None)] == [[3, 3], None]
    assert [await client.call("scaled", 2), await client.call("scaled", 2, "3")] == [2, 6]
    for name, *args in (
        ("twice", aiorpc.streamed(["x"])),
        ("scaled", 1, "x"),
        ("scaled", aiorpc.streamed([1])),
    ):
        with pytest.raises(aiorpc.Rejected):
            await client.call(name, *args)
