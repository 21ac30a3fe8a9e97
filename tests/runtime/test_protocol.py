"""A raw gRPC client sends a worker what aiorpc's own never would."""

import contextlib
import random

import pytest

import aiorpc
from aiorpc.codec.decoder import decode_plain
from aiorpc.codec.encoder import encode_plain
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import exchange_pb2 as pb
from tests.runtime.handlers import Log, echo
from tests.support import stat_reaches

HELLO = {"hello": {"version": 1}}
ID = bytes(range(16))


def frame(*envelopes, **chunk):
    return pb.Frame(envelopes=envelopes, **chunk).SerializeToString()


def request(number, *args, envelope=(), **fields):
    return {
        "id": number,
        "request": {"name": "echo", **fields},
        "payload": encode_plain(args),
        **dict(envelope),
    }


def waiting(number, **fields):
    """A request that stays in flight, since its buffer never comes."""
    return request(number, envelope={"buffers": [{"id": number, "size": 10}]}, **fields)


class Raw:
    def __init__(self, channel):
        self.stream = channel.stream_stream("/aiorpc.v1.Worker/Exchange")()
        self._envelopes = []

    async def send(self, *frames):
        for each in frames:
            await self.stream.write(each if isinstance(each, bytes) else frame(each))

    async def next(self, *kinds):
        while True:
            while not self._envelopes:
                self._envelopes += pb.Frame.FromString(await self.stream.read()).envelopes
            if (envelope := self._envelopes.pop(0)).WhichOneof("body") in kinds:
                return envelope

    async def answer_to(self, number):
        """Its reply, or else the goodbye."""
        while (envelope := await self.next("reply", "goodbye")).id not in (0, number):
            pass
        return envelope


@pytest.fixture
async def bystander():
    """A client of a worker, which must be none the worse when the test is over."""
    service = aiorpc.Service()
    service.expose(echo)
    service.expose(Log)
    service.expose(Log(), name="log")
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        refs = (await client.stats())["rrefs"]
        yield client
        assert await client.call("echo", 1) == 1
        for key, value in {"connections": 1, "calls_in_flight": 0, "rrefs": refs}.items():
            await stat_reaches(client, key, value)


@contextlib.asynccontextmanager
async def raw_client(address):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        raw = Raw(channel)
        await raw.next("hello")
        yield raw


BROKEN_STREAMS = {
    "not a valid": [HELLO, b"\xff" * 20],
    "not a hello": [request(1)],
    "speaks version 2": [{"hello": {"version": 2}}],
    "second hello": [HELLO, HELLO],
    "0 is not a number": [HELLO, request(0)],
    "2 is not a number": [HELLO, request(2)],
    "3 is not a number": [HELLO, request(1, hold=3, ref_id=ID), request(5, hold=3, ref_id=ID[::-1])],
    "already in flight": [HELLO, waiting(1), request(1)],
    "is not in flight": [HELLO, {"id": 2, "reply": {}}],
    "more than the 10 bytes": [HELLO, waiting(1), frame(buffer=1, chunk=bytes(11))],
    "bad id": [HELLO, request(1, envelope={"refs": [{"hold": 3, "id": b"short"}]})],
    "out of turn": [HELLO, {"unix_socket": {"moved": True}}],
    "not agreed on": [HELLO, request(1, envelope={"buffers": [{"block": 0, "size": 8}]})],
}


