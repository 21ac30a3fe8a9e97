"""The TCP lane: who gets on it, and what happens to those who do not."""

import asyncio
import contextlib
import socket
import time

import pytest

import aiorpc
from aiorpc.transport import tcp_handshake, tcp_sockets
from tests.config.test_tls import Authority
from tests.runtime.handlers import client_of
from tests.runtime.proxy import Proxy
from tests.support import LANES, TOKEN, eventually, free_port
from tests.transport.support import MIB, echo, filled, holds_only, local_worker

OPTIONS = {"token": TOKEN, "allow_code": True, "lanes": LANES["tcp"]}


async def bytes_on_the_lane(client):
    for size in (1, 3 * MIB + 1):
        assert holds_only(await client.call(echo, filled(7, size)), 7)
    return (await client.stats())["lanes"]["tcp"]["bytes_received"]


async def has_moved(client):
    await eventually(lambda: client._dialer.latest.link.switchboard.lane == "tcp")


@pytest.mark.parametrize("is_mutual", [False, True])
async def test_the_lane_has_tls_if_the_stream_has(tmp_path, is_mutual):
    authority = Authority(tmp_path)
    tls = aiorpc.Tls(
        **authority.issue("worker.test"), ca=authority.ca, verify_clients=is_mutual, server_name="worker.test"
    )
    async with local_worker(tls=tls, lanes=LANES["tcp"]) as client:
        await has_moved(client)
        assert await bytes_on_the_lane(client) > 3 * MIB
        assert client._dialer.latest.link.switchboard.transport.socket._tls.version() == "TLSv1.3"
        assert await asyncio.gather(*[client.call(echo, n) for n in range(3000)]) == list(range(3000))


async def test_the_lane_does_not_go_round_a_proxy():
    async with (
        aiorpc.serve(None, **OPTIONS) as server,
        Proxy(server.address) as proxy,
        client_of(proxy.address, lanes=LANES["tcp"]) as client,
    ):
        assert await bytes_on_the_lane(client) == 0 and proxy.to_worker.passed > 3 * MIB


@pytest.mark.parametrize("port_is", ["closed", "silent"])
async def test_calls_go_on_over_the_stream_if_the_port_is_out_of_reach(monkeypatch, port_is):
    async def connect(*_):
        if port_is == "silent":
            await asyncio.Event().wait()
        raise ConnectionRefusedError

    monkeypatch.setattr(tcp_sockets, "connect", connect)
    async with local_worker(lanes=LANES["tcp"]) as client:
        assert await bytes_on_the_lane(client) == 0


async def answer_to(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(data)
        return await reader.read()
    return b""


async def test_a_stranger_gets_nothing_and_keeps_nobody_out():
    port = free_port()
    async with aiorpc.serve(None, tcp_port=port, **OPTIONS) as server:
        assert await answer_to(port, b"") == b""
        async with client_of(server.address, lanes=["grpc"]):  # Its offer stays open.
            assert await answer_to(port, bytes(32)) == b""
            with contextlib.ExitStack() as stack:
                for _ in range(200):
                    stack.enter_context(await tcp_sockets.connect("127.0.0.1", port))
                async with client_of(server.address, lanes=LANES["tcp"]) as client:
                    await has_moved(client)
                    assert len(server._tcp._unproven) <= 129
                    assert await answer_to(port, client._dialer.latest.peer.tcp_offer.secret) == b""
                    assert await bytes_on_the_lane(client) > 3 * MIB


async def test_a_port_that_is_taken_is_named_and_the_others_are_given_back():
    address = f"127.0.0.1:{free_port()}"
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="tcp_port"):
        await aiorpc.serve(None, address, tcp_port=taken.getsockname()[1])
    async with aiorpc.serve(None, address) as server:
        assert server.address == address


@pytest.mark.parametrize(
    "option", [{"tcp_port": -1}, {"tcp_port": "7071"}, {"max_connection_age": 0}, {"max_connection_age": -1}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        aiorpc.serve(None, **option)


@pytest.mark.parametrize("turns", [0, 3])
async def test_a_client_that_is_busy_right_after_connecting_still_gets_the_lane(monkeypatch, turns):
    monkeypatch.setattr(tcp_handshake, "_OFFER_SECONDS", 1)
    with aiorpc.serve(None, limits=aiorpc.Limits(peer_timeout=1), **OPTIONS) as server:
        async with aiorpc.connect(server.address, **OPTIONS) as client:
            for _ in range(turns):
                await asyncio.sleep(0)
            time.sleep(1.3)
            await has_moved(client)


async def test_the_lane_accepts_an_intermediate_authority_as_grpc_does(tmp_path):
    authority = Authority(tmp_path)
    authority._ca = authority._ca.create_child_ca()
    authority._ca.cert_pem.write_to_path(authority.ca)
    tls = aiorpc.Tls(**authority.issue(), ca=authority.ca, verify_clients=True)
    async with local_worker(tls=tls, lanes=LANES["tcp"]) as client:
        await has_moved(client)
