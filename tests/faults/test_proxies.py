"""Clients behind nginx and HAProxy, as docs/examples/deploy configures them."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import aiorpc
from tests.gateway.conftest import Stub, open_channel
from tests.runtime.handlers import client_of
from tests.runtime.processes import lone_worker
from tests.support import ROOT, eventually, free_port

both_proxies = pytest.mark.parametrize("kind", ["nginx", "haproxy"])

_AROUND_NGINX = """
daemon off; pid pid; error_log stderr notice; events {}
http {
    access_log off; client_body_temp_path a; proxy_temp_path b;
    fastcgi_temp_path c; uwsgi_temp_path d;
    scgi_temp_path e; %s
}
"""


@contextlib.asynccontextmanager
async def proxy(kind, folder, first, second=None):
    program = shutil.which(kind, path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None and not os.environ.get("REQUIRE_TOOLCHAINS"):
        pytest.skip(f"{kind} is missing; scripts/toolchains installs it")
    (config,) = map(Path.read_text, (ROOT / "docs/examples/deploy").glob(f"{kind}.*"))
    port = free_port()
    for host, address in (("1", first), ("2", second or first), ("9", f"127.0.0.1:{port}")):
        config = config.replace(f"10.0.0.{host}:7070", address)
    (folder / "config").write_text(
        _AROUND_NGINX % config if kind == "nginx" else f"global\n maxconn 100\n{config}"
    )
    flags = ["-p", ".", "-c", "config", "-e", "stderr"] if kind == "nginx" else ["-db", "-f", "config"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([program, *flags], cwd=folder, stderr=log) as process,
    ):
        try:
            await eventually(listens)
            process.address = f"127.0.0.1:{port}"
            yield process
        finally:
            process.terminate()


def replica(name, gate=None, **options):
    service = aiorpc.Service()

    @service.expose
    async def who(waits=False):
        if waits:
            await gate.wait()
        return name

    return aiorpc.serve(service, lanes=["grpc"], **options)


async def answering(client):
    return set(await asyncio.gather(*[client.call("who") for _ in range(8)]))


@both_proxies
@pytest.mark.parametrize(
    "open_client", [aiorpc.connect, lambda address: aiorpc.pool([address])], ids=["client", "pool"]
)
async def test_no_call_fails_while_a_replica_drains(kind, tmp_path, open_client):
    gate = asyncio.Event()
    async with (
        replica("a", gate) as a,
        replica("b", gate) as b,
        proxy(kind, tmp_path, a.address, b.address) as front,
        open_client(front.address) as client,
    ):
        slow, (used,) = client.call("who", True), await answering(client)
        closed = {"a": a, "b": b}[used].close()
        while used in await answering(client):
            pass
        assert not closed.done()
        gate.set()
        assert await slow == used
        await closed
        assert await answering(client) == {"a", "b"} - {used}


@both_proxies
async def test_a_pool_reaches_both_replicas_through_one_address(kind, tmp_path):
    async with (
        replica("a") as a,
        replica("b") as b,
        proxy(kind, tmp_path, a.address, b.address) as front,
        aiorpc.pool([front.address], connections=4) as pool,
    ):
        assert await answering(pool) == {"a", "b"}


async def test_nginx_reloads_and_a_client_keeps_its_replica_and_its_refs(tmp_path):
    async with (
        replica("a", max_connection_age=0.3) as a,
        replica("b", max_connection_age=0.3) as b,
        proxy("nginx", tmp_path, a.address, b.address) as front,
        aiorpc.connect(front.address) as client,
    ):
        ref = client.remote("who")
        used = await ref.to_here()
        front.send_signal(signal.SIGHUP)
        while "exited with code 0" not in (tmp_path / "log").read_text():
            assert await answering(client) == {used}
        assert await ref.to_here() == used


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return "done"


async def test_a_frozen_worker_is_noticed_and_a_busy_one_is_not(tmp_path):
    async with (
        lone_worker(lanes=["grpc"]) as worker,
        proxy("nginx", tmp_path, worker.address) as front,
        client_of(front.address, limits=aiorpc.Limits(peer_timeout=1)) as client,
    ):
        assert await client.call(hold_the_gil, 2) == "done"
        worker.freeze()
        with pytest.raises(aiorpc.Disconnected, match="stopped answering"):
            await client.call(abs, -1)


@both_proxies
@pytest.mark.parametrize("has_slow_call", [False, True])
async def test_no_stock_call_fails_while_a_replica_drains_or_after(kind, tmp_path, has_slow_call):
    gate, answered = asyncio.Event(), []

    async def call_steadily(stub):
        while len(answered) < 100 or "a" in answered[-100:] or not closed.done():
            answered.append((await stub.result("who")).text)

    async with (
        replica("a", gate) as a,
        replica("b") as b,
        proxy(kind, tmp_path, a.address, b.address) as front,
        open_channel(front) as channel,
        aiorpc.connect(a.address) as client,
    ):
        slow, closed = client.call("who", has_slow_call), a.wait_closed()
        calling = asyncio.gather(*(call_steadily(Stub(a, channel)) for _ in range(8)))
        await eventually(lambda: answered.count("a") > 20)
        a.close()
        served = answered.count("a")
        await eventually(lambda: not has_slow_call or calling.done() or answered.count("a") > served + 20)
        gate.set()
        await calling
        assert await slow == "a"
