"""Rare orders of events, each brought about on purpose."""

import asyncio
import contextlib
import gc

import pytest
import torch

import aiorpc
from aiorpc.autograd import passes
from aiorpc.protocol.owned import new_id
from tests.runtime.handlers import client_through
from tests.runtime.proxy import Proxy
from tests.support import TOKEN, eventually, stat_reaches


@pytest.fixture
async def no_collector(workers):
    gc.disable()
    await asyncio.gather(*(worker.call(gc.disable) for worker in workers))
    yield
    gc.enable()
    await asyncio.gather(*(worker.call(gc.enable) for worker in workers))


def fail(*_):
    raise ValueError("on purpose")


def fail_in_backward(x):
    y = x * 2
    y.grad_fn.register_hook(fail)
    return y


async def test_a_failure_that_coincides_with_its_waiters_cancellation_is_not_logged(logged_errors):
    async def wait_for(future):
        await future

    future = aiorpc.Future()
    task = asyncio.create_task(wait_for(future))
    await asyncio.sleep(0)
    future.set_exception(aiorpc.DeadlineExceeded())
    task.cancel()
    await asyncio.wait([task])
    del future, task
    gc.collect()
    assert not logged_errors


async def test_a_failed_fetch_of_an_argument_keeps_no_ref(workers, no_collector):
    a, b, _ = workers
    with contextlib.suppress(ValueError):
        await b.call(id, a.remote(fail).by_value())
        pytest.fail("the creation's error did not arrive")
    await stat_reaches(a, "rrefs", 0)


async def test_a_failed_backward_keeps_no_graph(workers, no_collector):
    a, b, _ = workers
    y = await b.call(fail_in_backward, await a.call(torch.tanh, torch.ones((), requires_grad=True)))
    with contextlib.suppress(ValueError):
        await aiorpc.backward(y)
        pytest.fail("the hook's error did not arrive")
    del y
    await stat_reaches(a, "graphs", 0)


async def test_backward_reports_a_loss_that_took_only_the_reply_to_a_creation(workers, no_resuming):
    a, b, _ = workers
    patient = aiorpc.Limits(peer_timeout=99)
    async with Proxy(a.address) as proxy, client_through(proxy, limits=patient) as producer:
        proxy.to_client.open.clear()
        hidden = producer.remote(torch.tanh, torch.ones(3, requires_grad=True))
        await stat_reaches(a, "rrefs", 1)
        loss = await b.call(torch.sum, hidden.by_value())
        fetch = hidden.to_here()
        await proxy.cut()
        with pytest.raises(aiorpc.RefLost):
            await fetch
        with pytest.raises(aiorpc.RefLost, match="backward cannot reach"):
            await aiorpc.backward(loss)


def count_passes():
    return len(passes.runs)


async def test_backward_reports_a_loss_that_took_a_consumers_gradient_before_the_producer_had_it(workers):
    a, b, _ = workers
    loop = asyncio.get_running_loop()
    async with aiorpc.connect(b.address, token=TOKEN, allow_code=True) as consumer:

        async def is_forgotten():
            return not await a.call(count_passes)

        async def lose_consumer():
            await consumer.close()
            await eventually(is_forgotten)

        hidden = a.remote(torch.tanh, torch.ones(3, requires_grad=True))
        loss = await consumer.call(torch.sum, hidden.by_value())
        # The token's gradient passes after the consumer's backward and before the producer's.
        token = hidden.__handle__.token.tensor()
        token.register_hook(lambda _: asyncio.run_coroutine_threadsafe(lose_consumer(), loop).result())
        with pytest.raises(aiorpc.RemoteError, match=r"RefLost.*a connection was lost"):
            await aiorpc.backward(loss)


async def test_a_hold_that_is_dropped_while_dialling_is_not_released_ahead_of_the_hello(workers, no_resuming):
    async with Proxy(workers[0].address) as proxy, client_through(proxy) as client:
        await proxy.cut()
        await eventually(lambda: client._dialer.latest.closed)
        call = client.call(abs, -1)
        client._dialer.latest.refs.new_ref(new_id())
        assert await call == 1
