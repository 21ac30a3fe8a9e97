"""The Unix socket: its handshake, its framing, and its dependence on the stream."""

import asyncio
import errno
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psutil
import pytest

import aiorpc
from aiorpc.protocol.frames import MAX_FRAME_BYTES
from aiorpc.protocol.message import Message
from aiorpc.transport import unix_handshake as unix
from aiorpc.transport.socket_transport import SocketTransport
from tests.runtime.handlers import client_of
from tests.runtime.proxy import Proxy
from tests.support import PATIENCE, TOKEN, eventually, stat_reaches
from tests.transport.support import MIB, echo, local_worker

pytestmark = pytest.mark.skipif(not unix.AVAILABLE, reason="the lane needs Linux")


async def lanes_of_a_call(client):
    before = (await client.stats())["lanes"]
    assert await client.call(echo, "hello") == "hello"
    after = (await client.stats())["lanes"]
    return {lane for lane in after if after[lane] != before[lane]}


def own_sockets():
    return [each for each in psutil.Process().net_connections("unix") if "aiorpc-" in each.laddr]


@pytest.mark.parametrize(
    ("of_worker", "of_client", "used"),
    [(None, None, "unix"), (("grpc", "shm"), None, "grpc"), (None, ("grpc", "shm"), "grpc")],
)
async def test_small_calls_take_the_socket_if_both_sides_want_it(of_worker, of_client, used):
    before = len(own_sockets())
    async with (
        aiorpc.serve(None, token=TOKEN, allow_code=True, lanes=of_worker) as server,
        client_of(server.address, lanes=of_client) as client,
    ):
        assert await lanes_of_a_call(client) == {used}
        assert len(own_sockets()) - before == (used == "unix"), "the listener is still there"
    assert len(own_sockets()) == before


@pytest.mark.parametrize("step", ["listen", "connect", "accept"])
async def test_a_step_that_fails_leaves_the_frames_on_the_stream(monkeypatch, step):
    def fail(*_):
        raise OSError("too many open files")

    before = len(own_sockets())
    monkeypatch.setattr(unix, step, fail)
    async with local_worker(lanes=("grpc", "unix")) as client:
        assert await lanes_of_a_call(client) == {"grpc"}
        assert len(own_sockets()) == before


def test_each_side_refuses_a_process_other_than_the_one_that_was_named():
    name = os.urandom(unix.NAME_BYTES)
    with unix.listen(name) as listener:
        with pytest.raises(PermissionError):
            unix.connect(name, os.getppid())
        with unix.connect(name, os.getpid()) as stranger:
            with pytest.raises(BlockingIOError):
                unix.accept(listener, os.getppid())
            assert stranger.recv(1) == b""


class End:
    def __init__(self, stream):
        stream.setblocking(False)
        self.socket = stream
        self.frames, self.errors = [], []
        self.link = SocketTransport(stream, "unix", self)
        self.writable = asyncio.Event()
        self.on_writable, self.on_end = self.writable.set, self.errors.append

    def on_frame(self, frame, lane):
        self.frames.append(frame)

    def begin_chunk(self, start, size):
        return None


@pytest.fixture
async def ends():
    ends = [End(each) for each in socket.socketpair()]
    yield ends
    for end in ends:
        end.link.close()


@pytest.mark.parametrize("piece", [1, 3, 7, 1000])
async def test_frames_are_put_together_however_the_bytes_are_cut(ends, piece):
    near, far = ends
    frames = [b"", b"a", bytes(range(40)), b"", b"\4\0\0\0"]
    data = b"".join(struct.pack("<I", len(frame)) + frame for frame in frames)
    far.link.start_reading()
    for start in range(0, len(data), piece):
        near.socket.send(data[start : start + piece])
        far.link._read()
    assert (far.frames, far.errors) == (frames, [])


async def test_a_writer_waits_for_a_slow_reader_and_loses_nothing(ends):
    near, far = ends
    frames = [Random(size).randbytes(size) for size in (MIB, 5, MAX_FRAME_BYTES)]
    for frame in frames:
        near.link.send(frame)
    assert not near.link.is_writable
    far.link.start_reading()
    await near.writable.wait()
    await eventually(lambda: len(far.frames) == 3)
    assert far.frames == frames and near.link.is_writable


