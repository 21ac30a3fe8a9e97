"""Grad mode and autocast belong to a call, although torch keeps them for each thread."""

import asyncio
import contextlib

import pytest
import torch

import aiorpc
from tests.runtime.handlers import in_process
from tests.support import TOKEN

DEFAULT = (True, False, None)


def modes():
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


async def modes_at_each_step():
    seen = {modes()}
    for _ in range(5):
        await asyncio.sleep(0)
        seen.add(modes())
    return seen


async def test_a_call_takes_the_modes_that_it_was_made_under(workers):
    contexts = {
        DEFAULT: contextlib.nullcontext,
        (False, False, None): torch.no_grad,
        (True, False, torch.bfloat16): lambda: torch.autocast("cpu"),
        (True, False, torch.float16): lambda: torch.autocast("cpu", torch.float16),
    }
    calls = {}
    for expected, context in contexts.items():
        with context():
            calls[expected] = workers[0].call(modes), workers[0].call(modes_at_each_step)
    for expected, (plain, coroutine) in calls.items():
        assert (await plain, await coroutine) == (expected, {expected})


async def test_the_grad_option_overrides_the_thread(workers):
    assert not await workers[0].with_options(grad=False).call(torch.is_grad_enabled)
    with torch.no_grad():
        call = workers[0].with_options(grad=True).call(torch.is_grad_enabled)
    assert await call


async def test_nested_calls_inherit_the_modes(workers):
    async def nested():
        await asyncio.sleep(0)
        return await aiorpc.current().peers["worker1"].call(modes)

    with torch.no_grad(), torch.autocast("cpu"):
        call = workers[0].call(nested)
    assert await call == (False, False, torch.bfloat16)


@pytest.mark.parametrize(
    ("context", "inside"),
    [
        (torch.no_grad, (False, False, None)),
        (torch.inference_mode, (False, True, None)),
        (lambda: torch.autocast("cpu"), (True, False, torch.bfloat16)),
    ],
)
async def test_a_block_around_an_await_in_a_handler_affects_only_that_handler(context, inside):
    service, entered, leave = aiorpc.Service(), asyncio.Queue(), [asyncio.Event(), asyncio.Event()]

    @service.expose(grad=True)
    async def in_a_block(index):
        with context():
            entered.put_nowait(index)
            await leave[index].wait()
            within = modes(), (torch.ones(1, 1) @ torch.ones(1, 1)).is_inference()
        await asyncio.sleep(0)
        return within, modes()

    async with in_process(service) as (_, client):
        calls = [client.call("in_a_block", index) for index in range(2)]
        await entered.get(), await entered.get()
        assert modes() == DEFAULT and not torch.ones(1).is_inference()
        assert await client.call(modes_at_each_step) == {DEFAULT}
        for index, call in enumerate(calls):  # In the order of entry, which a stack of guards gets wrong.
            leave[index].set()
            assert await call == ((inside, inside[1]), DEFAULT)
        assert modes() == DEFAULT


async def test_one_calls_modes_are_not_left_for_the_next():
    def default_dtype():
        with torch.autocast("cpu"):
            return torch.get_autocast_dtype("cpu")

    async with in_process(threads=1) as (_, client):
        with torch.autocast("cpu", torch.float16):
            calls = [client.call(modes), client.call(modes_at_each_step)]
        await asyncio.gather(*calls, client.call(lambda: torch.set_grad_enabled(False) and None))
        assert await client.call(modes) == DEFAULT
        assert await client.call(default_dtype) == default_dtype() == torch.bfloat16


BLOCKS = {
    "no_grad": (torch.no_grad, (False, False, None)),
    "inference_mode": (torch.inference_mode, (False, True, None)),
    "autocast": (lambda: torch.autocast("cpu", torch.float16), (True, False, torch.float16)),
}
each_block = pytest.mark.parametrize(("block", "inside"), BLOCKS.values(), ids=BLOCKS)


async def on_a_new_loop(run, main):
    def run_and_check():
        run(main())
        assert modes() == DEFAULT

    await asyncio.to_thread(run_and_check)


@each_block
@pytest.mark.parametrize("run", [aiorpc.run, asyncio.run])
async def test_blocks_that_overlap_around_futures_stay_in_their_tasks(run, block, inside):
    async def evaluate(future):
        with block():
            await future
            within = modes()
        return within, modes()

    async def main():
        futures = [aiorpc.Future(), aiorpc.Future()]
        tasks = [asyncio.create_task(evaluate(each)) for each in futures]
        await asyncio.sleep(0)
        for future, task in zip(futures, tasks, strict=True):
            assert modes() == DEFAULT
            future.set_result(None)
            assert await task == (inside, DEFAULT)

    await on_a_new_loop(run, main)


@each_block
@pytest.mark.parametrize("run", [aiorpc.run, asyncio.run])
async def test_children_have_the_modes_of_the_block_that_starts_them(run, block, inside):
    async def child():
        asyncio.get_running_loop().call_soon((future := aiorpc.Future()).set_result, None)
        await future
        return await modes_at_each_step()

    async def main():
        with block():
            assert await asyncio.gather(child(), child()) == [{inside}] * 2
            assert modes() == inside

    await on_a_new_loop(run, main)


@each_block
async def test_any_await_is_safe_on_our_own_loops(workers, block, inside):
    async def main():
        other = asyncio.create_task(modes_at_each_step())
        with block():
            waiting = asyncio.create_task(asyncio.Event().wait())
            assert await asyncio.gather(modes_at_each_step(), other) == [{inside}, {DEFAULT}]
            waiting.cancel()
            await asyncio.wait([waiting])
        assert await modes_at_each_step() == {DEFAULT}

    await on_a_new_loop(aiorpc.run, main)
    await workers[0].call(main)


@each_block
async def test_a_task_trains_while_an_older_one_sleeps_in_a_block(workers, block, inside):
    async def train(client):
        x = torch.ones(2, requires_grad=True)
        y, constant = await client.call(lambda x: (x * 3, torch.ones(2)), x)
        await aiorpc.backward((y * constant).sum())
        return x.grad.tolist()

    async def main():
        async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
            training = asyncio.create_task(train(client))
            with block():
                assert await training == [3, 3]
                assert modes() == inside

    await on_a_new_loop(asyncio.run, main)


async def test_a_task_that_waits_in_autocast_leaves_no_stale_casts_to_others():
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)

    async def wait(event):
        with torch.autocast("cpu", enabled=False):
            await event.wait()

    async def main():
        waiting = asyncio.create_task(wait(event := asyncio.Event()))
        await asyncio.sleep(0)
        for weight in (1, 2):
            torch.nn.init.constant_(layer.weight, weight)
            with torch.autocast("cpu"):
                assert layer(x).item() == weight
        event.set()
        await waiting

    await on_a_new_loop(aiorpc.run, main)


async def test_another_loop_keeps_its_task_factory_and_what_a_task_switches_for_good():
    made = []

    def factory(loop, coro, **options):
        made.append(coro.__name__)
        return asyncio.Task(coro, loop=loop, **options)

    async def cell():
        torch.set_grad_enabled(False)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        async with aiorpc.serve(aiorpc.Service()):
            await asyncio.create_task(cell())
            assert "cell" in made and not torch.is_grad_enabled()
            torch.set_grad_enabled(True)

    await on_a_new_loop(asyncio.run, main)
