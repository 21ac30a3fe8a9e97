import asyncio
import contextvars
import threading

import pytest

import aiorpc
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import run_on
from tests.support import PATIENCE, eventually


def test_run_uses_uvloop():
    pytest.importorskip("uvloop")

    async def loop_module():
        return type(asyncio.get_running_loop()).__module__

    assert aiorpc.run(loop_module()) == "uvloop"


async def test_posts_from_many_threads_run_on_the_loop_in_each_threads_order():
    home, seen = loops.nearest(), []

    def post_all(sender):
        for index in range(2000):
            home.post(lambda *item: seen.append((*item, threading.get_ident())), sender, index)

    await asyncio.gather(*(asyncio.to_thread(post_all, sender) for sender in range(3)))
    await eventually(lambda: len(seen) == 6000)
    assert {thread for *_, thread in seen} == {threading.get_ident()}
    for sender in range(3):
        assert [index for each, index, _ in seen if each == sender] == list(range(2000))


async def test_posted_work_never_runs_inside_other_posted_work():
    home, order = loops.nearest(), []
    home.post(lambda: (home.post(order.append, "inner"), order.append("outer")))
    await eventually(lambda: len(order) == 2)
    assert order == ["outer", "inner"]


async def test_a_post_that_raises_is_logged_and_stops_no_other(logged_errors):
    home, order = loops.nearest(), []
    home.post(lambda: (home.post(order.append, "next"), 1 / 0))
    await eventually(lambda: order == ["next"])
    assert "ZeroDivisionError" in logged_errors.pop()


async def test_another_threads_post_does_not_see_the_context_of_whoever_runs_next():
    home, variable, seen = loops.nearest(), contextvars.ContextVar("variable", default="unset"), []
    thread = threading.Thread(target=home.post, args=(lambda: seen.append(variable.get()),))
    thread.start()
    thread.join()
    variable.set("the task's")
    home.post(seen.append, "after")
    assert seen == []  # The poster may be in the middle of changing what the other thread's work uses.
    await eventually(lambda: len(seen) == 2)
    assert seen == ["unset", "after"]


def test_a_loop_may_move_to_another_thread():
    async def nearest():
        return loops.nearest()

    async def thread_name():
        return threading.current_thread().name

    loop = asyncio.new_event_loop()
    home = loop.run_until_complete(nearest())
    thread = threading.Thread(target=loop.run_forever, name="new home")
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(thread_name(), loop).result(PATIENCE)
        assert run_on(home, thread_name).wait(PATIENCE) == "new home"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
