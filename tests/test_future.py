import asyncio
import concurrent.futures
import contextvars
import threading
import weakref

import pytest
import torch

from aiorpc import Future
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import failed, finished, run_on
from tests.runtime.handlers import without_collector
from tests.support import PATIENCE, eventually


def later(finish, *args):
    """Finishes a future from another thread, once the test has begun to wait."""
    loop = asyncio.get_running_loop()
    loop.call_soon(loop.run_in_executor, None, finish, *args)


async def wait_for(future):
    return await future


async def test_a_result_can_be_read_again_and_again():
    future = Future()
    assert asyncio.isfuture(future) and not future.done()
    with pytest.raises(asyncio.InvalidStateError, match="await it or call wait"):
        future.value()
    later(future.set_result, 1)
    assert [await future, await future, future.wait(), future.value(), future.result()] == [1] * 5
    assert future.exception() is None and not future.cancel()
    with pytest.raises(asyncio.InvalidStateError):
        future.set_result(2)


async def test_raising_a_failure_again_does_not_lengthen_its_traceback():
    future, depths = failed(KeyError("k")), set()
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            await future
        depths.add(len(caught.traceback))
    assert len(depths) == 1


@pytest.mark.parametrize("bad", [StopIteration(), ValueError, "text"])
def test_only_an_exception_that_can_be_raised_fails_a_future(bad):
    with pytest.raises(TypeError):
        Future().set_exception(bad)


async def test_asyncios_combinators_take_it():
    one, two, never = Future(), Future(), Future()
    later(one.set_result, 1)
    done, pending = await asyncio.wait([one, two], return_when=asyncio.FIRST_COMPLETED)
    assert (done, pending) == ({one}, {two})
    error = KeyError()
    later(two.set_exception, error)
    assert await asyncio.gather(one, two, one, return_exceptions=True) == [1, error, 1]
    assert await asyncio.wait_for(one, PATIENCE) == 1
    assert await next(iter(asyncio.as_completed([never, one]))) == 1
    assert asyncio.ensure_future(never) is never


async def test_a_gather_reports_a_cancelled_future_among_its_outcomes():
    cancelled = Future()
    later(cancelled.cancel, "not needed")
    gathered = asyncio.gather(cancelled, finished(1), return_exceptions=True)
    error, result = await asyncio.wait_for(gathered, 10)
    assert (type(error), error.args, result) == (asyncio.CancelledError, ("not needed",), 1)


async def test_wait_for_cancels_it_unless_it_is_shielded():
    future = Future()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.shield(future), 0.001)
    assert not future.done()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(future, 0.001)
    assert future.cancelled()
    future.set_result("too late, and no error")


async def test_cancelling_a_task_or_a_gather_cancels_what_it_awaits():
    futures = [Future() for _ in range(3)]
    waiters = [asyncio.create_task(wait_for(futures[0])), asyncio.gather(*futures[1:])]
    await asyncio.sleep(0)
    for waiter in waiters:
        waiter.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter
    assert all(future.cancelled() for future in futures)


def test_a_wait_that_times_out_does_not_cancel():
    future = Future()
    for timeout in (0, 0.001, -1):
        with pytest.raises(TimeoutError):
            future.wait(timeout)
    future.set_result(1)
    assert future.wait(0) == 1


async def test_blocking_its_own_loop_raises_and_names_the_awaitable_form():
    with pytest.raises(RuntimeError, match="`await future`"):
        Future(loops.nearest()).wait()


def test_many_loops_and_threads_wait_for_one_future():
    future, ready = Future(), threading.Barrier(5)

    async def on_a_loop():
        called_on = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: called_on.set_result(threading.get_ident()))
        ready.wait()
        (result,) = await asyncio.gather(future)
        # The future is done before the finishing thread has scheduled its callbacks, so this one may be late.
        assert await asyncio.wait_for(called_on, PATIENCE) == threading.get_ident()
        return result

    def on_a_thread():
        ready.wait()
        return future.wait()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(run, on_a_loop()) for run in (asyncio.run, loops.run)]
        waiters += [pool.submit(on_a_thread) for _ in range(2)]
        ready.wait()
        future.set_result(7)
        assert [waiter.result(PATIENCE) for waiter in waiters] == [7] * 4


def test_it_can_be_finished_after_a_waiters_loop_has_closed():
    async def listen():
        future.add_done_callback(print)

    future = Future()
    asyncio.run(listen())
    future.set_result(1)
    assert future.wait() == 1


