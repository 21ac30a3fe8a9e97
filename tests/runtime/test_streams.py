import asyncio
import collections
import itertools
import os
import signal
import threading

import pytest
import torch

import aiorpc
from tests.support import LANES, PATIENCE, TOKEN, both_lanes, eventually, stat_reaches

pytestmark = both_lanes

WINDOW = aiorpc.Limits().stream_window

# On a worker: what each of the generators below has done, by key.
_produced = collections.Counter()
_closed = set()


def plain(key, items):
    try:
        for item in items:
            _produced[key] += 1
            if isinstance(item, Exception):
                raise item
            yield item() if callable(item) else item
    finally:
        _closed.add(key)


async def asynchronous(key, items):
    inner = plain(None, items)
    try:
        for item in inner:
            _produced[key] += 1
            yield item
    finally:
        await asyncio.sleep(0)
        _closed.add(key)


def produced(key):
    return _produced[key]


def is_closed(key):
    return key in _closed


class Source:
    """Streams `items` from a worker. A callable among them is called there, and an exception raised."""

    def __init__(self, worker, generator):
        self.worker, self.generator, self.key = worker, generator, os.urandom(8)

    def stream(self, items=range(10**9), client=None):
        return (client or self.worker).stream(self.generator, self.key, items)

    def produced(self):
        return self.worker.call(produced, self.key)

    async def reaches(self, count):
        await eventually(lambda: self.produced().then(lambda done: done.value() >= count))

    async def ends(self):
        await eventually(lambda: self.worker.call(is_closed, self.key), "the generator's end")


@pytest.fixture(params=[plain, asynchronous])
def source(request, workers):
    return Source(workers[0], request.param)


def connect(worker, lane, **options):
    return aiorpc.connect(worker.address, token=TOKEN, allow_code=True, lanes=LANES[lane], **options)


async def collect(stream):
    return [item async for item in stream]


@pytest.mark.parametrize("count", [0, WINDOW, 5 * WINDOW + 1])
async def test_every_item_arrives_in_order(source, count):
    stream = source.stream(range(count))
    assert await collect(stream) == list(range(count))
    assert await collect(stream) == []


@pytest.mark.parametrize("window", [1, 6])
async def test_a_generator_runs_no_further_ahead_than_the_window(source, lane, window):
    async with connect(source.worker, lane, limits=aiorpc.Limits(stream_window=window)) as client:
        stream = source.stream(client=client)
        await source.reaches(window)
        for taken in range(20):
            await client.stats()
            assert await source.produced() <= taken + window
            assert await anext(stream) == taken


@pytest.mark.parametrize("how", ["close", "with", "drop", "disconnect"])
async def test_giving_up_on_a_stream_closes_its_generator(source, lane, how):
    async with connect(source.worker, lane) as client:
        stream = source.stream(client=client)
        assert await anext(stream) == 0
        if how == "close":
            await stream.close()
            assert await collect(stream) == []
        elif how == "with":
            async with stream:
                pass
        elif how == "drop":
            del stream
        else:
            await client.close()
            with pytest.raises(aiorpc.Disconnected):
                await collect(stream)
        await source.ends()
    assert await source.produced() <= WINDOW


async def test_a_stream_that_is_closed_at_once_leaves_nothing_behind(source):
    for _ in range(20):
        source.stream([torch.ones(1 << 16)] * 2).close()
    await stat_reaches(source.worker, "calls_in_flight", 0)


async def test_an_error_comes_after_the_items_before_it(source):
    stream = source.stream([torch.ones(1 << 20), 2, KeyError("midway"), 4])
    await source.ends()
    assert (await anext(stream)).sum() == 1 << 20
    assert await anext(stream) == 2
    with pytest.raises(KeyError, match="midway") as caught:
        await anext(stream)
    assert "in plain" in caught.value.__cause__.remote_traceback
    assert await collect(stream) == []


async def test_an_item_that_cannot_be_sent_ends_the_stream_and_its_generator(source):
    stream = source.stream([1, threading.Lock, 3])
    assert await anext(stream) == 1
    with pytest.raises(aiorpc.SerializationError, match="item") as caught:
        await anext(stream)
    assert caught.value.maybe_ran
    await source.ends()
    assert await source.produced() == 2


async def test_an_item_past_the_consumers_limit_ends_the_stream(source, lane):
    async with connect(source.worker, lane, limits=aiorpc.Limits(max_message_bytes=1 << 16)) as client:
        with pytest.raises(aiorpc.LimitExceeded, match="max_message_bytes"):
            await collect(source.stream([lambda: torch.ones(1 << 16)] * 100, client))
        await source.ends()


async def test_a_timeout_covers_the_whole_stream_and_keeps_what_has_come(source):
    stream = source.stream(client=source.worker.with_options(timeout=0.2))
    await eventually(stream._call.future.done)
    items = []
    with pytest.raises(aiorpc.DeadlineExceeded):
        async for item in stream:
            items.append(item)
    assert items == list(range(len(items))) and len(items) <= WINDOW
    await stat_reaches(source.worker, "calls_in_flight", 0)


