"""A client that takes too much hits its own limit, and the others do not notice."""

import asyncio
import contextlib

import pytest
import torch

import aiorpc
from aiorpc import codec
from aiorpc.transport import grpc_setup
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import exchange_pb2 as pb
from tests.support import LANES, both_lanes, eventually, stat_reaches

MIB = 1 << 20
LIMITS = aiorpc.Limits(max_calls_in_flight=32, max_buffered_bytes=4 * MIB, max_refs=50, max_graphs=20)


class Worker:
    def __init__(self):
        self.gate = asyncio.Event()
        self.begun = 0
        self.service = aiorpc.Service()
        for handler in (self.held, self.megabyte, self.megabytes, self.own_ref):
            self.service.expose(handler)
        self.service.expose(self.double, grad=True)

    async def held(self, *_):
        self.begun += 1
        await self.gate.wait()

    async def megabyte(self):
        self.begun += 1
        return torch.ones(MIB, dtype=torch.uint8)

    async def megabytes(self):
        for _ in range(1000):
            yield await self.megabyte()

    async def own_ref(self):
        return aiorpc.RRef(1)

    async def double(self, x):
        return x * 2

    async def check_that_others_are_served(self):
        x = torch.ones(MIB // 16, requires_grad=True)
        await aiorpc.backward((await self.bystander.remote("double", x).to_here()).sum())
        assert torch.equal(x.grad, torch.full_like(x, 2))


@pytest.fixture
async def worker(lane):
    worker = Worker()
    async with aiorpc.serve(worker.service, limits=LIMITS, lanes=LANES[lane]) as server:
        worker.address = server.address
        async with aiorpc.connect(server.address) as worker.bystander:
            yield worker
            for key in ("calls_in_flight", "rrefs", "graphs"):
                await stat_reaches(worker.bystander, key, 0)


class RawClient:
    """Speaks the protocol but keeps to no credit, and reads only when it is told to."""

    def __init__(self, channel):
        self._stream = channel.stream_stream(f"/{grpc_setup.SERVICE}/Exchange")()
        self._next_id = 1

    async def greet(self):
        await self._stream.read()
        await self._write([{"hello": {"version": 1}}])

    async def request(self, count, **request):
        first, self._next_id = self._next_id, self._next_id + 2 * count
        payload = codec.encode((), codec.Options(False, LIMITS)).payload
        ids = range(first, self._next_id, 2)
        await self._write([{"id": each, "request": request, "payload": payload} for each in ids])

    async def replies(self, count):
        replies = []
        while len(replies) < count:
            frame = pb.Frame.FromString(await self._stream.read())
            replies += [each.reply for each in frame.envelopes if each.HasField("reply")]
        return replies

    async def _write(self, envelopes):
        await self._stream.write(pb.Frame(envelopes=envelopes).SerializeToString())


@contextlib.asynccontextmanager
async def raw_client(address):
    # Without probing, gRPC's own window stays small, so what is not read piles up in the worker.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        client = RawClient(channel)
        await client.greet()
        yield client


async def test_a_flood_of_calls_waits_in_its_own_client(worker):
    async with aiorpc.connect(worker.address) as flooder:
        flood = [flooder.call("held") for _ in range(1000)]
        await eventually(lambda: worker.begun >= LIMITS.max_calls_in_flight)
        await worker.check_that_others_are_served()
        assert worker.begun == LIMITS.max_calls_in_flight
        worker.gate.set()
        assert await asyncio.gather(*flood) == [None] * 1000


@both_lanes
async def test_a_flood_of_bytes_waits_in_its_own_client(worker):
    async with aiorpc.connect(worker.address) as flooder:
        flood = [flooder.call("held", torch.ones(MIB - 1024, dtype=torch.uint8)) for _ in range(16)]
        await eventually(lambda: worker.begun >= 4)
        await worker.check_that_others_are_served()
        assert worker.begun == 4
        worker.gate.set()
        assert await asyncio.gather(*flood) == [None] * 16


async def test_a_clients_own_backlog_has_a_limit(worker):
    async with aiorpc.connect(worker.address, limits=LIMITS) as flooder:
        flood = [flooder.call("held") for _ in range(1000)]
        with pytest.raises(aiorpc.Overloaded, match="max_calls_in_flight=32") as refused:
            await flood[-1]
        assert not refused.value.maybe_ran
        await worker.check_that_others_are_served()
        worker.gate.set()
        assert (await asyncio.gather(*flood, return_exceptions=True)).count(None) == worker.begun


async def test_a_flood_that_ignores_its_credit_is_refused(worker):
    async with raw_client(worker.address) as flooder:
        await flooder.request(500, name="held")
        for reply in await flooder.replies(500 - LIMITS.max_calls_in_flight):
            assert (reply.failure.kind, reply.failure.maybe_ran) == (pb.FAILURE_KIND_OVERLOADED, False)
            assert "max_calls_in_flight=32" in reply.failure.message
        await worker.check_that_others_are_served()
        assert worker.begun == LIMITS.max_calls_in_flight


async def test_a_client_that_never_reads_gets_no_more_results_made_for_it(worker):
    async with raw_client(worker.address) as deaf:
        for _ in range(100):
            await deaf.request(1, name="megabyte")
            await worker.bystander.stats()
        await worker.check_that_others_are_served()
        failures = [reply.failure for reply in await deaf.replies(100) if reply.HasField("failure")]
    assert worker.begun == 100 - len(failures) < 20
    assert all("max_buffered_bytes" in failure.message and not failure.maybe_ran for failure in failures)


async def test_a_client_that_keeps_asking_and_never_reads_is_dropped(worker):
    async with raw_client(worker.address) as deaf:
        await deaf.request(8, name="megabyte")
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            for _ in range(100):
                await deaf.request(200, name="megabyte")
        await stat_reaches(worker.bystander, "connections", 1)
        await worker.check_that_others_are_served()


async def test_a_stream_that_claims_endless_credit_and_is_never_read_is_paused(worker):
    async with raw_client(worker.address) as deaf:
        await deaf.request(1, name="megabytes", operation=pb.OPERATION_STREAM, credit=1 << 30)
        await eventually(lambda: worker.begun * MIB > LIMITS.max_buffered_bytes / 2)
        for _ in range(20):  # Each gives the generator many chances to run on.
            await worker.check_that_others_are_served()
        assert worker.begun < 20


@both_lanes
async def test_a_stream_that_is_not_consumed_stops_at_its_window(worker):
    limits = aiorpc.Limits(stream_window=3)
    async with aiorpc.connect(worker.address, limits=limits) as idler, idler.stream("megabytes"):
        await eventually(lambda: worker.begun >= 3)
        await worker.check_that_others_are_served()
        assert worker.begun == 3


async def test_a_hoard_of_refs_stops_at_the_limit_and_can_go_on_after_releasing(worker):
    async with aiorpc.connect(worker.address) as hoarder:
        hoard = [hoarder.remote("double", index) for index in range(LIMITS.max_refs)]
        with pytest.raises(aiorpc.LimitExceeded, match="max_refs=50"):
            await hoarder.remote("double", 1).to_here()
        with pytest.raises(aiorpc.LimitExceeded, match="max_refs=50"):
            await hoarder.call("own_ref")
        await worker.check_that_others_are_served()
        assert await hoard[7].to_here() == 14
        del hoard[10:]
        await stat_reaches(worker.bystander, "rrefs", 10)
        assert await hoarder.remote("double", 1).to_here() == 2


async def test_a_hoard_of_graphs_stops_at_the_limit(worker):
    x = torch.ones(1, requires_grad=True)
    async with aiorpc.connect(worker.address) as hoarder:
        hoard = [await hoarder.call("double", x) for _ in range(LIMITS.max_graphs)]
        with pytest.raises(aiorpc.LimitExceeded, match="max_graphs=20"):
            await hoarder.call("double", x)
        await worker.check_that_others_are_served()
        await aiorpc.backward(hoard)
    assert x.grad == 2 * LIMITS.max_graphs
