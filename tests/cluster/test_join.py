import asyncio
import contextlib
import dataclasses
import json
import os
import socket
import stat
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import trustme

import aiorpc
from aiorpc.cluster.store import Place
from aiorpc.cluster.trust import Member, this_host
from tests.support import TOKEN, child_environment, eventually, free_port

notes = []


@pytest.fixture(params=["file", "tcp"])
def url(request, tmp_path):
    return f"file://{tmp_path}/store" if request.param == "file" else f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def file_url(tmp_path):
    return f"file://{tmp_path}/store"


def joins(url, names, service=None, **options):
    size = len(names)
    return [
        aiorpc.join(name, service, rank=rank, world_size=size, init_method=url, **options)
        for rank, name in enumerate(names)
    ]


@contextlib.asynccontextmanager
async def fixed_group(url, names="abc", service=None, **options):
    groups = await asyncio.gather(*joins(url, names, service, **options))
    try:
        yield groups
    finally:
        await asyncio.gather(*(group.close(0) for group in groups), return_exceptions=True)


def plant(path, member):
    """Leaves an entry in a file store, as a process that came earlier would."""
    dist.FileStore(str(path), -1).set("aiorpc/0/0", json.dumps({"arrives": dataclasses.asdict(member)}))


async def start_victim(url, **arguments):
    source = (
        "import aiorpc, sys\n"
        f"group = aiorpc.join('victim', init_method={url!r}, **{arguments!r}).wait()\n"
        "sys.stdin.read()"
    )
    # Its socket's folder outlives a kill, so it goes where pytest cleans up.
    environment = child_environment(TMPDIR=str(Path(url.removeprefix("file://")).parent))
    return await asyncio.create_subprocess_exec(
        sys.executable, "-c", source, env=environment, stdin=asyncio.subprocess.PIPE
    )


async def relay(route):
    """Returns at once, and leaves a call running on the next member."""
    await asyncio.sleep(0.02)
    if route:
        peer = aiorpc.current().peers[route[0]]
        asyncio.get_running_loop().call_soon(peer.call, relay, route[1:])
    else:
        notes.append("arrived")


async def test_members_call_each_other_and_themselves_by_name(url):
    async with fixed_group(url) as (a, b, c):
        assert a.names == c.names == list(b) == ["a", "b", "c"]
        assert (b.name, b.rank, len(b), "c" in b, "d" in b) == ("b", 1, 3, True, False)
        for name in a.names:
            assert (await a[name].stats())["name"] == name
        doubled = a["b"].remote(torch.mul, torch.ones(2), 2)
        assert await a["c"].call(torch.sum, doubled.by_value()) == 4
        with pytest.raises(KeyError, match="no member 'd'; it has a, b, c"):
            a["d"]
        await asyncio.gather(a.close(), b.close(), c.close())


async def test_env_is_read_as_torchrun_sets_it(monkeypatch):
    for key, value in {
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": free_port(),
        "RANK": 0,
        "WORLD_SIZE": 1,
    }.items():
        monkeypatch.setenv(key, str(value))
    async with aiorpc.join("only") as group:
        assert (group.rank, await group["only"].call(abs, -1)) == (0, 1)


def test_plain_code_joins_with_a_with_block(file_url):
    with aiorpc.join("only", rank=0, world_size=1, init_method=file_url) as group:
        group.barrier().wait()
        assert group["only"].call(abs, -1).wait() == 1


async def test_a_group_that_allows_no_code_offers_just_its_service(file_url):
    service = aiorpc.Service()
    async with fixed_group(file_url, "ab", service, allow_code=False) as (a, b):
        service.expose(abs)
        assert await a["b"].call("abs", -2) == 2
        assert [each["name"] for each in await a["b"].describe()] == ["abs"]
        with pytest.raises(aiorpc.Unauthorized):
            await a["b"].call(abs, -2)
        await asyncio.gather(a.close(), b.close())


async def test_a_barrier_holds_until_the_last_member_comes(file_url):
    async with fixed_group(file_url) as (a, b, c):
        for _ in range(3):
            early = [a.barrier(), b.barrier()]
            await a["c"].call(abs, 0)
            assert not any(each.done() for each in early)
            await asyncio.gather(c.barrier(), *early)


