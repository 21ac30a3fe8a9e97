import asyncio
import collections
import concurrent.futures
import contextlib
import os
import sys
import threading
import weakref

import pytest
import torch

import aiorpc
from aiorpc import RemoteError, RRef
from tests.runtime.handlers import (
    client_of,
    echo,
    fail,
    in_process,
    raise_flag,
    wait_for_flag,
    without_collector,
)
from tests.support import TOKEN, both_lanes, eventually, free_port, stat_reaches


class Custom(Exception):
    pass


class NeedsTwo(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


class BreaksOnArrival:
    def __reduce__(self):
        return fail, (KeyError("on arrival"),)


async def fail_later(make_error):
    await asyncio.sleep(0)
    raise make_error()


def fail_now(make_error):
    raise make_error()


both_kinds = pytest.mark.parametrize("failing", [fail_now, fail_later])


@both_lanes
@pytest.mark.parametrize("size", [2, 1 << 20])
async def test_a_call_works_on_a_snapshot_of_its_arguments(workers, size):
    x = torch.ones(size)
    call = workers[0].call(torch.add, x, other=1)
    x.zero_()
    assert torch.equal(await call, torch.full((size,), 2.0))


async def test_every_keyword_belongs_to_the_function(workers):
    keywords = {"timeout": 0, "fn": 1, "self": 2, "grad": 3}
    assert await workers[0].call(dict, **keywords) == keywords


async def test_a_call_is_on_its_way_without_being_awaited(workers):
    workers[0].call(raise_flag, "sent")
    await workers[0].call(wait_for_flag, "sent")


@both_lanes
async def test_calls_in_flight_get_their_own_results(workers):
    sizes = [(index % 50 == 0) * (1 << 17) + 1 for index in range(500)]
    calls = [workers[0].call(echo, torch.full((size,), index)) for index, size in enumerate(sizes)]
    results = await asyncio.gather(*calls)
    assert [(int(each[-1]), len(each)) for each in results] == list(enumerate(sizes))


async def test_any_thread_and_any_loop_may_call(workers):
    def plain(base):
        return [workers[0].call(echo, base + index).wait() for index in range(30)]

    async def on_its_own_loop(base):
        return await asyncio.gather(*(workers[0].call(echo, base + index) for index in range(30)))

    threads = [asyncio.to_thread(plain, base) for base in (0, 30)]
    threads += [asyncio.to_thread(asyncio.run, on_its_own_loop(base)) for base in (60, 90)]
    assert [each for part in await asyncio.gather(*threads) for each in part] == list(range(120))


@both_lanes
def test_plain_code_waits_for_results(plain_workers):
    client = plain_workers[0]
    assert client.call(torch.ones, 4).then(lambda f: client.call(torch.sum, f.value())).wait() == 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda index: client.call(echo, index).wait(), range(50))) == list(range(50))


async def test_blocking_the_connections_loop_raises_on_both_sides(workers):
    async def block():
        aiorpc.current().peers["worker1"].call(int).wait()

    with pytest.raises(RuntimeError, match="await future"):
        workers[0].call(int).wait()
    with pytest.raises(RuntimeError, match="await future"):
        await workers[0].call(block)


async def test_plain_handlers_run_on_threads_and_async_ones_on_the_loop(workers):
    def plain():
        return threading.current_thread().name

    async def coroutine():
        return plain()

    names = [await workers[0].call(each) for each in (plain, coroutine, lambda: coroutine())]
    assert names == ["aiorpc-handler", "aiorpc-loop", "aiorpc-loop"]


@both_kinds
async def test_a_handlers_error_keeps_its_type_and_says_where_it_came_from(workers, failing):
    with pytest.raises(Custom, match=r"^broken$") as caught:
        await workers[1].call(failing, lambda: Custom("broken"))
    cause = caught.value.__cause__
    assert type(cause) is RemoteError and cause.maybe_ran and cause.worker == "worker1"
    assert f"in {failing.__name__}" in cause.remote_traceback and "execution.py" not in str(cause)


async def test_a_caller_that_allows_no_code_gets_only_builtin_and_torch_types(workers):
    async with client_of(workers[0].address, allow_code=False) as client:
        call = client.call
        with pytest.raises(FileNotFoundError) as caught:
            await call(open, "/no/such/file")
        assert (caught.value.errno, caught.value.filename) == (2, "/no/such/file")
        with pytest.raises(torch.linalg.LinAlgError):
            await call(torch.linalg.inv, torch.zeros(2, 2))
        with pytest.raises(RemoteError, match=r"test_client\.Custom on worker worker0: broken"):
            await call(fail, Custom("broken"))


