"""Each limit refuses quickly, names its setting, and leaves the connection working."""

import asyncio
import contextlib
import dataclasses
import math
import re
import tracemalloc

import pytest
import torch

import aiorpc
from aiorpc import LimitExceeded, Limits, Overloaded, SerializationError, codec
from aiorpc.v1 import exchange_pb2 as pb
from aiorpc.v1 import payload_pb2
from tests.fuzzing import frames
from tests.support import LANES, ROOT, both_lanes, eventually, stat_reaches
from tests.transport.support import MIB, echo, filled, is_in_shared_memory

FIELDS = [field.name for field in dataclasses.fields(Limits)]
either_side = pytest.mark.parametrize("side", ["worker", "client"])


class Gate:
    """Holds calls until it is opened."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.entered = 0

    async def enter(self, _=None):
        self.entered += 1
        await self.opened.wait()


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def service(gate):
    service = aiorpc.Service()
    service.expose(echo)
    service.expose(filled)
    service.expose(gate.enter, name="enter")
    service.expose(lambda x: 2 * x, name="double", grad=True)
    return service


@pytest.fixture
def limited(service, lane):
    @contextlib.asynccontextmanager
    async def open_client(side="worker", threads=None, **settings):
        limits = {"worker": None, "client": None, side: Limits(**settings)}
        async with (
            aiorpc.serve(service, limits=limits["worker"], threads=threads) as server,
            aiorpc.connect(server.address, limits=limits["client"], lanes=LANES[lane]) as client,
        ):
            yield client
            assert await client.call("echo", 1) == 1

    return open_client


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan, True, "1", None])
def test_a_limit_is_a_positive_number(value):
    for name in set(FIELDS) - ({"poll_seconds"} if value == 0 else set()):
        with pytest.raises((TypeError, ValueError), match=f"Limits.{name} must be"):
            Limits(**{name: value})


def test_the_manual_lists_every_limit_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+)( GiB)?", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    listed = {name: float(number.replace(",", "")) * (1 << 30 if unit else 1) for name, number, unit in rows}
    assert listed == dataclasses.asdict(Limits())


@both_lanes
@either_side
async def test_max_message_bytes(limited, side):
    async with limited(side, max_message_bytes=MIB) as client:
        await client.call("echo", filled(1, MIB - 1000))
        for value in (filled(1), aiorpc.borrow(filled(1)), [filled(1, 999) for _ in range(1100)], "a" * MIB):
            with pytest.raises(LimitExceeded, match=f"max_message_bytes={MIB}") as caught:
                await client.call("echo", value)
            assert not caught.value.maybe_ran
        with pytest.raises(LimitExceeded, match=f"max_message_bytes={MIB}") as caught:
            await client.call("filled", 1, MIB)
        assert caught.value.maybe_ran
        assert (await client.stats())["bytes_received"] < 1.1 * MIB  # Nothing that was refused was sent.


async def test_an_expanded_tensor_counts_at_its_full_size(limited):
    async with limited(max_message_bytes=MIB) as client:
        with pytest.raises(LimitExceeded, match="max_message_bytes"):
            await client.call("double", torch.ones(1).expand(MIB))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@either_side
async def test_max_depth(limited, side):
    async with limited(side, max_depth=5) as client:
        assert await client.call("echo", nested(5)) == nested(5)
        with pytest.raises(LimitExceeded, match="max_depth=5"):
            await client.call("echo", nested(6))


async def test_the_default_depth_fits_pythons_stack_and_protobufs(limited):
    value = nested(Limits().max_depth)
    async with limited() as client:
        assert await client.call("echo", value) == value


@either_side
async def test_max_tensors(limited, side):
    async with limited(side, max_tensors=3) as client:
        await client.call("echo", [torch.ones(1) for _ in range(3)])
        with pytest.raises(LimitExceeded, match="max_tensors=3"):
            await client.call("echo", [torch.ones(1).numpy(), *(torch.ones(1) for _ in range(3))])


@pytest.mark.parametrize(
    "settings", [{"max_calls_in_flight": 3}, {"max_buffered_bytes": 3 * MIB + 1000}], ids=str
)
async def test_a_client_holds_back_calls_that_the_worker_has_no_room_for(limited, gate, settings):
    async with limited(**settings) as client, aiorpc.connect(client.address) as observer:
        calls = [client.call("enter", filled(1)) for _ in range(10)]
        await eventually(lambda: gate.entered == 3)
        assert (await observer.stats())["calls_in_flight"] == gate.entered == 3
        gate.opened.set()
        await asyncio.gather(*calls)


async def test_the_calls_that_a_client_holds_back_are_bounded_too(limited, gate):
    async with (
        limited(max_calls_in_flight=1) as first,
        aiorpc.connect(first.address, limits=Limits(max_calls_in_flight=2)) as client,
    ):
        calls = [client.call("enter") for _ in range(1 + 16 * 2)]
        with pytest.raises(Overloaded, match="max_calls_in_flight=2"):
            await client.call("enter")
        gate.opened.set()
        await asyncio.gather(*calls)


async def test_a_call_larger_than_max_buffered_bytes_goes_alone(limited):
    async with limited(max_buffered_bytes=1000) as client:
        assert len(await client.call("echo", filled(1))) == MIB


async def failures_of(requests, limits):
    """Sends requests to a worker as a client that ignores the worker's hello would."""
    envelopes = [{"hello": {"version": 1}}]
    envelopes += [{"id": 2 * index + 1, **fields} for index, fields in enumerate(requests)]
    written = await frames.check([b"", pb.Frame(envelopes=envelopes).SerializeToString()], limits)
    failures = [each.reply.failure for each in written if each.reply.HasField("failure")]
    return [(each.kind, each.message) for each in failures if each.kind != pb.FAILURE_KIND_DISCONNECTED]