async def test_a_member_may_run_only_so_many_barriers_ahead(file_url):
    async with fixed_group(file_url, "ab") as (a, b):
        early = [a.barrier() for _ in range(1024)]
        await a["b"].call(abs, 0)
        with pytest.raises(aiorpc.LimitExceeded, match="b has yet to come to 1024"):
            await a.barrier()
        await asyncio.gather(*early, *(b.barrier() for _ in early))
        await asyncio.gather(a.barrier(), b.barrier())


async def test_a_barrier_fails_when_a_member_closes_instead(file_url):
    async with fixed_group(file_url, "ab") as (a, b):
        closing = b.close()
        with pytest.raises(aiorpc.Disconnected, match="b has died or left"):
            await a.barrier()
        await asyncio.gather(a.close(), closing)


async def test_a_closing_member_serves_until_all_are_closing(file_url):
    async with fixed_group(file_url, "ab") as (a, b):
        closing = b.close()
        assert await a["b"].call(abs, -3) == 3
        assert not closing.done()
        await asyncio.gather(a.close(), closing)
        await a.close()


async def test_closing_waits_for_calls_that_calls_left_behind(file_url):
    notes.clear()
    async with fixed_group(file_url) as groups:
        groups[0]["b"].call(relay, "cabcacb")
        await asyncio.gather(*(group.close() for group in groups))
        assert notes == ["arrived"]


async def test_closing_does_not_wait_for_an_unread_stream(file_url):
    async with fixed_group(file_url, "ab") as (a, b):
        stream = a["b"].stream(lambda: (n for n in range(10**9)))
        assert await anext(stream) == 0
        await asyncio.gather(a.close(), b.close())


async def test_a_close_that_runs_out_of_grace_names_who_is_missing(file_url):
    async with fixed_group(file_url, "ab") as (a, _):
        with pytest.raises(aiorpc.DeadlineExceeded, match="s for b"):
            await a.close(0.05)


async def test_a_member_that_raises_leaves_without_waiting(file_url):
    first, second = joins(file_url, "ab")
    other = asyncio.ensure_future(second)
    with pytest.raises(ZeroDivisionError):
        async with first:
            await other
            raise ZeroDivisionError
    with pytest.raises(aiorpc.Disconnected, match="a has died or left"):
        await other.result().close()


async def test_the_others_outlive_a_killed_member_and_their_close_names_it(file_url):
    victim = await start_victim(file_url, rank=0, world_size=3)
    a, b = await asyncio.gather(*joins(file_url, ["victim", "a", "b"])[1:])
    barrier = a.barrier()
    victim.kill()
    await victim.wait()
    with pytest.raises(aiorpc.Disconnected, match="victim"):
        await barrier
    closing = b.close()
    assert await a["b"].call(abs, -1) == 1
    for outcome in await asyncio.gather(a.close(), closing, return_exceptions=True):
        assert isinstance(outcome, aiorpc.Disconnected)
        assert str(outcome).startswith("victim has died") and str(outcome).count("has died") == 1


async def test_a_process_joins_again_at_the_same_place(url):
    async def member(rank):
        for round_ in range(3):
            async with aiorpc.join(f"m{rank}-{round_}", rank=rank, world_size=2, init_method=url) as group:
                assert group.names == [f"m0-{round_}", f"m1-{round_}"]

    await asyncio.gather(member(0), member(1))


async def test_a_gloo_group_shares_the_store(url):
    dist.init_process_group("gloo", init_method=url, rank=0, world_size=1)
    try:
        for _ in range(2):
            async with aiorpc.join("only", rank=0, world_size=1, init_method=url) as group:
                total = await group["only"].call(torch.ones, 2)
                dist.all_reduce(total)
                assert total.tolist() == [1, 1]
    finally:
        dist.destroy_process_group()


async def test_every_member_hears_of_a_duplicate_name(url):
    for outcome in await asyncio.gather(*joins(url, "aba"), return_exceptions=True):
        assert isinstance(outcome, RuntimeError) and "'a' is not unique" in str(outcome)