@both_kinds
@pytest.mark.parametrize(
    "make_error",
    [
        SystemExit,
        KeyboardInterrupt,
        GeneratorExit,
        StopAsyncIteration,
        asyncio.CancelledError,
        aiorpc.NotFound,
        lambda: NeedsTwo(1, 2),
        lambda: Custom(threading.Lock()),
    ],
)
async def test_an_error_that_would_mislead_or_cannot_travel_is_a_remote_error(workers, failing, make_error):
    with pytest.raises(RemoteError) as caught:
        await workers[0].call(failing, make_error)
    assert caught.value.remote_type.endswith(type(make_error()).__name__) and caught.value.maybe_ran


async def test_stop_iteration_is_a_remote_error(workers):
    with pytest.raises(RemoteError, match="StopIteration"):
        await workers[0].call(next, iter(()))


async def test_an_enormous_or_ill_formed_message_still_arrives(workers):
    with pytest.raises(ValueError, match=r"^x+"):
        await workers[0].call(fail_now, lambda: ValueError("x" * 5_000_000 + "\ud800"))


async def test_an_error_from_deep_in_a_chain_shows_every_hop(workers):
    def hop(*names):
        if not names:
            raise KeyError("at the end")
        return aiorpc.current().peers[names[0]].call(hop, *names[1:]).wait()

    with pytest.raises(KeyError, match="at the end") as caught:
        await workers[0].call(hop, "worker1", "worker2")
    assert all(f"on worker worker{index}" in str(caught.value.__cause__) for index in range(3))


@pytest.mark.parametrize(
    ("arguments", "error", "text", "maybe_ran"),
    [
        (("missing",), aiorpc.NotFound, "no name 'missing'", False),
        (("",), aiorpc.NotFound, "cannot be the name", False),
        (("\ud800",), aiorpc.NotFound, "cannot be the name", False),
        ((echo, {"a": [threading.Lock()]}), aiorpc.SerializationError, r"args\[0\]\['a'\]\[0\]", False),
        ((echo, BreaksOnArrival()), aiorpc.SerializationError, "on arrival", False),
        ((threading.Lock,), aiorpc.SerializationError, "result", True),
        ((BreaksOnArrival,), aiorpc.SerializationError, "on arrival", True),
    ],
)
async def test_a_bad_call_fails_alone_and_says_whether_it_ran(workers, arguments, error, text, maybe_ran):
    before, bad, after = workers[0].call(echo, 1), workers[0].call(*arguments), workers[0].call(echo, 2)
    with pytest.raises(error, match=text) as caught:
        await bad
    assert caught.value.maybe_ran is maybe_ran
    assert [await before, await after] == [1, 2]


async def test_a_mistake_in_the_program_raises_at_once(workers):
    client = workers[0]
    for mistake in (lambda: client.call(3), lambda: client.remote(None), lambda: client.ref(int)):
        with pytest.raises(TypeError):
            mistake()
    for timeout, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="timeout"):
            client.with_options(timeout=timeout)
    with pytest.raises(aiorpc.SerializationError, match=r"current\(\).peers"):
        await client.call(echo, client)
    with pytest.raises(RuntimeError, match="inside a handler"):
        aiorpc.current()


def reraise_nested(*_):
    nested = aiorpc.current().peers["worker1"].call(fail, KeyError())
    nested.wait()


async def reraise_nested_later(*_):
    nested = aiorpc.current().peers["worker1"].call(fail, KeyError())
    await nested


async def return_unsendable(*args):
    return args, threading.Lock()


FAILING_CALLS = {
    "unknown name": lambda client, ref: client.call("missing", ref),
    "handler raises": lambda client, ref: client.call(lambda ref: 1 / 0, ref),
    "nested call raises": lambda client, ref: client.call(reraise_nested, ref),
    "awaited call raises": lambda client, ref: client.call(reraise_nested_later, ref),
    "unsendable argument": lambda client, ref: client.call(echo, (ref, threading.Lock())),
    "unreadable argument": lambda client, ref: client.call(echo, (ref, BreaksOnArrival())),
    "unsendable result": lambda client, ref: client.call(lambda ref: (ref, threading.Lock()), ref),
    "unsendable async result": lambda client, ref: client.call(return_unsendable, ref),
    "unreadable result": lambda client, ref: client.call(lambda ref: (ref, BreaksOnArrival()), ref),
    "failed by_value": lambda client, ref: client.call(echo, (ref, ref.remote("missing").by_value())),
    "failed creation": lambda client, ref: client.remote(lambda ref: 1 / 0, ref).to_here(),
    "timeout": lambda client, ref: client.with_options(timeout=0.02).call(asyncio.sleep, 1000, ref),
    "timeout at once": lambda client, ref: client.with_options(timeout=0).call(echo, ref),
}


