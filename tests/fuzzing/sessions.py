"""A real worker, whose client moves to the TCP lane, is cut off and resumes.

An input is a list of steps. The first byte of each says what to do with the rest.
"""

import asyncio
import contextlib

import aiorpc
from aiorpc.transport.drivers import SESSION_KEY
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import exchange_pb2 as pb
from tests.codec.support import encode
from tests.fuzzing.conversations import service
from tests.fuzzing.frames import logged_errors
from tests.fuzzing.mutations import mutate_bytes, mutate_list, mutate_serialized
from tests.support import TOKEN, eventually

ON_STREAM, ON_SOCKET, RAW_ON_SOCKET, CONNECT, RESUME, CUT_SOCKET = range(6)

_LIMITS = aiorpc.Limits(max_message_bytes=1 << 20, max_buffered_bytes=1 << 20)
_MOST_WAITING = 50  # Sessions that may yet resume.


def _frame(step, *envelopes, **fields):
    # `received` has to come first.
    head = pb.Frame(received=fields.pop("received")).SerializeToString() if "received" in fields else b""
    return bytes([step]) + head + pb.Frame(envelopes=envelopes, **fields).SerializeToString()


def seeds():
    hello = _frame(ON_STREAM, {"hello": {"version": 1, "resumable": {"peer_timeout": 0.5}}})
    echo = {"request": {"name": "echo"}, "payload": encode([1]).payload}
    large = encode([bytes(20_000)], large=256)
    sending = {"request": {"name": "echo"}, "payload": large.payload, "buffers": [{"id": 1, "size": 20_000}]}
    moving = [bytes([CONNECT]), _frame(ON_STREAM, {"tcp_socket": {"moved": True}}, received=1)]
    resuming = [bytes([RESUME]), _frame(ON_STREAM, {"resume": {}}, received=1)]
    chunk = _frame(ON_SOCKET, buffer=1, chunk=bytes(20_000))
    return [
        [hello, _frame(ON_STREAM, {"id": 1, **echo}), *resuming, _frame(ON_STREAM, {"id": 3, **echo})],
        [hello, *moving, _frame(ON_SOCKET, {"id": 1, **sending}), chunk, _frame(ON_SOCKET, received=2)],
        [hello, *moving, _frame(ON_SOCKET, {"id": 1, **echo}), bytes([CUT_SOCKET]), *resuming, *moving],
        [hello, *moving, bytes([RAW_ON_SOCKET, 0, 0, 2, 0]) + chunk[1:]],
    ]


def mutate(random, parts):
    def mutate_step(step):
        if step[:1] in (bytes([ON_STREAM]), bytes([ON_SOCKET])) and random.random() < 0.9:
            is_unnumbered = step[1:2] == pb.Frame(received=0).SerializeToString()[:1]
            head = pb.Frame(received=random.choice([0, 1, 2, 3, 2**64 - 1])).SerializeToString()
            return step[:1] + head * is_unnumbered + mutate_serialized(random, step[1:], pb.Frame)
        return mutate_bytes(random, step)

    mutate_list(random, parts := list(parts) or [b""], mutate_step)
    return parts


class _Client:
    def __init__(self, channel, host):
        self._channel, self._host = channel, host
        self._stream = self._socket = self._offer = None
        self._secret = b""
        self._readers = []
        self.events = set()

    async def dial(self, *metadata):
        if self._stream is not None:
            self._stream.cancel()
        exchange = self._channel.stream_stream("/aiorpc.v1.Worker/Exchange")
        self._stream = exchange(metadata=[("authorization", f"Bearer {TOKEN}"), *metadata])
        for envelope in pb.Frame.FromString(await self._stream.read() or b"").envelopes:
            self.events.add(body := envelope.WhichOneof("body"))
            self._secret = self._secret or envelope.hello.resumable.secret
            self._offer = getattr(getattr(envelope, body), "tcp_offer", None)
        self._readers.append(asyncio.create_task(_drain(self._stream)))

    async def take(self, step, data):
        """What follows `CONNECT` or `RESUME` takes the place of the secret's first bytes."""
        if step == ON_STREAM:
            await self._stream.write(data)
        elif step == RESUME:
            await self.dial((SESSION_KEY, data[:64] + self._secret[len(data) :]))
        elif step == CONNECT and self._offer is not None:
            self.cut_socket()
            _, self._socket = await asyncio.open_connection(self._host, self._offer.port)
            self._socket.write(data + self._offer.secret[len(data) :])
            await asyncio.sleep(0.002)  # Nothing answers a secret, and any order is a fair input.
        elif step == CUT_SOCKET:
            self.cut_socket()
        elif self._socket is not None and not self._socket.is_closing():
            self._socket.write(len(data).to_bytes(4, "little") * (step == ON_SOCKET) + data)
        await asyncio.sleep(0.001)

    def cut_socket(self):
        if self._socket is not None:
            self._socket.transport.abort()

    async def aclose(self):
        self.cut_socket()
        self._stream.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)


async def _drain(stream):
    while await stream.read():
        pass


@contextlib.asynccontextmanager
async def checker():
    async with (
        aiorpc.serve(service, token=TOKEN, limits=_LIMITS, lanes=("grpc", "tcp")) as server,
        aiorpc.connect(server.address, token=TOKEN, lanes=("grpc", "tcp")) as bystander,
        grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        async def check(parts):
            """Returns the kinds of envelope with which the worker began its streams."""
            client = _Client(channel, server.address.rpartition(":")[0])
            with logged_errors() as errors:
                async with contextlib.aclosing(client):
                    await client.dial()
                    for part in filter(None, parts[:20]):
                        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                            await client.take(part[0] % 6, part[1:])
                assert await bystander.call("echo", 1) == ((1,), {})
                await eventually(lambda: len(server._endpoint.connections) < _MOST_WAITING, "an expiry")
            assert not errors, errors[0]
            return client.events

        yield check
