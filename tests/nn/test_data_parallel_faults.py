import asyncio
import contextlib
import gc
import itertools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel
from tests.nn.replicated import (
    assert_same_gradients,
    assert_trains,
    batch,
    failure_of,
    mlp,
    replicate,
    step_both,
)
from tests.support import TOKEN, eventually, stat_reaches

is_training = threading.Event()
kept_for_good = []


class Tripwire(nn.Module):
    """Does what it has been armed with, once, in forward or in backward."""

    armed = (None, None)

    def forward(self, x):
        self.trip("forward")
        if x.requires_grad:
            x.register_hook(lambda _: self.trip("backward"))
        return x

    def trip(self, now):
        when, action = self.armed
        if when == now:
            del self.armed
            action()


def wired():
    """The other replicas are inside a collective when the wire trips, whichever way the pass goes."""
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Tripwire(), nn.BatchNorm1d(4), nn.Linear(4, 2))


def arm(model, when, action):
    model[2].armed = when, action


def complain():
    raise ValueError("bad sample")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


async def step(group):
    await aiorpc.backward((await group(batch(7))).sum())


def take_steps(ddp, rank, world_size, counts=None):
    for _ in itertools.count() if counts is None else range(counts[rank]):
        ddp(batch(3)).sum().backward()


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("how", [step, lambda group: group.run(take_steps)], ids=["scattered", "run"])
async def test_a_replica_that_raises_fails_the_step_and_the_group_goes_on(workers, when, how):
    group, oracle = await replicate(workers, wired(), sync_batchnorm=True)
    await assert_trains(group, oracle, batch(7))
    await group.replicas[1].ref.call(arm, when, complain)
    error = await failure_of(how(group), ValueError, "replica 1 on worker1: bad sample")
    assert "in complain" in error.__cause__.remote_traceback
    await assert_trains(group, oracle, batch(7))


async def test_a_failure_needs_no_garbage_collection_to_free_the_replicas(workers):
    async def fail_in_every_way():
        with contextlib.suppress(ValueError):
            await DataParallel.create(workers, complain)
        group, _ = await replicate(workers, wired(), sync_batchnorm=True)
        for when in ("forward", "backward"):
            await group.replicas[1].ref.call(arm, when, complain)
            with contextlib.suppress(ValueError):
                await step(group)
        with contextlib.suppress(RuntimeError):
            await group.load_state_dict({})

    gc.disable()
    try:
        await fail_in_every_way()
        for worker in workers:
            await stat_reaches(worker, "rrefs", 0)
    finally:
        gc.enable()


async def test_a_failed_forward_loses_no_accumulated_gradients(workers):
    group, oracle = await replicate(workers, mlp())
    with group.no_sync():
        await step_both(group, oracle, batch(5))
    await failure_of(group(batch(5, 3)), RuntimeError, "replica . on worker.: .*mat1 and mat2")
    await step_both(group, oracle, batch(5))
    await assert_same_gradients(group, oracle)


@pytest.mark.heavy
async def test_dead_and_frozen_replicas_are_named_and_the_survivors_start_anew(workers):
    async with aiorpc.spawn(2) as doomed:
        survivors = workers[:2]
        for victim, action, when, rank in [
            (doomed[0], die, "forward", 0),
            (doomed[1], freeze, "backward", 2),
        ]:
            pid = (await victim.stats())["pid"]
            clients = [*survivors[:rank], victim, *survivors[rank:]]
            group, oracle = await replicate(clients, wired(), sync_batchnorm=True)
            await assert_trains(group, oracle, batch(7))
            checkpoint = await group.state_dict()
            await group.replicas[rank].ref.call(arm, when, action)
            try:
                for _ in range(2):
                    await failure_of(
                        step(group), aiorpc.Disconnected, f"replica {rank} on {victim.name} is lost"
                    )
                # The survivors' models answer, so no call on them is stuck.
                await asyncio.wait_for(group.replicas[1].state_dict(), 15)
            finally:
                if action is freeze:
                    os.kill(pid, signal.SIGKILL)

            group, _ = await replicate(survivors, wired(), sync_batchnorm=True)
            await group.load_state_dict(checkpoint)
            await assert_trains(group, oracle, batch(7))


async def test_a_replica_that_returns_early_does_not_strand_the_others(workers):
    group, oracle = await replicate(workers, mlp())
    await failure_of(
        group.run(take_steps, [3, 2, 3]), RuntimeError, "worker1 has returned.*same number of steps"
    )
    await assert_trains(group, oracle, batch(5))