@pytest.mark.parametrize(("name", "value"), [("max_calls_in_flight", 2), ("max_buffered_bytes", 250)])
async def test_a_client_that_ignores_its_credit_is_refused(name, value):
    requests = [
        {"request": {"name": "echo"}, "buffers": [{"size": 100, "id": number}]} for number in (1, 2, 3)
    ]
    ((kind, message),) = await failures_of(requests, Limits(**{name: value}))
    assert kind == pb.FAILURE_KIND_OVERLOADED and f"{name}={value}" in message


async def test_max_refs(limited, service):
    service.expose(lambda: aiorpc.RRef(1), name="make_ref")
    async with limited(max_refs=2) as client:
        refs = [client.remote("echo", number) for number in range(3)]
        with pytest.raises(LimitExceeded, match="max_refs=2"):
            await refs[2].to_here()
        with pytest.raises(LimitExceeded, match="max_refs=2"):
            await client.call("make_ref")
        async with aiorpc.connect(client.address) as other:
            assert await other.remote("echo", 7).to_here() == 7
        refs[0].release()
        await stat_reaches(client, "rrefs", 1)
        assert await client.remote("echo", 8).to_here() == 8


async def test_max_graphs(limited):
    x = torch.ones((), requires_grad=True)
    async with limited(max_graphs=2) as client:
        results = [await client.call("double", x) for _ in range(2)]
        with pytest.raises(LimitExceeded, match="max_graphs=2"):
            await client.call("double", x)
        await aiorpc.backward(results)
        await aiorpc.backward(await client.call("double", x))
    assert x.grad == 6


async def test_max_connections(limited):
    async with limited(max_connections=2) as client:
        async with aiorpc.connect(client.address):
            with pytest.raises(Overloaded, match="max_connections=2"):
                await aiorpc.connect(client.address)
        await stat_reaches(client, "connections", 1)
        async with aiorpc.connect(client.address) as next_client:
            assert await next_client.call("echo", 2) == 2


async def test_max_threads(limited, service, gate):
    service.expose(lambda: client.call("enter").wait(), name="nest")
    async with limited(max_threads=3, threads=1) as client:
        calls = [client.call("nest") for _ in range(3)]
        await eventually(lambda: gate.entered == 3)
        with pytest.raises(Overloaded, match="max_threads=3") as caught:
            await client.call("nest")
        assert not caught.value.maybe_ran
        gate.opened.set()
        await asyncio.gather(*calls)


async def test_stream_window(limited, service):
    made = []

    @service.expose
    async def count():
        for number in range(30):
            made.append(number)
            yield number

    async with limited("client", stream_window=4) as client:
        stream = client.stream("count")
        await eventually(lambda: len(made) >= 4)
        await client.stats()
        assert len(made) == 4
        async for number in stream:
            await client.stats()
            assert len(made) <= number + 1 + 4
        assert len(made) == 30


