import asyncio
import collections
import contextlib
import itertools
import logging
import os
import signal
import socket

import pytest
import torch

import aiorpc
from tests.support import LANES, PATIENCE, TOKEN, both_lanes, eventually, free_port


class Replica:
    """A worker in this process that can be stopped, and started again at the same address."""

    def __init__(self, name):
        self.name = name
        self.address = f"127.0.0.1:{free_port()}"
        self.ran = []
        self.gate = asyncio.Event()
        self.server = None
        self.service = aiorpc.Service()
        for method in (self.who, self.held, self.fail, self.count, self.keep):
            self.service.expose(method)
        self.service.expose(self.square, grad=True)

    async def start(self, **options):
        self.server = await aiorpc.serve(self.service, self.address, name=self.name, **options)

    def who(self, value=None):
        self.ran.append(value)
        return self.name, value

    async def held(self, value=None):
        self.ran.append(value)
        await self.gate.wait()
        return self.name

    def fail(self):
        self.ran.append("fail")
        raise aiorpc.Disconnected("the handler's own nested call")

    async def count(self, n):
        self.ran.append("count")
        for index in range(n):
            yield self.name, index

    def keep(self, value):
        return aiorpc.RRef(value)

    def square(self, x):
        return x * x


@pytest.fixture
async def replicas():
    """Two of them, not started."""
    both = [Replica("a"), Replica("b")]
    yield both
    for replica in both:
        if replica.server is not None:
            await replica.server.close(0)


@contextlib.asynccontextmanager
async def running(replicas, **options):
    for replica in replicas:
        await replica.start()
    async with aiorpc.pool([each.address for each in replicas], **options) as pool:
        await eventually(lambda: len(pool.live) == len(replicas))
        yield pool


def refuse_unannounced(replica):
    """As if the goodbye of a draining worker were still on its way."""
    replica.server._endpoint.draining = True


async def test_idle_replicas_take_turns(replicas):
    async with running(replicas) as pool:
        names = [(await pool.call("who"))[0] for _ in range(10)]
    assert collections.Counter(names) == {"a": 5, "b": 5}


async def test_calls_avoid_a_busy_replica(replicas):
    a, b = replicas
    async with running(replicas) as pool:
        held = pool.call("held")
        await eventually(lambda: a.ran or b.ran)
        busy, idle = (a, b) if a.ran else (b, a)
        assert {(await pool.call("who"))[0] for _ in range(6)} == {idle.name}
        busy.gate.set()
        assert await held == busy.name


async def test_a_burst_from_another_thread_is_split_evenly(replicas):
    async with running(replicas) as pool:
        calls = await asyncio.to_thread(lambda: [pool.call("held") for _ in range(20)])
        for replica in replicas:
            replica.gate.set()
        assert collections.Counter(await asyncio.gather(*calls)) == {"a": 10, "b": 10}


async def test_an_open_stream_counts_as_load(replicas):
    async with running(replicas) as pool, pool.stream("count", 1000) as stream:
        name, _ = await anext(stream)
        assert name not in {(await pool.call("who"))[0] for _ in range(4)}


async def test_a_replica_joins_late_and_comes_back_after_a_restart(replicas):
    a, b = replicas
    await a.start()
    async with aiorpc.pool([a.address, b.address, a.address]) as pool:
        for _ in range(2):
            assert pool.live == [a.address]
            assert {(await pool.call("who"))[0] for _ in range(4)} == {"a"}
            await b.start()
            await eventually(lambda: pool.live == [a.address, b.address])
            assert {(await pool.call("who"))[0] for _ in range(4)} == {"a", "b"}
            await b.server.close()


@both_lanes
@pytest.mark.parametrize("size", [4, 1 << 18])
async def test_a_retry_sends_the_values_as_they_were_at_the_call(replicas, lane, size):
    a, b = replicas
    async with running(replicas, lanes=LANES[lane]) as pool:
        refuse_unannounced(a)
        value, calls = {"x": torch.zeros(size), "n": []}, []
        for index in range(6):
            value["x"].fill_(index)
            value["n"].append(index)
            calls.append(pool.call("who", value=value))
        value["x"].fill_(-1)
        for index, (name, echoed) in enumerate(await asyncio.gather(*calls)):
            assert (name, echoed["n"]) == ("b", list(range(index + 1)))
            assert torch.equal(echoed["x"], torch.full((size,), float(index)))
    assert (len(a.ran), len(b.ran)) == (0, 6)


