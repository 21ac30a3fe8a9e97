import asyncio
import errno
import threading

import pytest
import torch

import aiorpc
from tests.runtime.handlers import Log, client_of, echo, in_process, raise_flag, wait_for_flag
from tests.support import PATIENCE, TOKEN, both_lanes, eventually, stat_reaches


async def wait_for_ever():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"service": object()}, TypeError, "aiorpc.Service"),
        ({"listen": "127.0.0.1"}, ValueError, "no port"),
        ({"threads": 0}, ValueError, "threads"),
        ({"lanes": ["pigeon"]}, ValueError, "lanes"),
        ({"limits": {"max_refs": 1}}, TypeError, "aiorpc.Limits"),
        ({"peers": "127.0.0.1:1"}, TypeError, "peers"),
        ({"peers": ["nowhere"]}, ValueError, "no port"),
        ({"allow_code": True}, ValueError, "needs a token"),
    ],
)
async def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        await aiorpc.serve(**{"service": None, **options})


async def test_a_port_is_never_shared_and_is_free_after_closing():
    async with aiorpc.serve(None) as server:
        with pytest.raises(OSError, match=server.address) as caught:
            await aiorpc.serve(None, server.address)
        assert caught.value.errno == errno.EADDRINUSE
    async with aiorpc.serve(None, server.address):
        pass


def test_plain_code_serves_and_calls():
    service = aiorpc.Service()
    service.expose(echo)
    with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        assert client.call("echo", 1).wait() == 1
    server.close().wait()


@both_lanes
async def test_draining_finishes_the_running_calls_and_refuses_new_ones(lane):
    async with in_process(lane=lane) as (server, client):
        running = client.call(wait_for_flag, "finish", torch.ones(1 << 21))
        await stat_reaches(client, "calls_in_flight", 1)
        closing = server.close()
        await stat_reaches(client, "draining", True)
        with pytest.raises(aiorpc.Disconnected, match="shutting down") as caught:
            await client.call(echo)
        assert not caught.value.maybe_ran and not closing.done()
        raise_flag("finish")
        await closing
        assert (await running).sum() == 1 << 21


async def test_a_draining_worker_still_serves_the_refs_that_it_owns():
    async with in_process() as (server, client):
        log, running = client.remote(Log), client.call(wait_for_flag, "finish")
        await log.call("add", 0)
        closing = server.close()
        await stat_reaches(client, "draining", True)
        assert await log.call("add", 0) == 2
        raise_flag("finish")
        await asyncio.gather(running, closing)


@pytest.mark.parametrize("graces", [[0.02], [None, 0]])
async def test_the_end_of_the_grace_fails_the_calls_that_are_left(graces):
    async with in_process(threads=1) as (server, client):
        calls = [client.call(wait_for_ever), client.call(wait_for_flag, "finish"), client.call(echo)]
        await stat_reaches(client, "calls_in_flight", 3)
        await stat_reaches(client, "calls_queued", 1)
        closing = [server.close(grace) for grace in graces]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        raise_flag("finish")
        await asyncio.gather(*closing)
    assert [(type(error), error.maybe_ran) for error in errors] == [
        (aiorpc.Disconnected, ran) for ran in (True, True, False)
    ]


async def test_a_client_dials_again_after_a_loss():
    async with in_process() as (server, client):
        await server.close()
        with pytest.raises(aiorpc.Disconnected) as caught:
            await client.call(echo)
        assert not caught.value.maybe_ran
        async with aiorpc.serve(None, server.address, token=TOKEN, allow_code=True):
            assert await asyncio.gather(*(client.call(echo, index) for index in range(3))) == [0, 1, 2]
            assert (await client.stats())["connections"] == 1


async def test_a_handler_may_close_its_own_server():
    service = aiorpc.Service()

    @service.expose
    def stop():
        server.close()
        return "stopping"

    async with in_process(service) as (server, client):
        assert await client.call("stop") == "stopping"
        await server.wait_closed()


async def test_one_clients_end_harms_no_other():
    async with in_process() as (server, client):
        running = client.call(wait_for_flag, "finish", "finished")
        async with client_of(server.address) as other:
            doomed = other.call(wait_for_ever)
            await stat_reaches(client, "calls_in_flight", 2)
        assert type(doomed.exception()) is aiorpc.Disconnected
        await stat_reaches(client, "connections", 1)
        raise_flag("finish")
        assert await running == "finished"


async def test_closing_ends_the_handler_threads():
    async with in_process() as (_, client):
        ident = await client.call(threading.get_ident)
        (thread,) = [each for each in threading.enumerate() if each.ident == ident]
    await eventually(lambda: not thread.is_alive(), timeout=10)


async def test_a_quick_reply_does_not_wait_for_the_slow_calls_queued_behind_it():
    service, gates = aiorpc.Service(), [threading.Event(), threading.Event()]
    service.expose(lambda gate: gates[gate].wait(PATIENCE), name="wait")
    async with aiorpc.serve(service, threads=1) as server, aiorpc.connect(server.address) as client:
        first, later = client.call("wait", 0), [client.call("wait", 1) for _ in range(10)]
        await stat_reaches(client, "calls_queued", 10)
        gates[0].set()
        assert await first and not any(each.done() for each in later)
        gates[1].set()
        assert all(await asyncio.gather(*later))
