"""Data-parallel training on devices."""

import asyncio
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel
from tests.nn.replicated import assert_trains, batch, failure_of, mlp, replicate
from tests.nn.test_data_parallel_faults import arm, complain, die, step, wired

# NCCL takes one GPU for two if its processes seem to be on different hosts.
TWO_HOSTS = [{"NCCL_HOSTID": host, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} for host in "ab"]


def backend_of(ddp, rank, world_size):
    return ddp.process_group._get_backend_name()


def take_steps_on_the_gpu(ddp, rank, world_size, counts):
    for _ in range(counts[rank]):
        ddp(batch(3).cuda()).sum().backward()


@pytest.mark.parametrize("places", ["two", "shared", "mixed", "alone"])
async def test_replicas_train_as_one_model(workers, device, second, places):
    devices = {"two": [device, second], "shared": [device] * 2, "mixed": [device, "cpu"], "alone": [device]}[
        places
    ]
    oracle = nn.Sequential(mlp(), nn.BatchNorm1d(2))
    creating = DataParallel.create(
        workers[: len(devices)], copy.deepcopy(oracle), devices=devices, sync_batchnorm=True
    )
    await assert_trains(await creating, oracle, batch(7).float())


@pytest.fixture
async def on_nccl(cuda, no_leaks):
    async with aiorpc.spawn(2, env=TWO_HOSTS) as workers:
        group, oracle = await replicate(workers, wired(), devices=[cuda] * 2, sync_batchnorm=True)
        assert await group.run(backend_of) == ["nccl"] * 2
        await assert_trains(group, oracle, batch(7))
        yield workers, group, oracle


@pytest.mark.parametrize("when", ["forward", "backward"])
async def test_nccl_goes_on_after_a_replica_has_raised(on_nccl, when):
    _, group, oracle = on_nccl
    await group.replicas[1].ref.call(arm, when, complain)
    await failure_of(step(group), ValueError, "replica 1 on worker1: bad sample")
    if when == "forward":  # The second batch norm has seen nothing of this batch.
        found = await group.state_dict()
        torch.testing.assert_close(found["3.running_var"], oracle[3].running_var)
    await assert_trains(group, oracle, batch(7))


async def test_nccl_goes_on_after_a_replica_has_returned_early(on_nccl, cuda):
    group, oracle = await replicate(on_nccl[0], mlp(), devices=[cuda] * 2)  # It never waits for the GPU.
    await failure_of(group.run(take_steps_on_the_gpu, [4, 3]), RuntimeError, "worker1 has returned")
    await assert_trains(group, oracle, batch(7))


async def test_nccl_goes_on_after_a_job_is_cancelled(on_nccl):
    _, group, oracle = on_nccl
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(group.run(take_steps_on_the_gpu, [1 << 30] * 2), 0.5)
    await assert_trains(group, oracle, batch(7))


async def test_a_worker_outlives_the_death_of_its_nccl_peer(on_nccl, cuda):
    workers, group, oracle = on_nccl
    checkpoint = await group.state_dict()
    await group.replicas[1].ref.call(arm, "backward", die)
    await failure_of(step(group), aiorpc.Disconnected, "replica 1 on worker1 is lost")
    group, _ = await replicate(workers[:1], wired(), devices=[cuda])
    await group.load_state_dict(checkpoint)
    await assert_trains(group, oracle, batch(7))


async def test_the_default_group_reduces_with_nccl_and_rescues_a_stranded_rank(cuda):
    def total(failing=None):
        if dist.get_rank() == failing:
            complain()
        dist.all_reduce(value := torch.full([1], dist.get_rank() + 1.0, device=cuda))
        return value.item()

    async with aiorpc.spawn(2, env=TWO_HOSTS) as workers:
        for _ in range(2):
            async with aiorpc.process_group(workers, backend="nccl"):
                assert await asyncio.gather(*(each.call(total) for each in workers)) == [3, 3]
                for call in [each.call(total, 1) for each in workers]:
                    await failure_of(call, ValueError, "bad sample")
    assert workers.exit_codes == [0, 0]


async def test_a_timeout_of_nccl_raises_and_leaves_the_worker_running(cuda):
    def total():
        dist.all_reduce(value := torch.ones(1, device=cuda))
        return value.item()

    as_torchrun_sets = [{**each, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} for each in TWO_HOSTS]
    async with aiorpc.spawn(2, env=as_torchrun_sets) as workers:
        async with aiorpc.process_group(workers, devices=[cuda] * 2, backend="nccl", timeout=10):
            assert await asyncio.gather(*(each.call(total) for each in workers)) == [2, 2]
            with pytest.raises(RuntimeError, match=r"(?i)time(d )?out"):
                await workers[0].call(total)
        assert await workers[0].call(abs, -1) == 1
