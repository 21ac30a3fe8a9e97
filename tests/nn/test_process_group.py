"""What a job can do with `ddp.process_group`, which is aiorpc's front for torch's."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from tests.nn.replicated import batch, mlp, replicate


def use_every_collective(ddp, rank, world_size):
    group, found = ddp.process_group, {}

    def own(count=1):
        return torch.full([count], rank + 1.0)

    def blanks():
        return [torch.zeros(1) for _ in range(world_size)]

    dist.all_reduce(found.setdefault("all_reduce", own()), dist.ReduceOp.MAX, group)
    dist.broadcast(found.setdefault("broadcast", own()), group=group, group_src=1)
    dist.all_gather(found.setdefault("all_gather", blanks()), own(), group)
    dist.reduce_scatter(found.setdefault("reduce_scatter", own()), list(own(3).split(1)), group=group)
    dist.all_to_all_single(found.setdefault("all_to_all", own(3)), own(3), group=group)
    dist.gather(own(), found.setdefault("gather", blanks()) if rank == 0 else None, group=group, group_dst=0)
    dist.scatter(
        found.setdefault("scatter", own()), blanks() if rank == 0 else None, group=group, group_src=0
    )
    dist.all_gather_object(found.setdefault("objects", [None] * world_size), rank * 10, group)
    found["future"] = dist.all_reduce(own(), group=group, async_op=True).get_future().wait()
    dist.barrier(group)
    return {name: [float(each) for each in values] for name, values in found.items()}


@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="its Gloo lacks some, and others need the default group"
)
async def test_the_collectives_give_their_results(workers):
    group, _ = await replicate(workers, mlp())
    assert (await group.run(use_every_collective))[0] == {
        "all_reduce": [3],
        "broadcast": [2],
        "all_gather": [1, 2, 3],
        "reduce_scatter": [6],
        "all_to_all": [1, 2, 3],
        "gather": [1, 2, 3],
        "scatter": [0],
        "objects": [0, 10, 20],
        "future": [6],
    }


async def test_replicas_send_to_each_other(workers):
    def job(ddp, rank, world_size):
        group, received = ddp.process_group, torch.zeros(1)
        operations = [
            dist.P2POp(dist.isend, torch.full([1], rank + 1.0), group=group, group_peer=(rank + 1) % 3),
            dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        if rank == 2:
            dist.send(torch.zeros(1), group=group, group_dst=0, tag=1)
        return received.item(), dist.recv(torch.zeros(1), group=group, tag=1) if rank == 0 else None

    group, _ = await replicate(workers, mlp())
    assert await group.run(job) == [(3, 2), (1, None), (2, None)]


async def test_a_wait_that_times_out_leaves_its_operation_going(workers):
    def job(ddp, rank, world_size):
        group, total = ddp.process_group, torch.ones(1)
        if rank:
            dist.recv(torch.zeros(1), group=group, group_src=0)
        work = dist.all_reduce(total, group=group, async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="still pending"):
                work.wait(0.01)
            assert not work.is_completed()
            for peer in (1, 2):
                dist.send(torch.zeros(1), group=group, group_dst=peer)
        return work.wait(), work.is_completed(), total.item()

    group, _ = await replicate(workers, mlp())
    assert await group.run(job) == [(True, True, 3)] * 3


async def test_torchs_communication_hooks_work(workers):
    def job(ddp, rank, world_size):
        ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
        ddp(batch(3 * (rank + 1))).sum().backward()
        return ddp.module[2].bias.grad.tolist()

    group, _ = await replicate(workers, mlp())
    assert await group.run(job) == [[6, 6]] * 3  # The mean number of rows.


async def test_a_job_can_compile_its_ddp(workers):
    def job(ddp, rank, world_size):
        compiled = torch.compile(ddp, backend="eager")
        for _ in range(3):  # DDP's forward has a collective on the second step, when it rebuilds its buckets.
            compiled(batch(3 * (rank + 1))).sum().backward()
        torch.compiler.reset()
        return ddp.module[2].bias.grad.tolist()

    group, _ = await replicate(workers[:2], mlp())
    assert await group.run(job) == [[13.5, 13.5]] * 2