async def test_streams_gradients_and_refs_survive_a_move(replicas):
    async with running(replicas) as pool:
        refuse_unannounced(replicas[0])
        for stream in [pool.stream("count", 40) for _ in range(2)]:
            assert [item async for item in stream] == [("b", index) for index in range(40)]
        x = torch.tensor([1.0, 3.0], requires_grad=True)
        first, second = await asyncio.gather(pool.call("square", x), pool.call("square", x))
        await aiorpc.backward((first + second).sum())
        assert x.grad.tolist() == [4.0, 12.0]
        ref = await pool.call("keep", 7)
        echoes = await asyncio.gather(*(pool.call("who", ref.by_value()) for _ in range(2)))
        assert echoes == [("b", 7)] * 2


async def test_a_call_that_may_have_run_is_not_retried(replicas):
    a, b = replicas
    async with running(replicas) as pool:
        call = pool.call("held")
        await eventually(lambda: a.ran or b.ran)
        await (a if a.ran else b).server.close(0)
        with pytest.raises(aiorpc.Disconnected) as caught:
            await call
        assert caught.value.maybe_ran
        with pytest.raises(aiorpc.RemoteError, match="own nested call"):
            await pool.call("fail")
    assert sorted(a.ran + b.ran, key=str) == [None, "fail"]


async def test_a_bad_call_fails_as_it_would_on_a_client(replicas):
    async with running(replicas) as pool:
        with pytest.raises(aiorpc.NotFound):
            await pool.call("missing")
        with pytest.raises(aiorpc.SerializationError, match=r"args\[0\]"):
            await pool.call("who", object())
        with pytest.raises(aiorpc.NotFound):
            await anext(pool.stream("missing"))
        assert {(await pool.call("who"))[0] for _ in range(2)} == {"a", "b"}


async def test_an_overloaded_replica_is_passed_over_until_all_are(replicas):
    blocked = {each.name: aiorpc.Future() for each in replicas}
    for replica in replicas:

        def block(replica=replica):
            replica.ran.append("block")
            blocked[replica.name].wait()

        replica.service.expose(block)
        await replica.start(limits=aiorpc.Limits(max_threads=1))
    a, b = replicas
    async with (
        aiorpc.pool([a.address, b.address]) as pool,
        aiorpc.connect(a.address) as to_a,
        aiorpc.connect(b.address) as to_b,
    ):
        blocks = [to_a.call("block")]
        await eventually(lambda: a.ran and len(pool.live) == 2)
        assert {(await pool.call("who"))[0] for _ in range(4)} == {"b"}
        blocks.append(to_b.call("block"))
        await eventually(lambda: "block" in b.ran)
        with pytest.raises(aiorpc.Overloaded, match="max_threads"):
            await pool.call("who")
        for future in blocked.values():
            future.set_result(None)
        await asyncio.gather(*blocks)


async def test_a_draining_replica_finishes_its_calls_and_gets_no_more(replicas):
    a, b = replicas
    async with running(replicas) as pool:
        held = [pool.call("held"), pool.call("held")]
        await eventually(lambda: a.ran and b.ran)
        closed = a.server.close()
        await eventually(lambda: pool.live == [b.address])
        assert {(await pool.call("who"))[0] for _ in range(4)} == {"b"}
        a.gate.set()
        b.gate.set()
        assert sorted(await asyncio.gather(*held)) == ["a", "b"]
        await closed


async def test_a_replica_that_was_already_draining_is_not_live(replicas):
    a, b = replicas
    await asyncio.gather(a.start(), b.start())
    async with aiorpc.connect(a.address) as client:
        held = client.call("held")
        await eventually(lambda: a.ran)
        a.server.close()
        async with aiorpc.pool([a.address, b.address]) as pool:
            await eventually(lambda: pool.live == [b.address])
        a.gate.set()
        assert await held == "a"


@both_lanes
async def test_a_rolling_restart_under_load_runs_every_call_once(replicas, lane):
    numbers, answered, stopping = itertools.count(), [], False

    async def load(pool, payload):
        while not stopping:
            number = next(numbers)
            assert (await pool.call("who", (number, payload)))[1][0] == number
            answered.append(number)

    async with running(replicas, lanes=LANES[lane]) as pool:
        tasks = [asyncio.create_task(load(pool, b"x" * size)) for size in [1] * 14 + [1 << 17] * 2]
        for replica in replicas * 3:
            before = len(replica.ran)
            await eventually(lambda: len(replica.ran) > before or any(map(asyncio.Task.done, tasks)))  # noqa: B023
            # The next one stops before the pool can have noticed that this one is back.
            await replica.server.close()
            await replica.start()
        stopping = True
        await asyncio.gather(*tasks)
    ran = [number for replica in replicas for number, _ in replica.ran]
    assert sorted(ran) == sorted(answered) == list(range(len(ran)))


_servers = {}