async def test_slow_replicas_are_waited_for(workers, monkeypatch):
    def job(ddp, rank, world_size):
        time.sleep(0.2 * (rank == 1))
        take_steps(ddp, rank, world_size, [1, 1, 1])
        # Messages between two replicas are no sign of a stranded collective.
        if rank == 0:
            for peer in (1, 2):
                dist.recv(torch.empty(1), group=ddp.process_group, group_src=peer)
            time.sleep(0.2)
        else:
            dist.send(torch.ones(1), group=ddp.process_group, group_dst=0)
        return rank

    monkeypatch.setattr("aiorpc.nn.data_parallel.lockstep._POLL_SECONDS", 0.01)
    group, _ = await replicate(workers, mlp())
    assert await group.run(job) == [0, 1, 2]


async def test_cancelling_a_job_ends_it_on_every_worker(workers):
    group, oracle = await replicate(workers, mlp())
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(group.run(take_steps), 0.2)
    await assert_trains(group, oracle, batch(5))


def abort_in_mid_message(ddp, rank, world_size, kind):
    group, data = ddp.process_group, torch.full([1 << 25], float(rank))
    if kind == "receive":
        work = group.send([data], 0, 0) if rank else group.recv([data], 1, 0)
    else:
        work = dist.broadcast(data, group_src=1, group=group, async_op=True)
    if rank == 0:
        while not data[0]:
            pass
        group.abort()
    work.get_future().wait() if kind == "future" else work.wait()
    dist.barrier(group)  # Fails too, should the whole message have outrun the abort.


@pytest.mark.heavy
async def test_an_operation_that_gloo_forgets_holds_up_neither_the_group_nor_the_exit():
    async with aiorpc.spawn(2) as workers:
        group, oracle = await replicate(workers, mlp())
        for kind in ("collective", "future", "receive"):
            await failure_of(group.run(abort_in_mid_message, kind), RuntimeError, "abort|clos|reset")
            await asyncio.wait_for(assert_trains(group, oracle, batch(5)), 15)
    assert workers.exit_codes == [0, 0]


def leave_a_collective(ddp, rank, world_size):
    if rank == 0:
        dist.all_reduce(torch.ones(1), group=ddp.process_group, async_op=True)


def leave_a_receive(ddp, rank, world_size):
    if rank == 0:
        with pytest.raises(RuntimeError, match="still pending"):
            dist.irecv(torch.ones(1), group=ddp.process_group, group_src=1).wait(timedelta(milliseconds=1))


def keep_for_good(ddp, rank, world_size):
    kept_for_good.append(ddp)


def gloo_waiters():
    gc.collect()
    return sum(thread.name == "aiorpc-gloo" for thread in threading.enumerate())


async def test_operations_that_a_job_leaves_pending_end_with_the_group_or_the_worker():
    async def none_wait():
        return await workers[0].call(gloo_waiters) == 0

    async with aiorpc.spawn(2) as workers:
        for is_kept in (False, True):
            group, _ = await replicate(workers, mlp())
            await group.run(leave_a_collective)
            await group.run(leave_a_receive)
            if is_kept:
                await group.run(keep_for_good)
            else:
                del group
                await eventually(none_wait)
    assert workers.exit_codes == [0, 0]


def train_for_good(*args):
    is_training.set()
    try:
        take_steps(*args)
    finally:
        is_training.clear()


def running():
    return is_training.is_set()


async def test_a_job_ends_when_its_driver_goes(workers):
    async def all_are(state):
        return [await worker.call(running) for worker in workers] == [state] * 3

    clients = [await aiorpc.connect(worker.address, token=TOKEN) for worker in workers]
    group, _ = await replicate(clients, mlp())
    job = group.run(train_for_good)
    await eventually(lambda: all_are(True))
    await asyncio.gather(*(client.close() for client in clients))
    await failure_of(job, aiorpc.Disconnected, "is lost")
    await eventually(lambda: all_are(False))


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        (complain, "worker1: bad sample"),
        (nn.Tanh, "worker1 has nothing"),
        (wired, r"worker1 has 0.weight .*4, 4"),
    ],
)
async def test_a_factory_that_fails_or_differs_on_one_worker_fails_create(workers, odd_one, message):
    odd_pid = (await workers[1].stats())["pid"]
    creating = DataParallel.create(workers, lambda: odd_one() if os.getpid() == odd_pid else mlp())
    await failure_of(creating, ValueError, message)