async def test_a_waiting_writer_learns_that_the_other_end_has_closed(ends):
    near, far = ends
    near.link.send(bytes(MIB))
    far.link.close()
    assert await eventually(lambda: near.errors) == [None]
    assert not near.link.is_writable


async def test_a_frame_that_is_too_long_is_refused_by_its_length_alone(ends):
    near, far = ends
    far.link.start_reading()
    near.socket.send(struct.pack("<I", MAX_FRAME_BYTES + 1))
    (error,) = await eventually(lambda: far.errors)
    assert isinstance(error, aiorpc.ProtocolError) and not far.frames


async def test_what_was_written_before_the_end_of_the_stream_is_read(ends):
    near, far = ends
    far.link.start_reading()
    frames = [bytes([number]) * 30_000 for number in range(4)]
    for frame in frames:
        near.link.send(frame)
    far.link.read_the_rest()
    assert far.frames == frames


async def test_a_bad_frame_on_the_socket_ends_the_connection_with_its_reason():
    async with local_worker() as client:
        waiting = client.call(asyncio.sleep, PATIENCE)
        client._dialer.latest.link.switchboard.output.send(b"\xff" * 20)
        with pytest.raises(aiorpc.RpcError, match="not a valid"):
            await waiting
        assert await lanes_of_a_call(client) == {"unix"}


@pytest.mark.parametrize("direction", [socket.SHUT_RD, socket.SHUT_WR])
async def test_the_connection_ends_with_its_socket(direction):
    async with local_worker() as client:
        waiting = client.call(asyncio.sleep, 1000)
        client._dialer.latest.link.switchboard.output.socket.shutdown(direction)
        with pytest.raises(aiorpc.Disconnected):
            await waiting
        assert await lanes_of_a_call(client) == {"unix"}


async def test_a_write_that_fails_ends_the_connection(monkeypatch):
    def out_of_buffers(*_):
        raise OSError(errno.ENOBUFS, "no buffer space")

    async with local_worker() as client:
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "send", out_of_buffers)
            lost = client.call(echo, 1)
        with pytest.raises(aiorpc.Disconnected):
            await lost
        assert await client.call(echo, 2) == 2


async def test_calls_that_a_finalizer_makes_do_not_overtake_the_batch_that_is_being_written():
    service, order, calls = aiorpc.Service(), [], []

    @service.expose
    async def note(number):
        order.append(number)

    class Noisy:
        def __del__(self):
            calls.extend(client.call("note", number) for number in range(3, 100))

    async with local_worker(service) as client:
        calls.extend(client.call("note", number) for number in range(3))
        queue = client._dialer.latest.outbox.queue
        envelope, buffers, weight, _, request = queue[-1]
        queue[-1] = envelope, buffers, weight, Message(refs=[Noisy()]), request
        await eventually(lambda: len(calls) == 100)
        await asyncio.gather(*calls)
    assert order == list(range(100))


@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_the_connection_ends_if_its_stream_does_not_come_back(workers, fault):
    limits = aiorpc.Limits(peer_timeout=1)
    async with Proxy(workers[0].address) as proxy, client_of(proxy.address, limits=limits) as client:
        ref, waiting = client.remote(int), client.call(asyncio.sleep, 1000)
        await stat_reaches(workers[0], "rrefs", 1)
        if fault == "cut":
            await proxy.refuse()
        else:
            proxy.to_client.open.clear()
        with pytest.raises(aiorpc.Disconnected):
            await waiting
        with pytest.raises(aiorpc.RefLost):
            await ref.to_here()


def test_a_worker_starts_on_a_burst_before_its_caller_yields():
    service, started = aiorpc.Service(), threading.Event()
    service.expose(started.set, name="start")
    service.expose(echo)

    async def burst(address):
        async with aiorpc.connect(address) as client:
            calls = [client.call("echo", 1), client.call("start")]
            calls += [client.call("echo", 1) for _ in range(100)]
            has_started = started.wait(PATIENCE)
            await asyncio.gather(*calls)
            return has_started

    with aiorpc.serve(service) as server, ThreadPoolExecutor(1) as thread:
        assert thread.submit(aiorpc.run, burst(server.address)).result()
