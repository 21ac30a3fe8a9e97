import asyncio
import itertools
import struct
import time
from unittest import mock

import pytest
import torch

import aiorpc
from aiorpc.gateway import values
from aiorpc.protocol.frames import MAX_FRAME_BYTES
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1.exchange_pb2 import Frame
from tests.gateway.conftest import Stub, failure, open_channel, request
from tests.support import TOKEN, eventually

Code = grpc.StatusCode


class Gate:
    """A handler that runs until the test lets it end."""

    def __init__(self):
        self.entered, self.opened, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def wait(self, *_):
        self.seconds_left = (deadline := aiorpc.current().deadline) and deadline - time.monotonic()
        self.entered.set()
        try:
            await self.opened.wait()
        finally:
            self.left.set()
        return "done"


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, n):
        before = self.total
        time.sleep(0)
        self.total = before + n
        return self.total

    def _reset(self):
        self.total = 0


def echo(value=None):
    return value


def count(n):
    yield from range(n)


def raises(text):
    raise ValueError(text)


async def items_of(call):
    return [response.result.integer async for response in call]


async def test_a_call_takes_arguments_and_keywords(serving):
    stub = await serving(scale=lambda x, *, by: x * by)
    x = {"tensor": {"dtype": "float32", "shape": [2], "data": struct.pack("<2f", 1, 2)}}
    result = await stub.result("scale", x, kwargs={"by": {"number": 1.5}})
    assert result.tensor.data == struct.pack("<2f", 1.5, 3)
    result = await stub.result("scale", x, kwargs={"by": {"integer": 2}}, tensors_as_numbers=True)
    assert result.tensor.floats == [2, 4]


async def test_a_call_carries_more_than_a_frame_but_not_without_limit(serving):
    stub = await serving(echo=echo)
    data = torch.arange(3 << 20, dtype=torch.int32).numpy().tobytes()
    tensor = {"dtype": "int32", "shape": [3 << 20], "data": data}
    assert (await stub.result("echo", {"tensor": tensor})).tensor.data == data
    assert (await failure(stub.result("echo", {"blob": bytes(65 << 20)}))).code() == Code.RESOURCE_EXHAUSTED


async def test_a_frame_of_exchange_keeps_its_own_limit(serving):
    call = (await serving()).channel.stream_stream("/aiorpc.v1.Worker/Exchange")()
    await call.read()
    await call.write(bytes(MAX_FRAME_BYTES + 1))
    goodbye = Frame.FromString(await call.read()).envelopes[0].goodbye
    assert goodbye.closing and f"may have {MAX_FRAME_BYTES}" in goodbye.failure.message


async def test_an_object_is_one_actor_for_every_kind_of_client(serving):
    stub = await serving(counter=Counter())
    async with aiorpc.connect(stub.server.address) as client:
        native = [client.call("counter.add", 1) for _ in range(50)]
        plain = await asyncio.gather(*(stub.result("counter.add", {"integer": 1}) for _ in range(50)))
        totals = [*await asyncio.gather(*native), *(each.integer for each in plain)]
    assert sorted(totals) == list(range(1, 101))


async def test_calls_share_a_batch():
    service = aiorpc.Service()
    batch = aiorpc.Batch(max_size=4, max_wait=100)
    service.expose(lambda items: [len(items)] * len(items), name="size", batch=batch)
    async with aiorpc.serve(service) as server, open_channel(server) as channel:
        stub = Stub(server, channel)
        results = await asyncio.gather(*(stub.result("size", {"integer": n}) for n in range(4)))
    assert [each.integer for each in results] == [4] * 4


async def test_a_burst_of_calls_is_not_shed(serving):
    stub = await serving(echo=echo)
    results = await asyncio.gather(*(stub.result("echo", {"integer": n}) for n in range(2000)))
    assert [each.integer for each in results] == list(range(2000))


@pytest.mark.parametrize(
    ("name", "args", "code", "text", "maybe_ran"),
    [
        ("nothing", [], Code.NOT_FOUND, "'nothing'", "false"),
        ("", [], Code.NOT_FOUND, "name", "false"),
        ("counter._reset", [], Code.NOT_FOUND, "no method", "false"),
        ("echo", [{"tensor": {"dtype": "int8"}}], Code.INVALID_ARGUMENT, "takes 1 bytes", "false"),
        ("raises", [{"text": "no good"}], Code.UNKNOWN, "no good", "true"),
        ("count", [{"integer": 1}], Code.FAILED_PRECONDITION, "generator", "true"),
        ("ref", [], Code.FAILED_PRECONDITION, "RRef", "true"),
        ("function", [], Code.FAILED_PRECONDITION, "allow", "true"),
    ],
)
async def test_a_failure_is_a_status_even_where_code_is_allowed(serving, name, args, code, text, maybe_ran):
    exposed = {"echo": echo, "raises": raises, "count": count, "counter": Counter()}
    options = {"allow_code": True, "insecure": True}
    stub = await serving(options, **exposed, ref=lambda: aiorpc.RRef(1), function=lambda: echo)
    error = await failure(stub.result(name, *args))
    assert (error.code(), error.trailing_metadata()["aiorpc-maybe-ran"]) == (code, maybe_ran)
    assert text in error.details()
    assert (await stub.result("echo", {"text": "next"})).text == "next"


async def test_a_long_exception_keeps_its_status_and_type(serving):
    stub = await serving(raises=raises)
    error = await failure(stub.result("raises", {"text": "ü\n\0" * 50_000}))
    assert (error.code(), error.trailing_metadata()["aiorpc-error"]) == (Code.UNKNOWN, "ValueError")
    error = await failure(stub.result("raises", {"text": "short"}))
    assert b"raise ValueError(text)" in error.trailing_metadata()["aiorpc-traceback-bin"]