async def test_small_items_do_not_overtake_large_ones(source):
    sizes = [1 << 20, 1, 0, 1 << 17, 3] * 5
    items = await collect(source.stream([lambda size=size: torch.arange(size) for size in sizes]))
    assert all(torch.equal(item, torch.arange(size)) for item, size in zip(items, sizes, strict=True))


def overwriting(size):
    out = torch.zeros(size)
    for index in range(2 * WINDOW):
        yield out.fill_(index)


@pytest.mark.parametrize("size", [2, 1 << 16])
async def test_an_item_is_sent_as_it_was_when_it_was_yielded(workers, size):
    items = await collect(workers[0].stream(overwriting, size))
    assert [item.unique().tolist() for item in items] == [[index] for index in range(2 * WINDOW)]


async def test_refs_in_items_live_until_they_are_dropped_read_or_not(source):
    stream = source.stream([lambda index=index: {"ref": aiorpc.RRef(index)} for index in range(100)])
    ref = (await anext(stream))["ref"]
    await stat_reaches(source.worker, "rrefs", WINDOW)
    stream.close()
    await stat_reaches(source.worker, "rrefs", 1)
    assert await ref.to_here() == 0


def values_of_a_peer(count):
    for index in range(count):
        yield aiorpc.current().peers["worker1"].remote(abs, -index).by_value()
        yield None


async def test_items_passed_by_value_are_fetched_and_keep_their_place(workers):
    assert await collect(workers[0].stream(values_of_a_peer, 3)) == [0, None, 1, None, 2, None]


class Tally:
    def __init__(self):
        self.total = 0

    def add(self, n):
        self.total += n
        return self.total

    def watch(self):
        while True:
            yield self.total


async def test_a_waiting_method_lets_other_calls_use_its_object_and_keeps_it_alive(workers):
    tally = workers[0].remote(Tally)
    stream = tally.stream("watch")
    assert await anext(stream) == 0
    assert await tally.call("add", 5) == 5
    tally.release()
    assert [await anext(stream) for _ in range(2 * WINDOW)][-1] == 5


def make_on_peer(cls):
    return aiorpc.current().peers["worker0"].remote(cls)


async def test_a_stream_through_a_relay_has_backpressure_errors_and_an_end(source, workers, lane):
    def run(_subject, *args, generator=source.generator):
        return generator(*args)

    async with connect(workers[1], lane) as client:
        ref = await client.call(make_on_peer, Tally)
        stream = ref.stream(run, source.key, range(10**9))
        assert [await anext(stream) for _ in range(3 * WINDOW)] == list(range(3 * WINDOW))
        await source.reaches(4 * WINDOW)
        await ref.call("add", 0)
        assert await source.produced() == 4 * WINDOW
        stream.close()
        await source.ends()

        stream = ref.stream(run, None, [torch.ones(1 << 20), lambda: aiorpc.RRef(7), KeyError("far")])
        assert (await anext(stream)).sum() == 1 << 20
        assert await (await anext(stream)).to_here() == 7
        with pytest.raises(KeyError, match="far"):
            await anext(stream)


def pass_on(generator, key):
    return aiorpc.current().peers["worker0"].stream(generator, key, range(10**9))


async def test_a_handler_can_return_another_workers_stream(source, workers):
    async with workers[1].stream(pass_on, source.generator, source.key) as stream:
        assert [await anext(stream) for _ in range(3 * WINDOW)] == list(range(3 * WINDOW))
    await source.ends()


def test_plain_code_iterates_and_closes(plain_workers):
    client, key = plain_workers[0], os.urandom(8)
    assert list(client.stream(plain, None, range(50))) == list(range(50))
    with pytest.raises(KeyError):
        list(client.stream(asynchronous, None, [1, KeyError()]))
    with client.stream(plain, key, range(10**9)) as stream:
        assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    assert list(stream) == []


async def test_blocking_on_the_streams_own_loop_names_the_async_form(workers):
    with workers[0].stream(stalling) as stream, pytest.raises(RuntimeError, match="async for"):
        list(stream)


async def stalling():
    yield 0
    await asyncio.Event().wait()


async def test_a_wait_can_be_given_up_or_ended_from_another_thread(workers):
    stream = workers[0].stream(stalling)
    assert await anext(stream) == 0
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    assert (await workers[0].stats())["calls_in_flight"] == 1
    rest = asyncio.create_task(asyncio.to_thread(list, stream))
    await eventually(lambda: any(not each.done() for each in stream._call._readers))
    await asyncio.to_thread(stream.close)
    assert await rest == []