async def test_a_wait_that_times_out_names_the_missing_ranks_and_can_be_retried(url):
    with pytest.raises(aiorpc.DeadlineExceeded, match=r"ranks have not come .*: 1, 2"):
        await joins(url, "abc", connect_timeout=0.05)[0]
    async with fixed_group(url) as groups:
        assert groups[0].names == ["a", "b", "c"]


async def test_a_missing_store_is_named():
    with pytest.raises(aiorpc.DeadlineExceeded, match="no store answers"):
        await joins(f"tcp://127.0.0.1:{free_port()}", "ab", connect_timeout=0.05)[1]


async def test_what_a_crashed_run_left_in_the_store_is_ignored(tmp_path, file_url):
    plant(tmp_path / "store", Member("old", "b", 1, 2, f"unix:{tmp_path}/gone", this_host()))
    async with fixed_group(file_url, "ab") as (a, _):
        assert await a["b"].call(abs, -1) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"name": ""}, ValueError, "name"),
        ({"name": "a b"}, ValueError, "name"),
        ({"name": "a" * 128}, ValueError, "name"),
        ({"name": 3}, TypeError, "name"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank from 0 to 1"),
        ({"world_size": 2}, ValueError, "needs a rank"),
        ({"rank": "0"}, TypeError, "rank"),
        ({"rank": 0, "world_size": 0}, ValueError, "world_size"),
        ({"init_method": "env://"}, ValueError, "MASTER_ADDR"),
        ({"init_method": "tcp://localhost"}, ValueError, "HOST:PORT"),
        ({"service": "app:service"}, TypeError, "Service"),
        ({"peers": []}, TypeError, "no option 'peers'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text, file_url, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(error, match=text):
        aiorpc.join(**{"name": "a", "init_method": file_url, **arguments})


async def test_members_of_an_open_group_come_go_and_come_back(url):
    async with aiorpc.join("a", init_method=url) as a:
        assert a.names == ["a"]
        for _ in range(2):
            async with aiorpc.join("b", init_method=url) as b:
                assert a.names == b.names == ["a", "b"]
                assert await a["b"].call(abs, -1) == await b["a"].call(abs, -1) == 1
                await asyncio.gather(a.barrier(), b.barrier())
                with pytest.raises(RuntimeError, match="'b' is not unique"):
                    await aiorpc.join("b", init_method=url)
            assert a.names == ["a"]


async def test_a_member_leaves_an_open_group_only_after_answering(file_url):
    async with aiorpc.join("a", init_method=file_url) as a:
        async with aiorpc.join("b", init_method=file_url):
            answer = a["b"].call(asyncio.sleep, 0.1, "done")
            await a["b"].stats()
        assert await answer == "done"


async def test_an_open_group_outlives_the_host_of_its_store():
    url = f"tcp://127.0.0.1:{free_port()}"
    host = await aiorpc.join("host", rank=0, init_method=url)
    async with aiorpc.join("b", rank=1, init_method=url) as b, aiorpc.join("c", rank=2, init_method=url) as c:
        await host.close()
        assert await b["c"].call(abs, -1) == 1
        async with aiorpc.join("host", rank=0, init_method=url) as host:
            await eventually(lambda: host.names == b.names == c.names == ["host", "b", "c"])


@pytest.mark.heavy
async def test_a_killed_member_of_an_open_group_is_dropped_and_its_name_is_free(file_url):
    async with aiorpc.join("a", init_method=file_url) as a:
        victim = await start_victim(file_url)
        await eventually(lambda: "victim" in a, timeout=100)
        victim.kill()
        await victim.wait()
        await eventually(lambda: "victim" not in a)
        async with aiorpc.join("victim", init_method=file_url):
            assert await a["victim"].call(os.getpid) == os.getpid()


async def test_an_open_group_refuses_a_member_with_a_world_size(file_url):
    async with aiorpc.join("a", init_method=file_url):
        with pytest.raises(RuntimeError, match="b has world_size=2, but a has None"):
            await joins(file_url, "ab")[1]


async def test_a_latecomer_to_a_fixed_group_is_refused(tmp_path, file_url):
    plant(tmp_path / "store", Member("x", "a", 0, 1, f"unix:{tmp_path}/socket", this_host()))
    with pytest.raises(RuntimeError, match="b has world_size=None, but a has 1"):
        await aiorpc.join("b", rank=1, init_method=file_url)


async def test_client_certificates_do_instead_of_a_token(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    tls = aiorpc.Tls(cert=tmp_path / "own", key=tmp_path / "own", ca=tmp_path / "ca", verify_clients=True)
    async with fixed_group(f"tcp://127.0.0.1:{free_port()}", "ab", tls=tls) as (a, b):
        assert a["b"].address.startswith("127.0.0.1:")
        assert await a["b"].call(abs, -1) == 1
        await asyncio.gather(a.close(), b.close())


async def test_without_a_token_only_this_user_can_reach_a_member(file_url):
    async with fixed_group(file_url, "ab") as (a, _):
        folder = Path(a["b"].address.removeprefix("unix:")).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_without_a_token_a_local_store_listens_on_loopback(host):
    url = f"tcp://{host}:{(port := free_port())}"
    async with aiorpc.join("a", init_method=url), aiorpc.join("b", init_method=url):
        sockets = psutil.Process().net_connections()
        (listener,) = [each for each in sockets if each.status == "LISTEN" and each.laddr.port == port]
        assert listener.laddr.ip in ("127.0.0.1", "::1")


async def test_without_a_token_a_port_needs_a_waiver(file_url):
    with pytest.raises(ValueError, match="AIORPC_TOKEN"):
        await aiorpc.join("a", init_method=file_url, listen="127.0.0.1:0")
    async with aiorpc.join("a", init_method=file_url, listen="127.0.0.1:0", insecure=True) as a:
        assert await a["a"].call(abs, -1) == 1


@pytest.mark.parametrize("token", [None, TOKEN])
async def test_an_address_that_anyone_could_have_put_in_the_store_is_not_used(tmp_path, file_url, token):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        plant(tmp_path / "store", Member("x", "b", 1, 2, address, this_host()))
        options = {"token": token, "listen": "127.0.0.1:0"} if token else {}
        with pytest.raises(aiorpc.Unauthorized, match="AIORPC_TOKEN"):
            await joins(file_url, "ab", **options)[0]
        with listener.accept()[0] as probe:
            assert probe.recv(1) == b""


async def test_a_member_on_another_host_needs_a_token(tmp_path, file_url):
    plant(tmp_path / "store", Member("x", "b", 1, 2, "unix:/tmp/there/socket", "elsewhere"))
    with pytest.raises(aiorpc.Unauthorized, match=r"another host.*AIORPC_TOKEN.*insecure=True"):
        await joins(file_url, "ab")[0]


async def test_a_loopback_address_is_not_used_across_hosts(tmp_path, file_url):
    plant(tmp_path / "store", Member("x", "b", 1, 2, "127.0.0.1:7070", "elsewhere").signed(TOKEN))
    with pytest.raises(aiorpc.Disconnected, match="different hosts"):
        await joins(file_url, "ab", token=TOKEN, listen="127.0.0.1:0")[0]


def test_a_store_host_whose_name_is_loopback_to_itself_advertises_the_name(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.1.1", *rest, **more))
    assert Place.parse("tcp://node0:29500", 0, 2).default_addresses() == ("0.0.0.0:0", "node0")


async def test_the_token_stays_out_of_the_store_and_the_advertised_address_goes_in(tmp_path, file_url):
    options = {"token": TOKEN, "listen": "127.0.0.1:0", "advertise": "localhost"}
    async with (
        aiorpc.join("a", init_method=file_url, **options),
        aiorpc.join("b", init_method=file_url, **options) as b,
    ):
        assert b["a"].address.startswith("localhost:")
        assert await b["a"].call(abs, -1) == 1
        stored = (tmp_path / "store").read_bytes()
        assert b"localhost:" in stored and TOKEN.encode() not in stored
        with pytest.raises(aiorpc.Unauthorized, match="same token"):
            await aiorpc.join("c", init_method=file_url, **options | {"token": "another"})