async def test_a_removed_callback_is_not_called():
    future, called = Future(), []
    future.add_done_callback(called.append)
    assert future.remove_done_callback(called.append) == 1
    future.set_result(1)
    await asyncio.sleep(0)
    assert not called


async def test_then_gets_the_finished_future_failed_or_not():
    assert await finished(1).then(lambda f: f.value() + 1).then(lambda f: f.value() * 3) == 6
    assert await failed(KeyError("k")).then(lambda f: type(f.exception())) is KeyError
    with pytest.raises(KeyError):
        await failed(KeyError("k")).then(Future.value).then(Future.value)
    with pytest.raises(ZeroDivisionError):
        await finished(0).then(lambda f: 1 / f.value())
    with pytest.raises(RuntimeError, match="StopIteration"):
        await finished(iter(())).then(lambda f: next(f.value()))
    with pytest.raises(TypeError, match="callable"):
        finished(0).then(3)


async def test_then_awaits_coroutines_and_futures():
    async def add_one(future):
        await asyncio.sleep(0)
        return future.value() + 1

    inner, native = Future(), asyncio.get_running_loop().create_future()
    chains = [finished(1).then(fn) for fn in (add_one, lambda _: inner, lambda _: native)]
    later(inner.set_result, 3)
    native.set_result(4)
    assert await asyncio.gather(*chains) == [2, 3, 4]


async def test_then_refuses_to_wait_for_itself():
    chained = finished(1).then(lambda _: chained)
    with pytest.raises(RuntimeError, match="waits for it"):
        await chained


async def test_then_runs_on_the_futures_loop_with_the_callers_context_and_modes():
    variable = contextvars.ContextVar("variable")

    def look(_):
        return threading.current_thread().name, variable.get(), torch.is_grad_enabled()

    future = Future(loops.background())
    variable.set("set")
    with torch.no_grad():
        chained = future.then(look)
    future.set_result(None)
    assert await chained == ("aiorpc-loop", "set", False)
    assert await future.then(look) == ("aiorpc-loop", "set", True)


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_long_chain_does_not_recurse(cancel):
    first = last = Future()
    for _ in range(3000):
        last = last.then(lambda f: f.value() + 1)
    if cancel:
        last.cancel()
        await eventually(first.cancelled)
    else:
        first.set_result(0)
        assert await last == 3000


async def test_cancelling_a_continuation_spares_a_source_that_others_wait_for():
    source = Future()
    one, other = source.then(Future.value), source.then(Future.value)
    one.cancel()
    assert not source.done()
    other.cancel()
    assert source.cancelled()


async def test_a_continuation_that_follows_a_future_counts_as_waiting_for_it():
    inner = Future()
    following = finished(0).then(lambda _: inner)
    await asyncio.sleep(0)
    inner.then(Future.value).cancel()
    assert not inner.done()
    following.cancel()
    assert inner.cancelled()


async def test_cancelling_a_continuation_cancels_what_it_has_started():
    inner, started = Future(), asyncio.Event()

    async def wait(_):
        started.set()
        await inner

    chained = finished(0).then(wait)
    await started.wait()
    chained.cancel()
    await eventually(inner.cancelled)


async def raise_key_error(*_):
    raise KeyError("unheard")


@pytest.mark.parametrize(
    "start",
    [
        lambda: failed(KeyError("unheard")),
        lambda: failed(KeyError("unheard")).then(lambda _: "never looked"),
        lambda: failed(KeyError("unheard")).then(lambda f: f.value()),
        lambda: finished({}).then(lambda f: f.value()["unheard"]),
        lambda: finished(0).then(raise_key_error),
        lambda: finished(0).then(lambda _: failed(KeyError("unheard"))),
        lambda: run_on(loops.nearest(), raise_key_error),
    ],
)
async def test_a_failure_that_nobody_looks_at_is_logged_once_and_at_once(start, logged_errors):
    async with without_collector():
        start()
        await eventually(lambda: logged_errors, timeout=5)
    assert "unheard" in logged_errors.pop()


async def test_a_failure_passed_down_a_chain_does_not_keep_its_catchers_values():
    async def catch(value):
        try:
            await failed(KeyError()).then(lambda f: f.value()).then(lambda f: f.value())
        except KeyError:
            return weakref.ref(value)

    async with without_collector():
        alive = await catch(torch.ones(1))
        await eventually(lambda: alive() is None, timeout=5)
