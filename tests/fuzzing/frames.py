"""A real `Connection`, as a worker or as a client, fed frames over a link in memory.

An input is a header (the role, and the script that a client runs) and the frames of the other side.
"""

import asyncio
import collections
import contextlib
import dataclasses
import gc
import logging
import os
import types

from google.protobuf.message import DecodeError

from aiorpc import Client, Disconnected, Limits, RRef
from aiorpc.autograd.recording import live_graphs
from aiorpc.concurrency import loops
from aiorpc.config import Shared
from aiorpc.protocol.owned import owned
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.serving.service import catalog_of
from aiorpc.transport import memfd
from aiorpc.transport.stream_transport import MemoryStream
from aiorpc.v1 import exchange_pb2 as pb
from tests.fuzzing.conversations import SCRIPTS, service
from tests.fuzzing.mutations import mutate_list, mutate_serialized
from tests.support import PATIENCE, eventually

_LIMITS = Limits(
    max_message_bytes=1 << 20,
    max_buffered_bytes=1 << 20,
    shared_memory_bytes=1 << 20,
    max_calls_in_flight=8,
    max_refs=8,
    max_graphs=4,
)
_NO_DESCRIPTOR = 2**31 - 1


class _Side(MemoryStream):
    """A connection and its end of a link, with a record of what it wrote."""

    def __init__(self, incoming, outgoing, *, is_client, lanes=None, limits=_LIMITS, allow_code=False):
        super().__init__(incoming, outgoing)
        options = Shared(token="", limits=limits, lanes=lanes, allow_code=allow_code)
        self.endpoint = Endpoint(loops.nearest(), RRef, options, service=catalog_of(service))
        self.connection = Connection(self.endpoint, is_client=is_client, label="the fuzzer")
        self.written = []
        self.running = asyncio.create_task(self.connection.run(self))

    async def write(self, frame):
        self.written.append(frame)
        await super().write(frame)

    async def run_script(self, script, large=256):
        connection = self.connection
        await connection.opened
        connection.sending = dataclasses.replace(connection.sending, large=large)  # Keeps the seeds short.
        dialer = types.SimpleNamespace(
            connection=lambda: connection,
            endpoint=self.endpoint,
            latest=connection,
            name="",
            address="memory",
        )
        await script(Client(dialer))

    async def close(self):
        self.connection.close(Disconnected("the input has ended"))
        await self.endpoint.close("the input has ended")
        await self.running


async def record(script, lanes, allow_code=False):
    """Returns the frames of the client and those of the worker."""
    there, back = asyncio.Queue(), asyncio.Queue()
    client = _Side(back, there, is_client=True, lanes=lanes, allow_code=allow_code)
    worker = _Side(there, back, is_client=False, lanes=lanes, allow_code=allow_code)
    await worker.connection.opened
    worker.connection.sending = dataclasses.replace(worker.connection.sending, large=256)
    await asyncio.wait_for(client.run_script(script, large=1 << 16 if allow_code else 256), PATIENCE)
    await client.close()
    await worker.close()
    return client.written, worker.written


async def seeds():
    found = []
    for number, script in enumerate(SCRIPTS):
        # With the Unix socket, only the handshake is recorded.
        for lanes in [("grpc", "shm"), ("grpc",)] + [None] * (number == 0):
            sent, answered = await record(script, lanes)
            found += [[bytes([0, number]), *sent], [bytes([1, number]), *answered]]
    return found


def mutate(random, parts):
    header, *frames = parts or [b""]
    frames = frames or [b""]
    mutate_list(random, frames, lambda frame: mutate_serialized(random, frame, pb.Frame))
    return [header, *frames]


async def check(parts, limits=_LIMITS, allow_code=False, is_sound=False):
    """Returns the envelopes that the connection wrote. If the input `is_sound`, each request may finish."""
    header, *frames = parts or [b""]
    role, script = (header + b"\0\0")[:2]
    tables = len(owned), len(live_graphs)
    with logged_errors() as errors:
        written = await asyncio.wait_for(
            _feed(frames, bool(role % 2), SCRIPTS[script % len(SCRIPTS)], limits, allow_code, is_sound),
            PATIENCE,
        )

        def is_clean():
            if len(owned) <= tables[0] and len(live_graphs) <= tables[1]:
                return True
            gc.collect()

        await eventually(is_clean, "the release of the connection's refs and graphs")
    assert not errors, errors[0]
    envelopes = envelopes_of(written)
    replies = [each for each in envelopes if each.HasField("reply")]
    asked = collections.Counter(each.id for each in envelopes_of(frames) if each.HasField("request"))
    assert not collections.Counter(each.id for each in replies) - asked, "a request was answered twice"
    return envelopes


async def _feed(frames, is_client, script, limits, allow_code, is_sound):
    incoming = asyncio.Queue()
    side = _Side(incoming, asyncio.Queue(), is_client=is_client, limits=limits, allow_code=allow_code)
    calling = asyncio.create_task(side.run_script(script) if is_client else asyncio.sleep(0))
    role = "worker" if is_client else "client"
    descriptor = _NO_DESCRIPTOR
    if memfd.AVAILABLE:
        descriptor, _ = memfd.create(
            f"aiorpc-{role}-{side.connection.link.shared_memory._secret.hex()}", 1 << 20
        )
    try:
        for frame in frames:
            await _settle(side)
            if side.connection.closed:
                break
            incoming.put_nowait(_offering_only(frame, descriptor))
            if is_sound:
                await eventually(incoming.empty)
                await _settle(side)
                await eventually(lambda: not side.endpoint.active, "the replies")
        await _settle(side)
        await side.close()
        # The script gets whatever the frames say, so it may fail in any way. But it has to end.
        await asyncio.gather(calling, return_exceptions=True)
        await eventually(lambda: not side.endpoint.active, "the end of every request")
    finally:
        if descriptor != _NO_DESCRIPTOR:
            os.close(descriptor)
    return side.written


async def _settle(side):
    """Lets the connection act on a frame, so that most inputs get as far as the conversation did."""
    for _ in range(6):
        await asyncio.sleep(0)
    for _ in range(20):
        if not any(each.busy and each.task is None for each in side.endpoint.active):
            break
        await asyncio.sleep(0.001)


def _offering_only(data, descriptor):
    """Whatever the input says, an offer of shared memory never points outside this process."""
    try:
        frame = pb.Frame.FromString(data)
    except DecodeError:
        return data
    offers = [each.shared_memory.offer for each in frame.envelopes if each.shared_memory.HasField("offer")]
    for offer in offers:
        offer.pid, offer.fd = os.getpid(), descriptor if offer.fd else _NO_DESCRIPTOR
    return frame.SerializeToString() if offers else data


def envelopes_of(frames):
    envelopes = []
    for frame in frames:
        with contextlib.suppress(DecodeError):
            envelopes += pb.Frame.FromString(frame).envelopes
    return envelopes


@contextlib.contextmanager
def logged_errors():
    """Keeps the log quiet. An error in it is a fault of ours, unless it reports a failure nobody awaited."""
    errors = []

    def note(record):
        if record.levelno >= logging.ERROR and "nobody looked" not in record.getMessage():
            errors.append(logging.Formatter().format(record))
        return False

    loggers = [logging.getLogger(name) for name in ("aiorpc", "asyncio")]
    for logger in loggers:
        logger.addFilter(note)
    try:
        yield errors
    finally:
        for logger in loggers:
            logger.removeFilter(note)