async def test_shared_memory_bytes(limited):
    async with limited(shared_memory_bytes=MIB) as client:
        await client.stats()
        held = [await client.call("filled", 1) for _ in range(2)]
        assert [is_in_shared_memory(each) for each in held] == [True, False]


async def test_peer_timeout(service):
    silent, writers, relays = asyncio.Event(), [], []

    async def forward(reader, writer):
        with contextlib.suppress(ConnectionError):
            while (data := await reader.read(65536)) and not silent.is_set():
                writer.write(data)

    async def on_client(reader, writer):
        workers_reader, workers_writer = await asyncio.open_connection(*server.address.split(":"))
        writers.extend([writer, workers_writer])
        relays.append(asyncio.gather(forward(reader, workers_writer), forward(workers_reader, writer)))

    async with aiorpc.serve(service) as server, await asyncio.start_server(on_client, "127.0.0.1") as proxy:
        address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        try:
            async with aiorpc.connect(address, limits=Limits(peer_timeout=2)) as client:
                silent.set()
                with pytest.raises(aiorpc.Disconnected):  # With the default, the deadline would come first.
                    await client.with_options(timeout=Limits().peer_timeout - 1).call("echo", 1)
        finally:
            for writer in writers:
                writer.close()
            await asyncio.gather(*relays)


# Sizes that are only declared.


@contextlib.contextmanager
def allocating_next_to_nothing():
    """NumPy reports its memory to tracemalloc, touched or not."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "refusals"), [(4 << 30, 0), (33 << 30, 1), (2**64 - 1, 1)])
async def test_a_buffer_that_is_only_announced_takes_no_memory(size, refusals):
    with allocating_next_to_nothing():
        failures = await failures_of(
            [{"request": {"name": "echo"}, "buffers": [{"size": size, "id": 1}]}], Limits()
        )
    assert [kind for kind, message in failures if "max_message_bytes" in message] == [
        pb.FAILURE_KIND_LIMIT_EXCEEDED
    ] * refusals


@pytest.mark.parametrize(
    "row",
    [
        {"dtype": "uint8", "shape": [2**58]},
        {"dtype": "uint8", "shape": [2], "strides": [2**58]},
        {"dtype": "uint8", "shape": [2**58], "buffer": 1},
        {"dtype": "uint8", "shape": [1], "buffer": 1, "offset": 2**58},
        {"dtype": "qint8", "shape": [2**58], "form": payload_pb2.FORM_QUANTIZED, "parts": [0, 1, 2]},
    ],
    ids=["shape", "stride", "in a buffer", "offset", "quantized"],
)
def test_a_tensor_is_checked_against_its_bytes_before_it_is_made(row):
    """No system could allocate these, so the error would be another if the decoder had tried."""
    parts = [{"dtype": "uint8", "shape": [1]}, {"dtype": "float64"}, {"dtype": "int64"}]
    table = [payload_pb2.TensorSpec(**each).SerializeToString() for each in (*parts, row)]
    payload = payload_pb2.Payload(
        nodes=bytes([payload_pb2.NODE_TENSOR]), ints=[3], tensors=table, packed=bytes(17)
    ).SerializeToString()
    with pytest.raises(
        SerializationError, match=r"shorter than its tensors|outside its buffer|not match its shape"
    ):
        codec.Decoder(payload, [codec.Buffer.allocate(8)], codec.Options())


@pytest.mark.parametrize("node", [payload_pb2.NODE_LIST, payload_pb2.NODE_DICT, payload_pb2.NODE_SET])
def test_a_container_that_is_only_declared_takes_no_memory(node):
    payload = payload_pb2.Payload(nodes=bytes([node]), ints=[10**8]).SerializeToString()
    with allocating_next_to_nothing(), pytest.raises(SerializationError, match="ends too early"):
        codec.decode_plain(payload)


def test_naming_the_same_bytes_again_and_again_does_not_multiply_them():
    row = payload_pb2.TensorSpec(dtype="uint8", shape=[MIB]).SerializeToString()
    nodes = bytes([payload_pb2.NODE_LIST] + [payload_pb2.NODE_LONG_BYTES] * 100)
    payload = payload_pb2.Payload(nodes=nodes, ints=[100] + [0] * 100, tensors=[row], packed=bytes(MIB))
    with allocating_next_to_nothing(), pytest.raises(SerializationError, match="more than once"):
        codec.decode_plain(payload.SerializeToString())