def echo(value):
    return value


async def restart(name):
    """On a worker. Starts a server, after stopping the earlier one of that name."""
    service, listen = aiorpc.Service(), "127.0.0.1:0"
    service.expose(echo)
    if name in _servers:
        listen = _servers[name].address
        await _servers[name].close()
    _servers[name] = await aiorpc.serve(service, listen, token=TOKEN)
    return _servers[name].address


async def stop_servers():
    while _servers:
        await _servers.popitem()[1].close(0)


async def test_calls_that_cross_the_last_goodbye_of_another_process_are_not_lost(workers):
    """Chunks keep the pool writing, with replies still unread, at the moment that the worker ends."""
    host, stopping = workers[0], False

    async def load(pool, payload):
        while not stopping:
            assert await pool.call("echo", payload) == payload

    try:
        addresses = [await host.call(restart, name) for name in "ab"]
        async with aiorpc.pool(addresses, token=TOKEN, lanes=["grpc"], connect_timeout=PATIENCE) as pool:
            tasks = [asyncio.create_task(load(pool, b"x" * size)) for size in [1] * 8 + [2 << 20] * 4]
            for name in "ab" * 8:
                await eventually(lambda: len(pool.live) == 2)
                await host.call(restart, name)
            stopping = True
            await asyncio.gather(*tasks)
    finally:
        await host.call(stop_servers)


