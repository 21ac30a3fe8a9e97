import asyncio
import threading

import pytest

import aiorpc
from aiorpc.concurrency.opening import Lifetime, Opening
from tests.support import eventually


class Resource:
    def __init__(self, log, error=None):
        async def shut_down():
            await asyncio.sleep(0)
            log.append("closed")
            if error:
                raise error

        log.append(threading.current_thread().name)
        self.close = Lifetime(shut_down).close


def opening(log, error=None):
    async def open_resource():
        await asyncio.sleep(0)
        return Resource(log, error)

    return Opening(open_resource)


async def test_the_async_forms_open_on_the_running_loop():
    log = []
    async with opening(log):
        pass
    await (await opening(log)).close()
    assert log == ["MainThread", "closed"] * 2


async def test_the_plain_forms_open_on_the_background_loop_even_under_a_running_one():
    log = []
    with opening(log):
        pass
    opening(log).wait().close().wait()
    assert log == ["aiorpc-loop", "closed"] * 2


async def test_one_opening_may_be_entered_twice():
    log = []
    twice = opening(log)
    async with twice as outer, twice as inner:
        assert outer is not inner
    assert log.count("closed") == 2


async def test_closing_happens_once_whoever_asks_and_whoever_gives_up():
    log = []
    resource = await opening(log)
    resource.close().cancel()
    await asyncio.gather(resource.close(), asyncio.to_thread(lambda: resource.close().wait()))
    await resource.close()
    assert log.count("closed") == 1


async def test_an_error_in_closing_reaches_the_caller():
    with pytest.raises(KeyError):
        async with opening([], KeyError()):
            pass


@pytest.mark.parametrize("steps", range(1, 6))
async def test_cancelling_at_any_step_leaves_nothing_open(steps):
    async def use():
        async with opening(log):
            await asyncio.Event().wait()

    log = []
    task = asyncio.create_task(use())
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await eventually(lambda: log in ([], ["MainThread", "closed"]), timeout=5)


def test_the_end_of_its_loop_closes_it():
    async def open_and_forget():
        return await opening(log)

    log = []
    resource = asyncio.run(open_and_forget())
    assert log[-1] == "closed"
    resource.close().wait()


def test_using_it_unopened_says_how_to_open_it():
    with pytest.raises(AttributeError, match="not open yet, so it has no 'call': use `async with`"):
        aiorpc.connect("127.0.0.1:7070").call("embed")
