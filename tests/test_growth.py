"""A loop that never waits, or that fails again and again, is refused or stays level."""

import asyncio
import contextlib
import gc
import logging
import threading

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc import Limits, Overloaded
from aiorpc.autograd import contexts, roots
from aiorpc.concurrency.future import end_of
from aiorpc.nn import Recovery, RemoteModule
from aiorpc.nn.recovery import recovery as recovery_module
from aiorpc.optim import DistributedOptimizer
from aiorpc.order import fence
from aiorpc.scripting import kept_code
from tests.support import PATIENCE, TOKEN, eventually

OPEN = {"token": TOKEN, "allow_code": True}


@contextlib.asynccontextmanager
async def behind_a_pass(limits):
    """Gives a module whose calls wait for a step, which waits for a backward pass."""
    released = threading.Event()
    async with (
        aiorpc.serve(None, **OPEN) as server,
        aiorpc.connect(server.address, limits=limits, **OPEN) as client,
    ):
        module = await RemoteModule.create(client, nn.Linear, (1, 1))
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, [module], lr=0.1)
        loss = (await module(torch.ones(1))).sum()
        loss.register_hook(lambda _: released.wait(PATIENCE) and None)
        aiorpc.backward(loss)
        stepped = optimizer.step()
        try:
            with torch.no_grad():
                yield module, released.set
        finally:
            released.set()
            await stepped


async def test_calls_that_wait_for_a_step_count_as_held_back():
    async with behind_a_pass(Limits(max_calls_in_flight=1)) as (module, release):
        for _ in range(40):
            module(torch.ones(1)).cancel()
        calls = [module(torch.ones(1)) for _ in range(20)]
        for refused in calls[15:]:  # The step is the sixteenth.
            with pytest.raises(Overloaded, match="max_calls_in_flight=1"):
                await refused
        assert not any(each.done() for each in calls[:15])
        release()
        assert len({each.item() for each in await asyncio.gather(*calls[:15])}) == 1


async def test_so_do_their_bytes(monkeypatch):
    monkeypatch.setattr("aiorpc.protocol.sent._LEAST_BACKLOG_BYTES", 0)
    async with behind_a_pass(Limits(max_buffered_bytes=3 << 19)) as (module, release):
        first, second = (module(torch.ones(1 << 18, 1)) for _ in range(2))
        with pytest.raises(Overloaded, match="max_buffered_bytes"):
            await second
        release()
        assert len(await first) == len(await module(torch.ones(1 << 18, 1))) == 1 << 18


async def test_backward_passes_that_nobody_awaits(monkeypatch):
    monkeypatch.setattr(roots, "_MAX_UNDER_WAY", 3)
    x, released = torch.ones((), requires_grad=True), threading.Event()
    x.register_hook(lambda _: released.wait(PATIENCE) and None)
    passes = [aiorpc.backward(x * 1) for _ in range(3)]
    with pytest.raises(Overloaded, match="3 backward passes"):
        aiorpc.backward(x * 1)
    released.set()
    await asyncio.gather(*passes)
    await eventually(lambda: not roots._under_way)
    await aiorpc.backward(x * 1)
    assert x.grad == 4


async def test_failed_passes_of_ended_contexts_are_logged_and_forgotten(monkeypatch):
    monkeypatch.setattr(fence, "_RECENT", 4)
    monkeypatch.setattr(logging.getLogger("aiorpc"), "error", lambda *_, **__: logged.append(None))
    logged = []

    async def fail_again_and_again():
        for _ in range(20):
            async with aiorpc.autograd.context():
                await end_of(aiorpc.backward(torch.ones(())))
        return len(fence.unfinished())

    assert await asyncio.create_task(fail_again_and_again()) <= 4
    await eventually(lambda: gc.collect() is None or len(logged) == 20)


def test_a_leaf_remembers_no_ended_contexts():
    x = torch.ones((), requires_grad=True)
    for _ in range(5):
        with aiorpc.autograd.context():
            (x * 1).backward()
    assert len(contexts._filled_in[x]) == 2
    contexts.has_lost_pass.set(False)


async def test_steps_of_a_recovery_that_nobody_awaits(workers, monkeypatch):
    monkeypatch.setattr(recovery_module, "_MAX_WAITING", 3)
    released = asyncio.Event()
    async with Recovery(await RemoteModule.create(workers[0], nn.Identity)) as recovery:
        steps = [recovery.step(released.wait) for _ in range(3)]
        with pytest.raises(Overloaded, match="3 steps"):
            recovery.step(released.wait)
        released.set()
        assert await asyncio.gather(*steps) == [True] * 3
        assert await recovery.step(released.wait)


async def test_snapshots_that_fail_leave_nothing_on_the_worker(workers):
    class Breaking:
        is_broken = False

        def state_dict(self):
            return {"history": torch.ones(1, requires_grad=True) * 1 if self.is_broken else None}

        def load_state_dict(self, _state):
            pass

    module, breaking = await RemoteModule.create(workers[0], nn.Linear, (1, 1)), Breaking()
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [module], lr=0.1)

    async def step():
        await aiorpc.backward(await module(torch.ones(1)))
        await optimizer.step()
        breaking.is_broken = True

    async with Recovery(module, optimizer, breaking, every=1) as recovery:
        vault = recovery._driver._ring.workers[0].vault
        before = await vault.call(lambda each: len(each._tensors))
        for _ in range(3):
            with pytest.raises(RuntimeError, match="deepcopy"):
                await recovery.step(step)
        assert await vault.call(lambda each: len(each._tensors)) == before


async def test_a_ref_follows_classes_that_only_its_value_still_has_up_to_a_limit(workers, monkeypatch):
    settings = {"value": 1}

    def make():
        class Passing:
            def value(self):
                return settings["value"]

        return Passing()

    shelf = workers[0].remote(list)
    await shelf.call("append", make())
    gc.collect()
    settings["value"] = 2
    assert await shelf.call(lambda items: items[0].value()) == 2

    monkeypatch.setattr(kept_code, "_MAX_HELD", 5)
    with pytest.raises(aiorpc.LimitExceeded, match="define them once"):
        for _ in range(6):
            await shelf.call("append", make())