async def test_a_killed_replica_fails_only_the_calls_that_it_had(workers):
    async with (
        aiorpc.spawn(1, token=TOKEN) as (doomed,),
        aiorpc.pool([doomed.address, workers[0].address], token=TOKEN, allow_code=True) as pool,
    ):
        await eventually(lambda: len(pool.live) == 2)
        pid, survivor = (await doomed.stats())["pid"], (await workers[0].stats())["pid"]
        sleeping = [pool.call(asyncio.sleep, 1000) for _ in range(2)]
        await eventually(lambda: doomed.stats().then(lambda stats: stats.value()["calls_in_flight"]))
        os.kill(pid, signal.SIGKILL)
        (lost,), (kept,) = await asyncio.wait(sleeping, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(lost.exception(), aiorpc.Disconnected) and lost.exception().maybe_ran
        assert await asyncio.gather(*(pool.call(os.getpid) for _ in range(4))) == [survivor] * 4
        assert kept.cancel()


async def test_with_no_replica_left_a_call_fails_and_names_them(replicas):
    a, b = replicas
    async with running(replicas) as pool:
        await asyncio.gather(a.server.close(), b.server.close())
        with pytest.raises(aiorpc.Disconnected, match=f"no replica.*{a.address}.*{b.address}") as caught:
            await pool.call("who")
        assert not caught.value.maybe_ran
        await b.start()
        assert await pool.call("who", 1) == ("b", 1)


async def test_with_a_connect_timeout_calls_wait_for_a_replica(replicas):
    a, _ = replicas
    async with running([a], connect_timeout=100, limits=aiorpc.Limits(max_calls_in_flight=2)) as pool:
        await a.server.close()
        with pytest.raises(aiorpc.DeadlineExceeded) as caught:
            await pool.with_options(timeout=0.05).call("who", "late")
        assert not caught.value.maybe_ran
        cancelled, kept, surplus = (pool.call("who", value) for value in ("cancelled", "kept", "surplus"))
        with pytest.raises(aiorpc.Overloaded, match="wait for a replica"):
            await surplus
        cancelled.cancel()
        await a.start()
        assert await kept == ("a", "kept")
    assert a.ran == ["kept"]


async def test_closing_ends_running_and_waiting_calls(replicas):
    a, _ = replicas
    async with running([a], connect_timeout=float("inf")) as pool:
        running_call = pool.call("held")
        await eventually(lambda: a.ran)
        refuse_unannounced(a)
        waiting_call = pool.call("who")
        await eventually(lambda: pool._balancer._waits)
        await pool.close()
        for call in (running_call, waiting_call, pool.call("who")):
            with pytest.raises(aiorpc.Disconnected, match="pool is closed"):
                await call
        assert pool.live == []


@pytest.mark.parametrize("connect_timeout", [None, 0.1])
async def test_opening_fails_if_nobody_is_there(replicas, connect_timeout):
    with pytest.raises(aiorpc.Disconnected, match=f"no replica.*{replicas[1].address}"):
        await aiorpc.pool([each.address for each in replicas], connect_timeout=connect_timeout)


async def test_a_refused_token_is_an_error_or_with_another_replica_a_warning(replicas, caplog):
    a, b = replicas
    await asyncio.gather(a.start(token="one"), b.start(token="other"))
    with pytest.raises(aiorpc.Unauthorized, match="token is wrong"):
        await aiorpc.pool([a.address, b.address], token="neither", connect_timeout=1000)
    caplog.clear()
    async with aiorpc.pool([a.address, b.address], token="one") as pool:
        assert await pool.call("who") == ("a", None)
        await eventually(lambda: caplog.records)
    assert [(each.levelno, b.address in each.message) for each in caplog.records] == [(logging.WARNING, True)]


def test_plain_code_uses_a_pool(plain_workers):
    with aiorpc.pool([each.address for each in plain_workers], token=TOKEN, allow_code=True) as pool:
        assert pool.call(pow, 2, 5).wait() == 32
        assert list(pool.stream(range, 3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("addresses", "error", "text"),
    [
        ("a:1,b:2", TypeError, r"\['a:1', 'b:2'\]"),
        ([], ValueError, "at least one"),
        (["a"], ValueError, "port"),
    ],
)
def test_bad_addresses_are_refused_at_once(addresses, error, text):
    with pytest.raises(error, match=text):
        aiorpc.pool(addresses)


async def answering(pool):
    return {name for name, _ in await asyncio.gather(*[pool.call("who") for _ in range(8)])}


async def test_an_update_lets_the_replicas_that_it_leaves_out_finish(replicas):
    a, b = replicas
    await b.start()
    async with running([a]) as pool:
        held = pool.call("held")
        await pool.update([a.address, b.address])
        assert await answering(pool) == {"a", "b"}
        updated = pool.update([b.address])
        await eventually(lambda: pool.live == [b.address])
        assert await answering(pool) == {"b"} and not updated.done()
        a.gate.set()
        await updated
        assert await held == "a"
        await eventually(lambda: not a.server._endpoint.connections)


async def test_an_update_that_leads_nowhere_changes_nothing(replicas):
    a, b = replicas
    async with running([a], connect_timeout=0.2) as pool:
        with pytest.raises(aiorpc.Disconnected, match=b.address):
            await pool.update([b.address])
        for bad, error in [([], ValueError), (b.address, TypeError), (["dns:///no-port"], ValueError)]:
            with pytest.raises(error):
                pool.update(bad)
        assert pool.live == [a.address] and await answering(pool) == {"a"}
    with pytest.raises(aiorpc.Disconnected, match="closed"):
        await pool.update([a.address])


async def test_each_address_gets_as_many_connections_as_were_asked_for(replicas):
    async with running(replicas, connections=3):
        await eventually(lambda: [len(each.server._endpoint.connections) for each in replicas] == [3, 3])
    with pytest.raises(ValueError, match="connections"):
        aiorpc.pool([replicas[0].address], connections=0)


async def test_a_name_stands_for_its_addresses_as_they_change(replicas, monkeypatch):
    port, hosts, lookups, look_up = free_port(), [], [], socket.getaddrinfo

    def name_server(host, *args, **kwargs):
        if host != "replicas.test":
            return look_up(host, *args, **kwargs)
        lookups.append(answer := [row for each in hosts for row in look_up(each, *args, **kwargs)])
        if not answer:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return answer

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    monkeypatch.setattr("aiorpc.cluster.discovery.LOOKUP_SECONDS", 0.02)
    for number, replica in enumerate(replicas, 1):
        replica.address = f"127.0.0.{number}:{port}"
        await replica.start()
    with pytest.raises(aiorpc.Disconnected, match=r"cannot look up replicas\.test"):
        await aiorpc.pool(f"dns:///replicas.test:{port}")
    hosts[:] = ["127.0.0.1"]
    async with aiorpc.pool(f"dns:///replicas.test:{port}") as pool:
        for hosts[:], names in [(["127.0.0.1", "127.0.0.2"], {"a", "b"}), (["127.0.0.2"], {"b"})]:
            await eventually(lambda: sorted(pool.live) == [f"{host}:{port}" for host in hosts])
            assert await answering(pool) == names
        hosts.clear()
        await eventually(lambda: lookups[-2:] == [[], []])
        assert await answering(pool) == {"b"}


async def test_of_equally_busy_replicas_the_one_that_has_waited_longer_is_chosen(replicas):
    async with running(replicas) as pool:
        held = [pool.call("held") for _ in range(3)]
        await eventually(lambda: sum(len(each.ran) for each in replicas) == 3)
        busier, other = sorted(replicas, key=lambda each: -len(each.ran))
        assert [(await pool.call("who"))[0] for _ in range(3)] == [other.name] * 3
        held += [pool.call("held"), pool.call("held")]
        for replica in replicas:
            replica.gate.set()
        assert (await asyncio.gather(*held))[3:] == [other.name, busier.name]
