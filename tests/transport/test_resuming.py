"""Sessions that outlive their streams."""

import asyncio
import collections
import itertools
import time

import pytest
import torch

import aiorpc
from aiorpc.config import Shared
from aiorpc.transport import window
from aiorpc.transport.drivers import SESSION_KEY
from aiorpc.transport.grpc_client import ClientStream, Target
from aiorpc.transport.socket_transport import SocketTransport
from aiorpc.transport.stream_transport import StreamTransport
from tests.config.test_tls import Authority
from tests.runtime.proxy import Proxy
from tests.support import LANES, TOKEN, eventually, stat_reaches


class Counted:
    def __init__(self):
        self.runs, self.service = [], aiorpc.Service()
        self.service.expose(self.square, grad=True)
        self.service.expose(self.count)

    def square(self, x):
        self.runs.append("square")
        return x * x

    def count(self, n):
        self.runs.append("count")
        yield from range(n)


async def converse(client):
    x = torch.arange(100_000.0, requires_grad=True)
    y = await client.call("square", client.remote("square", x).by_value())
    assert [each async for each in client.stream("count", 3)] == [0, 1, 2]
    await aiorpc.backward(y.sum())
    torch.testing.assert_close(x.grad, 4 * x.detach() ** 3)


@pytest.mark.parametrize("lane", ["grpc", "tcp", "shm"])
async def test_a_cut_at_any_frame_loses_nothing_and_runs_nothing_twice(lane, monkeypatch):
    worker, left, cuts = Counted(), [0], []

    def cut(board, transport):
        if transport in (board.stream, board.transport):
            board.on_end(None)

    def cutting(write):
        def write_or_cut(transport, *args):
            board = transport._receiver
            if transport.lane == "unix" or (
                board._session.is_client and board._session.label != server.address
            ):
                return write(transport, *args)  # It cannot be cut, or is a client of shared workers.
            left[0] -= 1
            # Before the worker's hello, there is no session yet.
            if left[0] == 0 and (board._session.is_client or board.log.sent > 1):
                cuts.append(board._session.is_client)
                transport.send = transport.send_chunk = lambda *_: None
                board._receiver.loop.post_later(cut, board, transport)
            else:
                write(transport, *args)

        return write_or_cut

    async with aiorpc.serve(worker.service) as server:
        for kind, name in [
            (StreamTransport, "send"),
            (SocketTransport, "send"),
            (SocketTransport, "send_chunk"),
        ]:
            monkeypatch.setattr(kind, name, cutting(getattr(kind, name)))
        for frame in itertools.count(1):
            left[0], worker.runs = frame, []
            async with aiorpc.connect(server.address, lanes=LANES[lane]) as client:
                await converse(client)
                was_cut, left[0] = left[0] <= 0, -1
                await client.stats()
            assert worker.runs == ["square", "square", "count"], frame
            if not was_cut:
                break
    assert {True, False} == set(cuts)


@pytest.mark.parametrize("lane", ["grpc", "tcp"])
async def test_old_streams_make_way_for_new_ones_under_load(lane):
    worker = Counted()
    async with (
        aiorpc.serve(worker.service, max_connection_age=0.05) as server,
        aiorpc.connect(server.address, lanes=LANES[lane]) as client,
    ):
        connection, streams, rounds = client._dialer.latest, set(), 0
        while len(streams) < 6:
            await converse(client)
            streams.add(connection.link.switchboard.stream)
            rounds += 1
        assert client._dialer.latest is connection and len(worker.runs) == 3 * rounds


async def test_a_holder_that_does_not_come_back_loses_its_refs():
    limits = aiorpc.Limits(peer_timeout=0.5)
    async with (
        aiorpc.serve(Counted().service, limits=limits) as server,
        aiorpc.connect(server.address) as watcher,
        Proxy(server.address) as proxy,
        aiorpc.connect(proxy.address, limits=limits, lanes=["grpc"]) as client,
    ):
        ref = client.remote("square", 2)
        assert await ref.to_here() == 4
        await proxy.refuse()
        await stat_reaches(watcher, "rrefs", 0)
        with pytest.raises(aiorpc.RefLost, match="did not come back"):
            await ref.to_here()


async def test_only_the_same_client_resumes(tmp_path):
    authority = Authority(tmp_path)
    own, other = (aiorpc.Tls(**authority.issue(name), ca=authority.ca) for name in ("own.test", "other.test"))
    tls = aiorpc.Tls(**authority.issue(), ca=authority.ca, verify_clients=True)
    async with (
        aiorpc.serve(Counted().service, token=TOKEN, tls=tls) as server,
        aiorpc.connect(server.address, token=TOKEN, tls=own, lanes=["grpc"]) as client,
    ):
        ref, board = client.remote("square", 2), client._dialer.latest.link.switchboard
        for token, tls, secret, refusal in [
            ("wrong", own, board.driver._secret, aiorpc.Unauthorized),
            (TOKEN, other, board.driver._secret, aiorpc.NotFound),
            (TOKEN, own, bytes(32), aiorpc.NotFound),
        ]:
            stream = ClientStream(
                Target(server.address, Shared(token=token, tls=tls)), metadata=[(SESSION_KEY, secret)]
            )
            with pytest.raises(refusal):
                await stream.peek()
            await stream.close()
        board.on_end(None)
        assert await ref.to_here() == 4


