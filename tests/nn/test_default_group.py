"""`aiorpc.process_group`."""

import asyncio
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import aiorpc
from aiorpc._torch import nccl
from tests.nn.models import batch
from tests.support import TOKEN, eventually, needs_fsdp_on_cpu


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train(module, optimizer, rows=slice(None)):
    for seed in range(2):
        optimizer.zero_grad()
        module(batch(seed)[rows]).square().mean().backward()
        optimizer.step()
    return module


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def whole(module):
    return {key: getattr(value, "full_tensor", value.clone)() for key, value in module.state_dict().items()}


def with_fsdp(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    module, fresh = (fully_shard(model(), mesh=mesh()) for _ in range(2))
    train(module, torch.optim.Adam(module.parameters(), lr=0.1), own_rows())
    dcp.save(module.state_dict(), checkpoint_id=folder)
    dcp.load(fresh.state_dict(), checkpoint_id=folder)
    return whole(fresh)


def with_zero(_folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    module = nn.parallel.DistributedDataParallel(model())
    train(module, ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam, lr=0.1), own_rows())
    return whole(module.module)


def with_tensor_parallelism(_folder):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    module = parallelize_module(model(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return whole(train(module, torch.optim.Adam(module.parameters(), lr=0.1)))


@pytest.mark.parametrize(
    "job", [pytest.param(with_fsdp, marks=needs_fsdp_on_cpu), with_zero, with_tensor_parallelism]
)
async def test_torchs_parallelisms_train_as_one_process(workers, tmp_path, job):
    local = model()
    train(local, torch.optim.Adam(local.parameters(), lr=0.1))
    async with aiorpc.process_group(workers[:2]):
        states = await asyncio.gather(*[worker.call(job, str(tmp_path)) for worker in workers[:2]])
    assert_close(states, [local.state_dict()] * 2, rtol=1e-4, atol=1e-4)


def summed(fails=False, in_subgroup=False):
    group = dist.new_group() if in_subgroup else None
    if fails:
        raise ValueError("this rank failed")
    dist.all_reduce(total := torch.ones(1), group=group)
    return total.item()


async def assert_a_new_group_works(workers):
    async with aiorpc.process_group(workers):
        assert await asyncio.gather(*[each.call(summed) for each in workers]) == [len(workers)] * len(workers)


def test_ranks_are_in_order_and_the_group_ends(plain_workers):
    with aiorpc.process_group(plain_workers[::-1]):
        assert [each.call(dist.get_rank).wait() for each in plain_workers] == [2, 1, 0]
    assert not any(each.call(dist.is_initialized).wait() for each in plain_workers)


@pytest.mark.parametrize("in_subgroup", [False, True])
@pytest.mark.parametrize("in_turn", [False, True])
async def test_a_rank_that_raises_hangs_nobody(workers, in_turn, in_subgroup):
    with pytest.raises(ValueError, match="this rank failed"):
        async with aiorpc.process_group(workers):
            calls = [each.call(summed, at == 2, in_subgroup) for at, each in enumerate(workers)]
            await (calls[0] if in_turn else asyncio.gather(*calls))
    await asyncio.gather(*calls, return_exceptions=True)
    await assert_a_new_group_works(workers)


async def test_an_error_that_leaves_nobody_waiting_keeps_the_group(workers):
    async with aiorpc.process_group(workers):
        with pytest.raises(ValueError, match="this rank failed"):
            await workers[0].call(summed, True)
        assert await asyncio.gather(*[each.call(summed) for each in workers]) == [3, 3, 3]


@pytest.mark.parametrize("rank", [0, 2])
async def test_a_rank_that_dies_is_named(workers, rank):
    async with aiorpc.spawn(1, token=TOKEN) as (doomed,):
        members, pid = workers[:2], await doomed.call(os.getpid)
        members = [*members[:rank], doomed, *members[rank:]]
        with pytest.raises(aiorpc.Disconnected, match=f"rank {rank}"):
            async with aiorpc.process_group(members):
                calls = [each.call(summed) for each in workers[:2]]
                os.kill(pid, signal.SIGKILL)
                await asyncio.gather(*calls)
        await asyncio.gather(*calls, return_exceptions=True)
    await assert_a_new_group_works(workers[:2])


async def test_the_group_ends_with_its_caller(workers):
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        group = await aiorpc.process_group([client])
        with pytest.raises(RuntimeError, match="in another"):
            await aiorpc.process_group(workers)

    async def has_ended():
        return not await workers[0].call(dist.is_initialized)

    await eventually(has_ended)
    await group.close()
    await assert_a_new_group_works(workers)


async def test_a_collective_times_out(workers):
    async with aiorpc.process_group(workers[:2], timeout=0.2):
        with pytest.raises(RuntimeError, match="Timed out"):
            await workers[0].call(summed)


async def test_bad_arguments_leave_no_group(workers):
    with pytest.raises(ValueError, match="different workers"):
        aiorpc.process_group([workers[0], workers[0]])
    with pytest.raises(TypeError, match="not str"):
        aiorpc.process_group([workers[0].address])
    with pytest.raises(ValueError, match="no backend 'nonsense'"):
        await aiorpc.process_group(workers, backend="nonsense")
    await assert_a_new_group_works(workers)


def receive():
    dist.irecv(torch.ones(1), 1).wait()


async def test_a_message_has_the_groups_timeout(workers):
    async with aiorpc.process_group(workers[:2], timeout=1):
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
            await workers[0].call(receive)


@pytest.mark.parametrize("wait", [receive, dist.new_group])
async def test_a_rank_that_waits_outside_a_collective_is_not_left_hanging(workers, wait):
    with pytest.raises(ValueError, match="this rank failed"):
        async with aiorpc.process_group(workers[:2]):
            calls = [workers[0].call(wait), workers[1].call(summed, True)]
            await calls[0]
    await asyncio.gather(*calls, return_exceptions=True)
    await assert_a_new_group_works(workers)


def fail_the_next_join():
    def fail(*_args, **_kwargs):
        dist.init_process_group = original
        raise ValueError("this rank failed")

    original, dist.init_process_group = dist.init_process_group, fail


async def test_a_rank_that_fails_to_join_holds_up_nobody(workers):
    await workers[1].call(fail_the_next_join)
    with pytest.raises(ValueError, match="this rank failed"):
        await aiorpc.process_group(workers[:2])
    await assert_a_new_group_works(workers)


async def test_no_rank_joins_if_one_cannot_listen(workers):
    """With three, an older Gloo may leave one waiting for another, which has given up on the third."""
    await workers[0].call(fail_the_next_join)
    await workers[1].call(lambda: os.environ.update(GLOO_SOCKET_IFNAME="missing"))
    try:
        with pytest.raises(RuntimeError, match="missing"):
            await aiorpc.process_group(workers)
    finally:
        await workers[1].call(lambda: os.environ.pop("GLOO_SOCKET_IFNAME"))
    with pytest.raises(ValueError, match="this rank failed"):
        await aiorpc.process_group(workers[:1])
    await assert_a_new_group_works(workers)


def pretend_that_nccl_has_timed_out():
    """Gloo stands in for it, with the same count of operations."""
    patcher = pytest.MonkeyPatch()
    patcher.setattr(nccl, "backend_of", lambda group: True)
    patcher.setattr(nccl, "has_failed", lambda group: True)
    return patcher


def reduce_plainly():
    dist.all_reduce(torch.ones(1))


async def reduce_on_the_loop():
    reduce_plainly()
    await asyncio.sleep(0)


def reduce_and_yield():
    yield reduce_plainly()


async def reduce_and_yield_on_the_loop():
    yield reduce_plainly()


async def test_a_call_whose_collective_has_timed_out_raises_and_other_calls_do_not(workers):
    (worker,), name = workers[:1], "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    async with aiorpc.process_group([worker], backend="gloo"):
        assert await worker.call(os.getenv, name) == "2"
        await (patcher := worker.remote(pretend_that_nccl_has_timed_out)).call("__repr__")
        try:
            for function in (reduce_plainly, reduce_on_the_loop):
                with pytest.raises(RuntimeError, match="timed out"):
                    await worker.call(function)
            for function in (reduce_and_yield, reduce_and_yield_on_the_loop):
                with pytest.raises(RuntimeError, match="timed out"):
                    await anext(aiter(worker.stream(function)))
            assert await worker.call(abs, -1) == 1
        finally:
            await patcher.call("undo")
    assert await worker.call(os.getenv, name) is None


@pytest.mark.parametrize("pair", [("_group_start", "_group_end"), ("_start_coalescing", "_end_coalescing")])
def test_several_communicators_are_aborted_as_one_group(pair, monkeypatch):
    backends = mock.Mock()
    first, second = backends.first, backends.second
    first.mock_add_spec([*pair, "abort"])
    monkeypatch.setattr(nccl, "backend_of", lambda group: group)
    nccl.abort([first, None, second])
    expected = [f"first.{pair[0]}", "second.abort", "first.abort", f"first.{pair[1]}"]
    assert [name for name, *_ in backends.mock_calls] == expected


def test_nccls_settings_last_until_the_last_block_ends(monkeypatch):
    monkeypatch.setenv(name := "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before, first, second = dict(os.environ), nccl.settings(), nccl.settings()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert (os.environ[name], os.environ["TORCH_NCCL_ENABLE_MONITORING"]) == ("2", "0")
    assert dict(os.environ) == before