async def test_bytes_that_are_no_request_are_an_invalid_argument(serving):
    stub = await serving(echo=echo)
    path = "/aiorpc.v1.Worker/Call"
    assert (await failure(stub.channel.unary_unary(path)(b"\xff"))).code() == Code.INVALID_ARGUMENT
    assert (await failure(stub.channel.stream_unary(path)(iter(())))).code() == Code.INVALID_ARGUMENT


async def test_the_token_is_checked_before_the_request_is_read(serving):
    stub = await serving({"token": TOKEN}, echo=echo, count=count)
    for metadata in ((), (("authorization", "Bearer wrong"),), (("authorization", TOKEN),)):
        garbage = stub.channel.unary_unary("/aiorpc.v1.Worker/Call")(b"\xff", metadata=metadata)
        stream = items_of(stub.Stream(request("count", {"integer": 1}), metadata=metadata))
        assert {(await failure(call)).code() for call in (garbage, stream)} == {Code.UNAUTHENTICATED}
    right = (("authorization", f"Bearer {TOKEN}"),)
    assert (await stub.Call(request("echo", {"integer": 1}), metadata=right)).result.integer == 1


async def test_the_handler_sees_the_deadline_and_a_cancellation(serving):
    stub = await serving(gate=(gate := Gate()))
    call = stub.Call(request("gate.wait"), timeout=100)
    await gate.entered.wait()
    assert 50 < gate.seconds_left < 102
    call.cancel()
    await gate.left.wait()


async def test_a_deadline_ends_the_call_and_its_handler(serving):
    stub = await serving(gate=(gate := Gate()))
    assert (await failure(stub.Call(request("gate.wait"), timeout=0.3))).code() == Code.DEADLINE_EXCEEDED
    await eventually(lambda: gate.left.is_set() == gate.entered.is_set())


@pytest.mark.parametrize(("error", "logged"), [(grpc.aio.InternalError, 0), (ZeroDivisionError, 1)])
async def test_a_bug_is_logged_but_not_an_answer_that_finds_its_caller_gone(serving, caplog, error, logged):
    stub = await serving(echo=echo)
    # The race cannot be staged, so this raises what gRPC does when it loses it.
    with mock.patch.object(values, "response", side_effect=error):
        await failure(stub.result("echo"))
    assert len(caplog.records) == logged


@pytest.mark.parametrize("limit", [{"max_calls_in_flight": 1}, {"max_buffered_bytes": 1500}], ids=str)
async def test_a_full_worker_refuses_at_once_and_names_the_limit(serving, limit):
    stub = await serving({"limits": aiorpc.Limits(**limit)}, gate=(gate := Gate()))
    heavy = request("gate.wait", {"blob": bytes(1000)})
    first = stub.Call(heavy)
    await gate.entered.wait()
    error = await failure(stub.Call(heavy))
    assert error.code() == Code.RESOURCE_EXHAUSTED and next(iter(limit)) in error.details()
    gate.opened.set()
    assert (await first).result.text == (await stub.Call(heavy)).result.text == "done"


async def test_the_workers_message_limit_holds_both_ways(serving):
    stub = await serving({"limits": aiorpc.Limits(max_message_bytes=1000)}, zeros=lambda n: bytes(n))
    for argument in ({"blob": bytes(2000)}, {"integer": 2000}):
        error = await failure(stub.result("zeros", argument))
        assert error.code() == Code.RESOURCE_EXHAUSTED and "max_message_bytes" in error.details()


async def test_draining_finishes_running_calls_and_serves_those_that_come_meanwhile(serving):
    stub = await serving(gate=(gate := Gate()), echo=echo)
    running = stub.Call(request("gate.wait"))
    await gate.entered.wait()
    closed = stub.server.close()
    assert (await stub.result("echo", {"integer": 1})).integer == 1
    gate.opened.set()
    assert (await running).result.text == "done"
    await closed


async def test_a_call_that_is_cut_short_is_not_offered_for_a_retry(serving):
    stub = await serving(gate=(gate := Gate()))
    running = stub.Call(request("gate.wait"))
    await gate.entered.wait()
    await stub.server.close(0)
    assert (await failure(running)).code() == Code.ABORTED


async def test_a_stream_gives_every_item_in_order(serving):
    stub = await serving(count=count)
    assert await items_of(stub.Stream(request("count", {"integer": 100}))) == list(range(100))
    assert await items_of(stub.Stream(request("count", {"integer": 0}))) == []


async def test_a_stream_gives_its_items_before_its_error(serving):
    async def breaks():
        yield 1
        raise KeyError("gone")

    call = (await serving(breaks=breaks)).Stream(request("breaks"))
    assert (await call.read()).result.integer == 1
    assert (await failure(call.read())).code() == Code.UNKNOWN


async def test_a_reader_that_stops_holds_the_generator_back_and_cancelling_closes_it(serving):
    made, closed = itertools.count(), asyncio.Event()

    async def endless():
        try:
            while True:
                next(made)
                yield bytes(1 << 20)
        finally:
            closed.set()

    stub = await serving(endless=endless, echo=echo)
    call = stub.Stream(request("endless"))
    await call.read()
    for _ in range(200):  # Each is several turns of the loop, in which a free generator would go on.
        await stub.result("echo")
    assert next(made) < 100
    call.cancel()
    await closed.wait()
