"""Grad mode and autocast belong to a call, although torch keeps them for each thread."""

import asyncio
import contextlib

import pytest
import torch

import aiorpc
from tests.runtime.handlers import in_process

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