@pytest.mark.parametrize("kind", FAILING_CALLS)
async def test_a_failed_call_keeps_nothing_alive(workers, kind):
    async def attempt(ref):
        with contextlib.suppress(Exception):
            await FAILING_CALLS[kind](workers[0], ref)
            pytest.fail("the call succeeded")

    async with without_collector(*workers):
        value = torch.ones(1)
        alive = weakref.ref(value)
        await attempt(workers[2].remote(echo, RRef(value)))
        del value
        await eventually(lambda: alive() is None, timeout=10)


async def test_an_idle_connection_keeps_neither_arguments_nor_results(workers):
    async with without_collector():
        argument = torch.ones(1 << 18)
        values = [argument, await workers[0].call(echo, aiorpc.borrow(argument))]
        alive = [weakref.ref(value) for value in values]
        del argument, values
        await eventually(lambda: not any(each() is not None for each in alive), timeout=10)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:99999", "", "::1:7070"])
def test_a_bad_address_raises_at_once(address):
    with pytest.raises(ValueError, match="port"):
        aiorpc.connect(address)


async def test_nobody_at_the_address_is_a_disconnection_that_names_it():
    address = f"127.0.0.1:{free_port()}"
    for connect_timeout in (None, 0.05):
        with pytest.raises(aiorpc.Disconnected, match=address) as caught:
            await aiorpc.connect(address, connect_timeout=connect_timeout)
        assert not caught.value.maybe_ran


async def test_with_a_connect_timeout_it_waits_for_the_worker_to_appear():
    async def call():
        async with client_of(address, connect_timeout=60) as client:
            return await client.call(os.getpid)

    address = f"127.0.0.1:{free_port()}"
    calling = asyncio.create_task(call())
    with pytest.raises(aiorpc.Disconnected):
        await aiorpc.connect(address)
    async with aiorpc.serve(None, address, token=TOKEN, allow_code=True):
        assert await calling == os.getpid()


@pytest.mark.parametrize(("token", "text"), [("wrong", "token is wrong"), ("", "needs a token")])
async def test_a_wrong_token_is_refused(workers, token, text):
    with pytest.raises(aiorpc.Unauthorized, match=text):
        await aiorpc.connect(workers[0].address, token=token)


async def test_closing_ends_every_call_and_can_be_repeated(workers):
    async def wait_for_ever():
        raise_flag("started")
        await asyncio.Event().wait()

    client = await client_of(workers[0].address)
    call, ref = client.call(wait_for_ever), client.remote(int)
    await workers[0].call(wait_for_flag, "started")
    await asyncio.gather(client.close(), client.with_options(timeout=1).close())
    await client.close()
    errors = await asyncio.gather(call, client.call(int), ref.to_here(), return_exceptions=True)
    assert [(type(error), error.maybe_ran) for error in errors] == [
        (aiorpc.Disconnected, True),
        (aiorpc.Disconnected, False),
        (aiorpc.RefLost, False),
    ]
    await stat_reaches(workers[0], "calls_in_flight", 0)


async def test_calls_that_race_a_close_each_end_and_those_that_never_ran_say_so():
    service, ran = aiorpc.Service(), collections.Counter()
    service.expose(lambda index: ran.update([index]), name="count")
    async with in_process(service) as (server, client):

        def call_until_refused():
            calls = []
            while not (calls and calls[-1].done() and calls[-1].exception()) and len(calls) < 3000:
                calls.append(client.call("count", len(calls)))
            return calls

        calling = asyncio.create_task(asyncio.to_thread(call_until_refused))
        await eventually(lambda: ran)
        await server.close(grace=0)
        outcomes = await asyncio.gather(*await calling, return_exceptions=True)
    for index, outcome in enumerate(outcomes):
        assert outcome is None or type(outcome) is aiorpc.Disconnected
        assert ran[index] in ({1} if outcome is None else {0, 1} if outcome.maybe_ran else {0})


async def test_past_the_workers_window_calls_wait_their_turn():
    async with in_process(limits=aiorpc.Limits(max_calls_in_flight=2)) as (_, client):
        assert await asyncio.gather(*(client.call(echo, index) for index in range(20))) == list(range(20))
        held = [client.call(asyncio.sleep, 1000) for _ in range(2)]
        with pytest.raises(aiorpc.DeadlineExceeded) as caught:
            await client.with_options(timeout=0.02).call(sys.exit)
        assert not caught.value.maybe_ran
        held[0].cancel()
        assert await client.call(echo, 1) == 1
        held[1].cancel()
