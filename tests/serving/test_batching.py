import asyncio
import contextlib
import functools
import gc
import threading
import weakref

import cloudpickle
import pytest
import torch

import aiorpc
from aiorpc import Batch
from tests.support import PATIENCE, eventually, stat_reaches

NEVER = 1000.0


@contextlib.asynccontextmanager
async def serving(function, batch, **options):
    service = aiorpc.Service()
    service.expose(function, name="f", batch=batch)
    async with aiorpc.serve(service, **options) as server, aiorpc.connect(server.address) as client:
        yield client


class Doubler:
    """Notes its batches, and holds each until the gate is open."""

    def __init__(self):
        self.batches = []
        self.gate = threading.Event()

    def plain(self, x):
        self.batches.append(x)
        assert self.gate.wait(PATIENCE)
        return [2 * each for each in x]

    async def asynchronous(self, x):
        self.batches.append(x)
        await eventually(self.gate.is_set)
        return [2 * each for each in x]


@pytest.fixture
def doubler():
    return Doubler()


@pytest.fixture(params=["plain", "asynchronous"])
def double(request, doubler):
    return getattr(doubler, request.param)


async def test_a_lone_call_runs_at_once_and_those_behind_it_form_batches(doubler, double):
    async with serving(double, Batch(3)) as client, aiorpc.connect(client.address) as other:
        calls = [client.call("f", 0)]
        await eventually(lambda: doubler.batches)
        for x in range(1, 6):
            calls.append((client, other)[x % 2].call("f", x))
            await stat_reaches(client, "calls_in_flight", x + 1)
        doubler.gate.set()
        assert await asyncio.gather(*calls) == [0, 2, 4, 6, 8, 10]
    assert doubler.batches == [[0], [1, 2, 3], [4, 5]]


async def test_max_wait_holds_a_batch_until_it_is_full(doubler, double):
    doubler.gate.set()
    async with serving(double, Batch(2, NEVER)) as client:
        first = client.call("f", 1)
        await stat_reaches(client, "calls_in_flight", 1)
        assert await asyncio.gather(first, client.call("f", 2)) == [2, 4]
    assert doubler.batches == [[1, 2]]


async def test_a_batch_that_does_not_fill_runs_after_max_wait():
    async with serving(lambda x: x, Batch(100, 0.02)) as client:
        assert await client.call("f", 1) == 1


async def test_cancelled_late_and_departed_callers_leave_the_queue(doubler, double):
    doubler.gate.set()
    async with serving(double, Batch(3, NEVER)) as client:
        async with aiorpc.connect(client.address) as other:
            cancelled, departed = client.call("f", -1), other.call("f", -2)
            await stat_reaches(client, "calls_in_flight", 2)
            cancelled.cancel()
        with pytest.raises(aiorpc.Disconnected):
            await departed
        with pytest.raises(aiorpc.DeadlineExceeded):
            await client.with_options(timeout=0.02).call("f", -3)
        await stat_reaches(client, "calls_in_flight", 0)
        assert await asyncio.gather(*(client.call("f", x) for x in (1, 2, 3))) == [2, 4, 6]
    assert doubler.batches == [[1, 2, 3]]


async def test_leaving_a_running_batch_harms_nobody_else(doubler, double):
    async with serving(double, Batch(2, NEVER)) as client:
        first, second = client.call("f", 1), client.call("f", 2)
        await eventually(lambda: doubler.batches)
        first.cancel()
        await stat_reaches(client, "calls_in_flight", 1)
        doubler.gate.set()
        assert await second == 4


async def test_an_abandoned_plain_batch_is_told_and_is_not_overlapped():
    running, gate = [], threading.Event()

    def handler(x):
        running.append(aiorpc.current())
        assert gate.wait(PATIENCE)
        return x

    async with serving(handler, Batch(2, NEVER)) as client:
        calls = [client.call("f", x) for x in range(4)]
        await eventually(lambda: running)
        calls[0].cancel()
        await stat_reaches(client, "calls_in_flight", 3)
        assert not running[0].cancelled
        calls[1].cancel()
        await stat_reaches(client, "calls_in_flight", 2)
        assert running[0].cancelled and len(running) == 1
        gate.set()
        assert await asyncio.gather(*calls[2:]) == [2, 3]