@pytest.mark.parametrize("cause", BROKEN_STREAMS)
async def test_a_broken_frame_ends_its_stream_with_the_cause(bystander, cause):
    async with raw_client(bystander.address) as raw:
        await raw.send(*BROKEN_STREAMS[cause])
        failure = (await raw.next("goodbye")).goodbye.failure
        assert failure.kind == pb.FAILURE_KIND_PROTOCOL and cause in failure.message
        assert await raw.stream.read() is grpc.aio.EOF


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (request(1, name="missing"), "NOT_FOUND"),
        (request(1, name=""), "UNAUTHORIZED"),
        (request(1, operation=99), "PROTOCOL"),
        (request(1, target=7), "REF_LOST"),
        (request(1, target=7, receiver=7), "UNAUTHORIZED"),
        (request(1, keywords=True), "SERIALIZATION"),
        (request(1, hold=3, ref_id=b"short"), "PROTOCOL"),
        (request(1, operation=pb.OPERATION_FETCH, ref_id=ID), "REF_LOST"),
        (request(1, operation=pb.OPERATION_BACKWARD, target=7), "NOT_FOUND"),
        (request(1, scope={"timeout": -1}), "DEADLINE_EXCEEDED"),
        (request(1, envelope={"payload": b"\xff\xff\xff"}), "SERIALIZATION"),
        (request(1, envelope={"payload": encode_plain("not a tuple")}), "SERIALIZATION"),
        (request(1, envelope={"refs": [{"hold": 7, "returning": True}]}), "REF_LOST"),
        (request(1, envelope={"buffers": [{"id": 1, "size": 1 << 60}]}), "LIMIT_EXCEEDED"),
    ],
)
async def test_a_request_that_is_wrong_in_itself_fails_alone(bystander, bad, kind):
    async with raw_client(bystander.address) as raw:
        await raw.send(HELLO, bad)
        failure = (await raw.next("reply")).reply.failure
        assert (pb.FailureKind.Name(failure.kind), failure.maybe_ran) == (f"FAILURE_KIND_{kind}", False)
        await raw.send(request(9, "next"))
        assert decode_plain((await raw.next("reply")).payload) == "next"


async def test_envelopes_about_nothing_are_ignored(bystander):
    stray = [{"id": 7, "cancel": {}}, {"id": 7, "credit": {"items": 1}}, {"release": {"holds": [7]}}, {}]
    async with raw_client(bystander.address) as raw:
        await raw.send(HELLO, b"", frame(*stray), frame(buffer=7, chunk=b"x"), request(1, "fine"))
        assert decode_plain((await raw.next("reply")).payload) == "fine"


async def test_a_client_that_leaves_in_the_middle_of_an_upload_leaves_nothing(bystander):
    async with raw_client(bystander.address) as raw:
        await raw.send(HELLO, waiting(1, hold=3, ref_id=ID), frame(buffer=1, chunk=bytes(5)))
        await stat_reaches(bystander, "calls_in_flight", 1)


def random_envelope(rng, number, holds):
    target = rng.choice(holds)
    if rng.random() < 0.15:
        about = rng.choice([number - 4, number - 8, target]) % 1000
        return rng.choice(
            [
                {"id": about, "cancel": {}},
                {"id": about, "credit": {"items": 1}},
                {"release": {"holds": [target]}},
            ]
        )
    fields = {
        "operation": rng.choice([0, 0, 0, *range(11)]),
        "name": rng.choice(["echo", "Log", "log", "log.add", "add", "read", ""]),
        "target": rng.choice([0, target]),
        "grad": rng.randrange(4),
        "credit": rng.randrange(2),
        "ref_id": rng.choice([ID, rng.randbytes(16), rng.randbytes(16)]),
        "scope": rng.choice(
            [None, {"turns": [b""], "autocast": {"cpu": "int8"}}, {"timeout": 1e-4, "trace": 1}]
        ),
    }
    given = {"hold": number + 10_000, "id": rng.choice([ID, ID[::-1]]), "by_value": rng.random() < 0.5}
    given["owner"] = rng.choice([None, {"name": "someone"}])
    extra = rng.choice([{}, {}, {"refs": [given]}, {"refs": [{"hold": target, "returning": True}]}])
    if rng.random() < 0.5:
        fields["hold"] = number + 2
        holds.append(number + 2)
    return request(number, *[1] * rng.randrange(2), envelope=extra, **fields)


async def test_no_mix_of_requests_causes_an_internal_error_or_a_leak(bystander):
    """An internal error is logged, which fails the test."""
    for seed in range(20):
        rng, holds = random.Random(seed), [999]
        async with raw_client(bystander.address) as raw:
            await raw.send(HELLO)
            for start in range(1, 400, 40):
                await raw.send(frame(*(random_envelope(rng, n, holds) for n in range(start, start + 40, 4))))
            await raw.send(request(1001, seed))
            assert decode_plain((await raw.answer_to(1001)).payload) == seed
