import asyncio
import copy
import dataclasses
import gc
import io
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import aiorpc
from aiorpc.nn import DataParallel
from aiorpc.optim import DistributedOptimizer
from tests.nn.replicated import (
    assert_same_gradients,
    assert_trains,
    batch,
    gradients,
    mlp,
    on_each,
    replicate,
    step_both,
)
from tests.support import eventually


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))  # Fails on an empty shard.


class Routed(nn.Module):
    """A row's first value picks its expert. Rows that pick none come out as zeros."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x):
        output = x.new_zeros(len(x), 2)
        for index, expert in enumerate(self.experts):
            if (rows := x[:, 0] == index).any():
                output[rows] = expert(x[rows])
        return output


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return self.left(x), self.right(x)


@dataclasses.dataclass
class Report:
    scores: torch.Tensor
    extras: dict


class Structured(nn.Linear):
    def forward(self, inputs, *, scale, label):
        scores = super().forward(inputs["x"].relu_()) * scale + inputs["more"][0]
        return Report(
            scores, {"sum": scores.sum(), "best": scores.argmax(1), "label": label, "n": len(scores)}
        )


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("rows", [6, 7, 2, 1], ids=["even", "uneven", "one-idle", "two-idle"])
async def test_gradients_equal_those_of_the_whole_batch(workers, rows):
    group, oracle = await replicate(workers, Flattening(4, 2))
    await assert_trains(group, oracle, batch(rows, 2, 2))


async def test_a_group_of_one_and_an_empty_batch_work(workers):
    for clients, rows in [(workers[:1], 3), (workers, 0)]:
        group, oracle = await replicate(clients, mlp())
        await assert_trains(group, oracle, batch(rows), loss=torch.sum)


@pytest.mark.parametrize(
    "options",
    [
        {"ddp_kwargs": {"find_unused_parameters": True}},
        {"ddp_kwargs": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}},
        {"ddp_kwargs": {"static_graph": True}},
        {"gradient_predivide_factor": 2.0, "devices": ["cpu"] * 3},
    ],
    ids=["unused", "views", "static", "predivide"],
)
async def test_options_leave_the_gradients_as_they_are(workers, options):
    group, oracle = await replicate(workers, mlp(), **options)
    await assert_trains(group, oracle, batch(7))


@pytest.mark.parametrize("trainable", [True, False])
async def test_replicas_start_with_the_weights_of_the_first(workers, trainable):
    group = await DataParallel.create(workers, lambda: mlp().requires_grad_(trainable))
    first, *others = await on_each(group, nn.Module.state_dict)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [7, 2])
async def test_gradients_reach_the_layers_before_the_group(workers, rows):
    group, oracle = await replicate(workers, mlp())
    x = batch(rows).requires_grad_()
    (expected,) = torch.autograd.grad(oracle(x.sin()).square().sum(), x)
    loss = (await group(await workers[0].call(torch.sin, x))).square().sum()

    torch.testing.assert_close((await aiorpc.grad(loss, x, retain_graph=True))[0], expected)
    await assert_same_gradients(group, oracle)  # All None.
    await aiorpc.backward(loss)
    torch.testing.assert_close(x.grad, expected)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        await aiorpc.backward((y := await group(x)).sum()).then(lambda _: aiorpc.backward(y.sum()))


async def test_gradients_of_calls_that_the_replicas_make_are_not_scaled(workers):
    class Calling(nn.Linear):
        def forward(self, x):
            return super().forward(self.remote.call("forward", x).wait())

    table, model = nn.Linear(4, 4).double(), Calling(4, 2).double()
    model.remote = workers[2].remote(copy.deepcopy, table)
    group = await DataParallel.create(workers[:2], model)
    x = batch(5)
    await aiorpc.backward((await group(x)).square().sum())
    nn.Linear.forward(model, table(x)).square().sum().backward()
    await assert_same_gradients(group, model)
    torch.testing.assert_close(await model.remote.call(gradients), gradients(table))


async def test_containers_scalars_and_plain_values_go_both_ways(workers):
    group, oracle = await replicate(workers[:2], Structured(4, 2))
    x, more, scale = batch(5).requires_grad_(), batch(5, 2), torch.tensor(2.0, requires_grad=True)
    report = await group({"x": x * 1, "more": [more]}, scale=scale, label="a")
    expected = oracle({"x": x * 1, "more": [more]}, scale=scale, label="a")

    torch.testing.assert_close(report.scores, expected.scores)
    assert torch.equal(report.extras["best"], expected.extras["best"])
    assert (report.extras["label"], report.extras["n"], report.extras["sum"].shape) == ("a", [3, 2], (2,))
    await aiorpc.backward(report.extras["sum"].sum())
    found, x.grad, scale.grad = (x.grad, scale.grad), None, None
    expected.extras["sum"].backward()
    torch.testing.assert_close(found, (x.grad, scale.grad))
    await assert_same_gradients(group, oracle)


async def test_ddps_dim_is_the_batch_dimension(workers):
    group, oracle = await replicate(workers, nn.GRU(4, 3), ddp_kwargs={"dim": 1})
    await assert_trains(group, oracle, batch(2, 5, 4), loss=lambda output: output[0].square().sum())


async def test_several_forwards_may_precede_one_backward(workers):
    group, oracle = await replicate(workers, mlp())
    for _ in range(2):  # Without zero_grad, so gradients add up as well.
        a, b, unused = batch(4), batch(4), batch(5)
        with group.no_sync():
            first = group(a)
        first, second, _ = await asyncio.gather(first, group(b), group(unused))
        await aiorpc.backward((first * second).sum())
        (oracle(a) * oracle(b)).sum().backward()
        await assert_same_gradients(group, oracle)


async def test_a_distributed_optimizer_keeps_the_replicas_equal_to_one_model(workers):
    group, oracle = await replicate(workers, mlp())
    ours = await DistributedOptimizer.create(torch.optim.Adam, [group], lr=0.1)
    theirs = torch.optim.Adam(oracle.parameters(), lr=0.1)
    for rows in (7, 2, 6):
        ours.zero_grad(), theirs.zero_grad()
        await step_both(group, oracle, batch(rows))
        norm = await ours.clip_grad_norm_(0.1)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(oracle.parameters(), 0.1))
        ours.step(), theirs.step()
    for state in await on_each(group, nn.Module.state_dict):
        torch.testing.assert_close(state, oracle.state_dict())
    torch.testing.assert_close((await ours.state_dict())["state"], theirs.state_dict()["state"])


async def test_a_step_between_forward_and_backward_leaves_the_gradient_alone(workers):
    group, oracle = await replicate(workers, mlp())
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [group], lr=0.5)
    x = batch(5)
    early = await group(x)
    await aiorpc.backward((await group(batch(4))).sum())
    await asyncio.gather(optimizer.step(), optimizer.zero_grad())
    await aiorpc.backward(early.square().sum())
    oracle(x).square().sum().backward()
    await assert_same_gradients(group, oracle)


async def test_a_gradient_context_keeps_the_gradients_apart(workers):
    group, oracle = await replicate(workers, TwoHeads())
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [group], lr=0.5, weight_decay=0.1)
    a, b = batch(5), batch(4)
    with aiorpc.autograd.context() as context:
        with group.no_sync():
            await context.backward((await group(a))[0].square().sum())
        await context.backward((await group(b))[0].square().sum())
        await assert_same_gradients(group, oracle)  # All None.
        await optimizer.step(context)
    oracle(torch.cat([a, b]))[0].square().sum().backward()
    torch.optim.SGD(oracle.parameters(), lr=0.5, weight_decay=0.1).step()
    for state in await on_each(group, nn.Module.state_dict):
        torch.testing.assert_close(state, oracle.state_dict())


def count_reductions(ddp, rank, world_size):
    counts = ddp.module.reductions = []

    def hook(group, bucket):
        counts.append(bucket.index())
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, hook)


async def test_no_sync_accumulates_with_one_all_reduce(workers):
    group, oracle = await replicate(workers, mlp())
    await group.run(count_reductions)
    for reductions in ([0], [0, 0]):
        with group.no_sync():
            await step_both(group, oracle, batch(7))
            await step_both(group, oracle, batch(2))
        await step_both(group, oracle, batch(4))
        await assert_same_gradients(group, oracle)
        assert await on_each(group, getattr, "reductions") == [reductions] * 3


@pytest.mark.parametrize("find_unused", [False, True])
async def test_branches_that_some_or_all_replicas_skip(workers, find_unused):
    group, oracle = await replicate(workers, Routed(), ddp_kwargs={"find_unused_parameters": find_unused})
    x = batch(6)
    x[:, 0] = torch.tensor([0, 0, 0, 1, 9, 9])  # The last replica's output has no graph at all.
    await assert_trains(group, oracle, x)
    assert oracle.experts[2].weight.grad is None

    with group.no_sync():
        await step_both(group, oracle, torch.full_like(x, 2).index_fill(0, torch.arange(4), 9))
    await step_both(group, oracle, x)
    await assert_same_gradients(group, oracle)


async def test_outputs_and_rows_that_the_loss_leaves_out(workers):
    group, oracle = await replicate(workers, TwoHeads())
    await assert_trains(group, oracle, batch(6), loss=lambda output: output[0][:2].square().sum())
    assert oracle.right.weight.grad is None


async def test_tied_weights_checkpointing_and_sparse_embeddings(workers):
    tokens = torch.tensor([0, 3, 3, 1, 4])
    await assert_trains(*await replicate(workers, tied()), tokens)
    await assert_trains(*await replicate(workers, Checkpointed(*mlp())), batch(5))

    group, oracle = await replicate(workers, nn.Embedding(6, 2, sparse=True))
    await step_both(group, oracle, tokens)
    for found in await on_each(group, gradients):
        torch.testing.assert_close(found["weight"].to_dense(), oracle.weight.grad.to_dense())


async def test_layers_can_be_frozen_and_thawed(workers):
    def freeze(model, layers):
        for index in (0, 2):
            model[index].requires_grad_(index not in layers)

    group, oracle = await replicate(workers, mlp().requires_grad_(False))
    assert not (await group(batch(3))).requires_grad
    for layers in ([0], [], [2]):
        freeze(oracle, layers)
        await on_each(group, freeze, layers)
        await assert_trains(group, oracle, batch(5))


async def test_a_module_without_weights_passes_gradients_on_and_runs_jobs(workers):
    def job(ddp, rank, world_size):
        with ddp.no_sync():
            return ddp(torch.zeros(1)).item(), type(ddp.module)

    group = await DataParallel.create(workers, nn.Sigmoid)
    x = torch.zeros(4, requires_grad=True)
    await aiorpc.backward((await group(x)).sum())
    assert x.grad.tolist() == [0.25] * 4
    assert await group.run(job) == [(0.5, nn.Sigmoid)] * 3


async def test_predividing_saves_an_fp16_sum_from_overflow(workers):
    def job(ddp, rank, world_size):
        x = torch.tensor([[40_000.0 + 8_000 * rank]], dtype=torch.float16)
        ddp(x).sum().backward()
        dist.all_reduce(x, group=ddp.process_group)  # This replica's gradient, so their plain sum.
        return x.item(), ddp.module.weight.grad.item()

    async def with_factor(factor):
        options = {"bias": False, "dtype": torch.float16}
        group = await DataParallel.create(
            workers[:2], nn.Linear, (1, 1), options, gradient_predivide_factor=factor
        )
        return await group.run(job)

    inf = float("inf")
    assert await with_factor(2) == await with_factor(4) == [(inf, 44_000)] * 2
    assert await with_factor(1.25) == [(inf, inf)] * 2


def train_on_own_data(ddp, rank, world_size, x, y, *, loaders):
    data = TensorDataset(x, y)
    sampler = DistributedSampler(data, world_size, rank, shuffle=False)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for inputs, targets in DataLoader(data, 6 // world_size, sampler=sampler, num_workers=loaders):
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(inputs), targets).backward()
        optimizer.step()
    return rank, world_size, isinstance(ddp, DistributedDataParallel), dist.is_initialized()


async def test_run_trains_with_a_multiprocess_dataloader(workers):
    group, oracle = await replicate(workers[:2], mlp())
    x, y = batch(24), batch(24, 2)
    assert await group.run(train_on_own_data, x, y, loaders=2) == [(0, 2, True, False), (1, 2, True, False)]
    train_on_own_data(oracle, 0, 1, x, y, loaders=0)
    torch.testing.assert_close(await group.state_dict(), oracle.state_dict())
    await assert_trains(group, oracle, batch(5))


async def test_a_job_can_use_collectives_of_its_own(workers):
    def job(ddp, rank, world_size):
        value, names = torch.tensor(rank), [None] * world_size
        dist.broadcast(value, src=2, group=ddp.process_group)
        dist.all_gather_object(names, f"rank{rank}", group=ddp.process_group)
        dist.barrier(ddp.process_group)
        return value.item(), names

    group = await DataParallel.create(workers, mlp)
    assert await group.run(job) == [(2, ["rank0", "rank1", "rank2"])] * 3


async def test_a_wrapped_model_is_sent_saved_and_copied_without_its_hooks(workers):
    def job(ddp, rank, world_size):
        torch.save(ddp, file := io.BytesIO())
        return ddp, copy.deepcopy(ddp), file.getvalue()

    model = nn.Sequential(mlp(), nn.BatchNorm1d(2))
    group, oracle = await replicate(workers[:2], model, sync_batchnorm=True, gradient_predivide_factor=2)
    x = batch(5)
    await step_both(group, oracle, x)
    (sent, copied, saved), _ = await group.run(job)
    fetched = await group.replicas[0].ref.with_options(grad=False).to_here()
    for arrived in (sent, copied, fetched, torch.load(io.BytesIO(saved), weights_only=False)):
        assert type(arrived) is nn.Sequential
        arrived.zero_grad()
        arrived(x).square().mean().backward()
        torch.testing.assert_close(gradients(arrived), gradients(oracle))
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(group, io.BytesIO())


async def test_state_and_mode_apply_to_all_replicas_in_order(workers):
    group, _ = await replicate(workers, nn.Sequential(mlp(), nn.Dropout()))
    other, x = nn.Sequential(mlp(), nn.Dropout()).double().eval(), batch(6)
    _, _, output = await asyncio.gather(group.load_state_dict(other.state_dict()), group.eval(), group(x))
    torch.testing.assert_close(output, other(x))
    torch.testing.assert_close(await group.state_dict(), other.state_dict())
    await group.train()
    assert await on_each(group, getattr, "training") == [True] * 3
    assert len((await group.load_state_dict({}, strict=False)).missing_keys) == 4


async def test_evaluation_uses_the_running_statistics_of_the_first_replica(workers):
    group, oracle = await replicate(workers, nn.BatchNorm1d(4))
    x = batch(9)
    await group(x)
    await group.eval()
    oracle.load_state_dict(await group.state_dict())
    torch.testing.assert_close(await group(x), oracle.eval()(x))


async def test_two_groups_share_workers(workers):
    pairs = [await replicate(clients, mlp()) for clients in (workers, workers[::-1])]
    await asyncio.gather(*(assert_trains(group, oracle, batch(7)) for group, oracle in pairs))

    (one, first), (other, second), x = *pairs, batch(5)
    await aiorpc.backward((await one(x) * await other(x)).sum())
    (first(x) * second(x)).sum().backward()
    await assert_same_gradients(one, first)
    await assert_same_gradients(other, second)


async def test_groups_cannot_starve_each_other_of_threads():
    async with (
        aiorpc.serve(aiorpc.Service(), allow_code=True, token="t", threads=1) as server,
        aiorpc.connect(server.address, token="t") as client,
    ):
        await assert_trains(*await replicate([client, client], mlp()), batch(5))


def test_plain_code_waits_and_calls_backward(plain_workers):
    oracle, x = mlp(), torch.randn(5, 4)
    group = DataParallel.create(plain_workers, oracle).wait()
    group(x).wait().sum().backward()
    oracle(x).sum().backward()
    torch.testing.assert_close(group.replicas[2].ref.call(gradients).wait(), gradients(oracle))


class Watched(nn.Sequential):
    """Knows which of its activations are still in memory."""

    def forward(self, x):
        hidden = x + 1
        vars(self).setdefault("seen", []).append(weakref.ref(hidden.untyped_storage()))
        return super().forward(hidden)

    def alive(self):
        return sum(each() is not None for each in self.seen)


async def test_evaluation_between_steps_leaves_nothing_on_the_workers(workers):
    async def alive(count):
        return await on_each(group, Watched.alive) == [count] * 3

    group, oracle = await replicate(workers, Watched(*mlp(), nn.BatchNorm1d(2)), sync_batchnorm=True)
    await assert_trains(group, oracle, batch(6))
    await eventually(lambda: alive(0))
    await group.eval()
    with torch.no_grad():
        pending = group(batch(6))
    assert not (await pending).requires_grad
    assert await alive(0)

    output = await group(batch(6))  # As if no_grad had been forgotten.
    assert await alive(1)
    del output
    await eventually(lambda: alive(0))
    await group.train()
    await assert_trains(group, oracle, batch(6))


async def test_a_group_listens_on_loopback_only_and_leaves_no_socket_behind(workers):
    def sockets():
        found = psutil.Process().net_connections("tcp")
        return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}

    async def opened():
        return await workers[0].call(sockets) - before

    async def all_closed():
        return not await opened()

    gc.collect()
    before = await workers[0].call(sockets)
    group, oracle = await replicate(workers, nn.Sequential(mlp(), nn.BatchNorm1d(2)), sync_batchnorm=True)
    await assert_trains(group, oracle, batch(6))
    assert {address[0] for address in await opened()} == {"127.0.0.1"}
    replica = group.replicas[0]
    del group
    await eventually(all_closed, "the end of the group's sockets")
    await aiorpc.backward((await replica(batch(6))).sum())  # By itself, it is a plain model.


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"clients": []}, ValueError, "at least one"),
        ({"clients": ["127.0.0.1:1"]}, TypeError, "sequence of aiorpc clients"),
        ({"factory": "mlp"}, TypeError, "callable"),
        ({"factory": dict}, TypeError, "worker.*must return a torch.nn.Module"),
        ({"factory": lambda: nn.LazyLinear(2)}, ValueError, "lazy layers"),
        ({"devices": ["cpu"]}, ValueError, "each of the 3"),
        ({"devices": "cpu"}, ValueError, "each of the 3"),
        ({"gradient_predivide_factor": 0}, ValueError, "positive"),
        ({"ddp_kwargs": {"process_group": None}}, TypeError, "supplies it"),
        ({"ddp_kwargs": {"typo": 1}}, TypeError, "worker.*typo"),
    ],
)
async def test_bad_settings_are_refused(workers, change, kind, message):
    with pytest.raises(kind, match=message):
        await DataParallel.create(**{"clients": workers, "factory": mlp, **change})


async def test_bad_batches_are_refused_and_do_no_harm(workers):
    group, oracle = await replicate(workers, mlp())
    for args, kind, message in [
        (([1.0, 2.0],), ValueError, "no tensor"),
        ((batch(3), batch(4)), ValueError, r"differ in dimension 0: \[3, 4\]"),
        ((batch(3), mlp()), TypeError, "requires gradients"),
        ((batch(3), aiorpc.RRef(1)), TypeError, "to_here"),
    ]:
        with pytest.raises(kind, match=message):
            group(*args)
    with pytest.raises(TypeError, match="plain function"):
        group.run(asyncio.sleep)
    await assert_trains(group, oracle, batch(5))