async def test_an_abandoned_batch_cancels_its_nested_calls(workers):
    def handler(x):
        return x if x == [0] else workers[0].call(asyncio.sleep, NEVER).wait()

    async with serving(handler, Batch()) as client:
        call = client.call("f", 1)
        await stat_reaches(workers[0], "calls_in_flight", 1)
        call.cancel()
        await stat_reaches(workers[0], "calls_in_flight", 0)
        assert await client.call("f", 0) == 0


async def test_an_abandoned_async_batch_is_cancelled():
    started = asyncio.Event()

    async def handler(x):
        started.set()
        await asyncio.sleep(x[0])
        return x

    async with serving(handler, Batch()) as client:
        call = client.call("f", NEVER)
        await started.wait()
        call.cancel()
        assert await client.call("f", 0) == 0


async def test_the_deadline_is_that_of_the_most_patient_caller():
    async with serving(lambda x: [aiorpc.current().deadline] * len(x), Batch(2, NEVER)) as client:

        async def deadline(*timeouts):
            return (await asyncio.gather(*(client.with_options(timeout=t).call("f", 0) for t in timeouts)))[0]

        assert await deadline(100, None) is None
        assert await deadline(100, 900) - await deadline(100, 100) > 700


async def test_defaults_and_keywords_bind_to_parameters():
    def handler(a, /, b=10, *, c=100, fixed):
        assert fixed == "by the partial"
        return list(zip(a, b, c, strict=True))

    async with serving(functools.partial(handler, fixed="by the partial"), Batch(3, NEVER)) as client:
        for args, kwargs, text in [((), {}, "missing"), ((1, 2, 3), {}, "too many"), ((1,), {"d": 1}, "'d'")]:
            with pytest.raises(TypeError, match=rf"f\(\): .*{text}"):
                await client.call("f", *args, **kwargs)
        calls = client.call("f", 1), client.call("f", 2, 20), client.call("f", 3, c=300, b=30)
        assert await asyncio.gather(*calls) == [(1, 10, 100), (2, 20, 100), (3, 30, 300)]
        assert (await client.describe())[0]["signature"] == "(a, /, b=10, *, c=100)"


async def outcomes(function, size):
    async with serving(function, Batch(size, NEVER)) as client:
        return await asyncio.gather(*(client.call("f", x) for x in range(size)), return_exceptions=True)


async def test_a_bad_result_fails_only_its_own_caller():
    results = await outcomes(lambda x: ["fine", KeyError("mine"), object(), StopIteration(), None], 5)
    assert list(map(type, results)) == [str, KeyError, aiorpc.SerializationError, RuntimeError, type(None)]
    assert results[1].args == ("mine",)


async def test_an_exception_that_the_handler_raises_fails_the_whole_batch():
    def divide(x):
        return [1 / each for each in x]

    for error in await outcomes(divide, 3):
        assert isinstance(error, ZeroDivisionError)
        assert "in divide" in error.__cause__.remote_traceback


@pytest.mark.parametrize(
    ("result", "kind", "text"),
    [
        ([1], ValueError, "'f' returned 1 results for a batch of 2"),
        ([1, 2, 3], ValueError, "returned 3 results"),
        (None, TypeError, "must return a list"),
        ("ab", TypeError, "not a str"),
        ({0: 1, 1: 2}, TypeError, "not a dict"),
        (torch.tensor(1), TypeError, "must return a list"),
    ],
)
async def test_a_result_of_the_wrong_shape_is_a_clear_error(result, kind, text):
    for error in await outcomes(lambda x: result, 2):
        assert isinstance(error, kind) and text in str(error)


async def test_rows_of_a_reused_tensor_are_sent_before_the_next_batch_overwrites_them():
    out = torch.zeros(2, 1000)

    async def handler(x):
        return out.copy_(torch.tensor(x).unsqueeze(1))

    async with serving(handler, Batch(2, NEVER)) as client:
        rows = await asyncio.gather(*(client.call("f", x) for x in range(10)))
    assert [row.unique().tolist() for row in rows] == [[x] for x in range(10)]