async def test_the_wrong_kind_of_handler_is_named(workers):
    with pytest.raises(TypeError, match=r"needs a generator.*returned a str"):
        await collect(workers[0].stream(str, "text"))
    with pytest.raises(aiorpc.SerializationError, match=r"stream\(\)"):
        await workers[0].call(stalling)
    with pytest.raises(aiorpc.NotFound):
        await collect(workers[0].stream("missing"))
    with pytest.raises(aiorpc.SerializationError, match=r"args\[0\]"):
        await collect(workers[0].stream(overwriting, threading.Lock()))
    with pytest.raises(TypeError, match="argument"):
        await collect(workers[0].stream(stalling, 1))


async def test_a_backward_pass_through_an_item_reaches_the_arguments(source):
    x = torch.ones(2, requires_grad=True)
    (item,) = await collect(source.stream([3 * x]))
    await aiorpc.backward(item.sum())
    assert x.grad.tolist() == [3, 3]


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


async def test_modes_around_a_yield_stay_with_their_generator(lane):
    service = aiorpc.Service()
    service.expose(modes, grad=True)

    @service.expose(grad=True)
    def generate():
        with torch.inference_mode(), torch.autocast("cpu"):
            yield modes()
            yield modes()
        yield modes()

    one = aiorpc.Limits(stream_window=1)
    async with (
        aiorpc.serve(service, threads=1) as server,
        aiorpc.connect(server.address, limits=one, lanes=LANES[lane]) as client,
    ):
        stream, seen = client.stream("generate"), []
        async for item in stream:
            seen.append(item)
            assert await client.call("modes") == (True, False, False)
        assert seen == [(False, True, True), (False, True, True), (True, False, False)]


async def test_a_step_that_is_running_finishes_before_its_generator_is_closed(lane):
    service, events, gate = aiorpc.Service(), [], threading.Event()

    @service.expose
    def slow():
        try:
            events.append(aiorpc.current())
            assert gate.wait(PATIENCE)
            yield
        finally:
            events.append(threading.current_thread().name)

    async with aiorpc.serve(service) as server, aiorpc.connect(server.address, lanes=LANES[lane]) as client:
        stream = client.stream("slow")
        await eventually(lambda: events)
        stream.close()
        await eventually(lambda: events[0].cancelled)
        assert (await client.stats())["calls_in_flight"] == 1
        gate.set()
        await stat_reaches(client, "calls_in_flight", 0)
        assert events[1:] == ["aiorpc-handler"]


async def test_waiting_generators_hold_no_thread_and_large_items_wait_for_the_link(lane):
    service = aiorpc.Service()

    @service.expose
    def zeros(size, count):
        for _ in range(count):
            yield torch.zeros(size)

    limits = aiorpc.Limits(max_threads=1, max_buffered_bytes=1 << 20, max_calls_in_flight=64)
    async with (
        aiorpc.serve(service, threads=1, limits=limits) as server,
        aiorpc.connect(server.address, lanes=LANES[lane]) as client,
    ):
        streams = [client.stream("zeros", 1, WINDOW + 1) for _ in range(50)]
        assert len(await collect(client.stream("zeros", 1 << 19, WINDOW))) == WINDOW
        assert {len(await collect(stream)) for stream in streams} == {WINDOW + 1}


async def test_the_death_of_either_side_ends_the_stream(workers, lane):
    """The doomed worker consumes one stream and produces another."""
    source = Source(workers[0], plain)

    def middle(address, key):
        with aiorpc.connect(address, token=TOKEN, allow_code=True, lanes=LANES[lane]) as client:
            yield from client.stream(plain, key, range(10**9))

    async with aiorpc.spawn(1, lanes=LANES[lane]) as (doomed,):
        stream = doomed.stream(middle, workers[0].address, source.key)
        assert await anext(stream) == 0
        os.kill((await doomed.stats())["pid"], signal.SIGKILL)
        with pytest.raises(aiorpc.Disconnected) as caught:
            await collect(stream)
        assert caught.value.maybe_ran
        await source.ends()


async def test_a_timeout_does_not_wait_for_an_item_that_is_half_sent(lane, monkeypatch):
    service = aiorpc.Service()
    service.expose(lambda: [1, aiorpc.borrow(torch.zeros(1 << 20))] * WINDOW, name="large")
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address, lanes=LANES[lane]) as client:
        (connection,) = server._endpoint.connections
        monkeypatch.setattr(connection.link, "_send_piece", lambda: None)
        stream = client.with_options(timeout=0.3).stream("large")
        with pytest.raises(aiorpc.DeadlineExceeded):
            await collect(stream)
        monkeypatch.undo()


async def test_a_quick_item_does_not_wait_for_a_slow_one(workers, tmp_path):
    def items(path):
        yield from range(100)
        while not path.exists():
            threading.Event().wait(0.005)
        yield 3

    stream = workers[0].stream(items, tmp_path / "go")
    assert [await anext(stream) for _ in range(100)] == list(range(100))
    (tmp_path / "go").touch()
    assert await collect(stream) == [3]