async def test_what_is_kept_for_resending_is_let_go():
    async with (
        aiorpc.serve(Counted().service) as server,
        aiorpc.connect(server.address, lanes=["grpc"]) as client,
    ):
        await converse(client)
        await asyncio.gather(*[client.call("square", 1) for _ in range(500)])
        boards = [each.link.switchboard for each in (client._dialer.latest, *server._endpoint.connections)]
        await eventually(lambda: not any(len(board.log) for board in boards))


@pytest.mark.parametrize(
    ("rate", "round_trip"), [(125e3, 0.001), (100e6, 0.05), (500e6, 0.0002), (10e9, 0.2)]
)
def test_the_window_fills_the_link_and_little_more(monkeypatch, rate, round_trip):
    now, free_at, on_the_way, flow = [0.0], 0.0, collections.deque(), window.Window()
    monkeypatch.setattr(window, "monotonic", lambda: now[0])
    for number in range(1, 5000):
        size = min(256 << 10, flow.size // 4)
        flow.on_sent(number, size)
        free_at = max(free_at, now[0]) + size / rate
        on_the_way.append((number, free_at + round_trip))
        while flow.is_full:
            confirmed, now[0] = on_the_way.popleft()
            flow.on_confirmed(confirmed)
    assert (
        min(rate * round_trip, window.LARGEST)
        <= flow.size
        <= max(3 * rate * (round_trip + 0.002), 2 * window.SMALLEST)
    )


def napping():
    service = aiorpc.Service()
    service.expose(asyncio.sleep, name="nap")
    return service


@pytest.mark.parametrize("size", [30_000, 3_000_000])
async def test_a_borrowed_tensor_is_not_read_again_after_its_call_has_ended(size):
    service, seen = aiorpc.Service(), []

    @service.expose
    async def put(x):
        seen.append(x.unique().tolist())

    async with (
        aiorpc.serve(service) as server,
        Proxy(server.address) as proxy,
        aiorpc.connect(proxy.address, lanes=["grpc"]) as client,
    ):
        x = torch.ones(size)
        proxy.to_worker.open.clear()
        with pytest.raises(aiorpc.DeadlineExceeded):
            await client.with_options(timeout=0.2).call("put", aiorpc.borrow(x))
        x.fill_(7)
        await proxy.cut()
        await client.call("put", torch.zeros(size))
        await eventually(lambda: not len(client._dialer.latest.sent))
    assert seen == [[0]]


async def test_a_busy_client_keeps_its_session_while_streams_are_replaced():
    limits = aiorpc.Limits(peer_timeout=0.4)
    with aiorpc.serve(Counted().service, limits=limits, max_connection_age=0.1) as server:
        async with aiorpc.connect(server.address, limits=limits, lanes=["grpc"]) as client:
            ref, board = client.remote("square", 2), client._dialer.latest.link.switchboard
            while board.driver._dialling is None:
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            time.sleep(0.8)
            assert await ref.to_here() == 4


async def test_a_proxy_with_the_workers_port_number_may_restart():
    async with aiorpc.serve(Counted().service) as server:
        address = "127.0.0.2", int(server.address.split(":")[1])
        async with (
            Proxy(server.address, *address) as proxy,
            aiorpc.connect(proxy.address, lanes=["grpc"]) as client,
        ):
            ref, board = client.remote("square", 2), client._dialer.latest.link.switchboard
            await ref.to_here()
            await proxy.refuse()
            await eventually(lambda: board.silent_ticks and board.is_cut)
            async with proxy:
                assert await ref.to_here() == 4
                await client.close()


async def test_a_draining_worker_takes_the_calls_that_were_held_back():
    async with (
        aiorpc.serve(napping(), limits=aiorpc.Limits(max_calls_in_flight=1)) as server,
        Proxy(server.address) as proxy,
        aiorpc.connect(proxy.address, lanes=["grpc"]) as client,
    ):
        calls = [client.call("nap", seconds, "rested") for seconds in (1.2, 0, 0)]
        server.close()
        assert await asyncio.gather(*calls) == 3 * ["rested"]


async def test_a_draining_worker_waits_until_its_results_have_arrived():
    async with (
        aiorpc.serve(napping()) as server,
        Proxy(server.address) as proxy,
        aiorpc.connect(proxy.address, lanes=["grpc"]) as client,
    ):
        await client.stats()
        proxy.to_client.open.clear()
        call = client.call("nap", 0, "rested")
        assert not (await asyncio.wait([server.close()], timeout=1.3))[0]
        await proxy.cut()
        assert await call == "rested"