async def test_a_plain_handler_runs_on_the_workers_threads_without_gradients():
    def handler(x):
        return [(each * 2, threading.current_thread().name, torch.is_grad_enabled()) for each in x]

    async with serving(handler, Batch()) as client:
        y, thread, grad = await client.call("f", torch.ones(1, requires_grad=True))
        assert (y.item(), thread, grad) == (2, "aiorpc-handler", False)
        with pytest.raises(RuntimeError, match="grad=True"):
            await aiorpc.backward(y.sum())


async def test_only_callers_with_the_same_autocast_share_a_batch():
    async with serving(lambda x: [each @ each for each in x], Batch(4, 0.05)) as client:
        calls = []
        for enabled in (True, False, True, False):
            with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
                calls.append(client.call("f", torch.eye(2)))
        assert [y.dtype for y in await asyncio.gather(*calls)] == [torch.bfloat16, torch.float32] * 2


async def test_a_call_that_was_still_queued_when_the_worker_stopped_is_safe_to_retry(doubler):
    service = aiorpc.Service()
    service.expose(doubler.asynchronous, name="f", batch=Batch(1))
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        calls = [client.call("f", 1), client.call("f", 2)]
        await stat_reaches(client, "calls_in_flight", 2)
        await eventually(lambda: doubler.batches)
        await server.close(0)
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [(type(each), each.maybe_ran) for each in errors] == [
        (aiorpc.Disconnected, True),
        (aiorpc.Disconnected, False),
    ]


@pytest.mark.parametrize("fails", [False, True])
async def test_arguments_are_freed_without_the_collector(fails):
    seen = []

    def handler(x):
        seen.extend(map(weakref.ref, x))
        if fails:
            raise KeyError
        return x

    gc.disable()
    try:
        async with serving(handler, Batch()) as client:
            await asyncio.gather(*(client.call("f", torch.ones(1)) for _ in range(3)), return_exceptions=True)
            await eventually(lambda: len(seen) == 3 and all(each() is None for each in seen), timeout=5)
    finally:
        gc.enable()


async def test_a_service_batches_on_several_loops_and_after_pickling():
    service = aiorpc.Service()

    @service.expose(batch=Batch(2, NEVER))
    def size(x):
        return [len(x)] * len(x)

    def call_twice(service):
        with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
            return [call.wait() for call in [client.call("size", 0), client.call("size", 0)]]

    assert size([0]) == [1]
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        waiting = client.call("size", 0)
        await stat_reaches(client, "calls_in_flight", 1)
        for each in (service, cloudpickle.loads(cloudpickle.dumps(service))):
            assert await asyncio.to_thread(call_twice, each) == [2, 2]
        assert await asyncio.gather(waiting, client.call("size", 0)) == [2, 2]


@pytest.mark.parametrize(
    ("target", "options", "text"),
    [
        (lambda x: x, {"grad": True}, "grad=True"),
        (Doubler, {}, "not to the class"),
        (torch.nn.Identity(), {}, "bound method"),
        (lambda: [], {}, "named parameters"),
        (lambda *x: x, {}, "named parameters"),
        (lambda x, **more: x, {}, "named parameters"),
        (lambda x: (yield x), {}, "generator"),
    ],
)
def test_what_cannot_be_batched_is_refused_when_it_is_exposed(target, options, text):
    service = aiorpc.Service()
    with pytest.raises(ValueError, match=text):
        service.expose(target, name="f", batch=Batch(), **options)
    assert "empty" in repr(service)


def test_bad_settings_are_refused():
    for settings in [(0,), (8, -1), (8, float("nan")), (8, float("inf")), (8, None)]:
        with pytest.raises(ValueError, match=r"Batch\.max_"):
            Batch(*settings)
    for settings in [(1.5,), (True,), (8, "1")]:
        with pytest.raises(TypeError, match=r"Batch\.max_"):
            Batch(*settings)
    with pytest.raises(TypeError, match=r"aiorpc\.Batch"):
        aiorpc.Service().expose(abs, batch=8)
