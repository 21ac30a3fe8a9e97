"""How a pipeline's stages take their turns, and what a step leaves when it ends early."""

import asyncio
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from tests.nn.models import assert_same_gradients, batch, gradients_of, layer, stack
from tests.nn.test_pipeline import pipeline_of
from tests.support import PATIENCE, TOKEN, eventually


def step(pipeline, seed=0, rows=12):
    return pipeline.forward_backward(batch(seed, rows), target=batch(9, rows), loss_fn=mse_loss)


class Tally(nn.Linear):
    """Counts the microbatches that await their backward."""

    waiting = most = 0

    def forward(self, x):
        self.waiting += 1
        self.most = max(self.most, self.waiting)
        (output := super().forward(x)).register_hook(self.on_backward)
        return output

    def on_backward(self, _grad):
        self.waiting -= 1


async def test_the_first_stage_keeps_a_bounded_number_of_microbatches(workers):
    pipeline = await pipeline_of(workers, [Tally(4, 4), layer(1), layer(2)], 40)
    await step(pipeline, rows=40)
    assert await pipeline.stages[0].ref.call(getattr, "most") <= 3
    await step(pipeline, rows=40)  # Now it knows that the links are slow for such stages.
    assert await pipeline.stages[0].ref.call(getattr, "most") <= 6


async def test_a_step_is_one_request_for_each_stage(workers):
    pipeline = await pipeline_of(workers, stack(3), 6)
    await step(pipeline)
    with aiorpc.profiler.profile() as profile:
        await step(pipeline)
    kinds = [each.kind for each in profile.events()]
    assert (kinds.count("call"), kinds.count("post"), len(kinds)) == (3, 24, 27)


async def test_a_module_may_be_several_stages(workers):
    local = stack(2)
    first, second = (await pipeline_of(workers, local, 1)).stages
    for stages, order in ([first, second, first], (0, 1, 0)), ([first, first, second], (0, 0, 1)):
        loss = await step(Pipeline(stages, microbatches=4))
        (
            expected := mse_loss(nn.Sequential(*(local[at] for at in order))(batch(0, 12)), batch(9, 12))
        ).backward()
        assert_close(loss, expected.detach())
    await assert_same_gradients(first, local[0])
    await assert_same_gradients(second, local[1])


class Waiting(nn.Sequential):
    """Its forward goes on once a file exists."""

    def forward(self, x):
        deadline = time.monotonic() + PATIENCE
        self.path.with_suffix(".reached").touch()
        while not (self.path.exists() or aiorpc.current().cancelled or time.monotonic() > deadline):
            time.sleep(0.005)
        return super().forward(x)


def waiting(path):
    module = Waiting(layer(1))
    module.path = path
    return module


async def test_two_trainers_may_go_through_modules_in_opposite_orders(workers, tmp_path):
    local = [waiting(tmp_path / "go"), waiting(tmp_path / "go")]
    stages = (await pipeline_of(workers, local, 1)).stages
    # Each takes its own first stage before the other's request gets there.
    async with aiorpc.connect(workers[1].address, token=TOKEN, allow_code=True) as other:
        ref = await other.call(lambda ref: ref, stages[1].ref)
        steps = [
            asyncio.ensure_future(in_a_task(Pipeline(order, microbatches=3)))
            for order in (stages, [RemoteModule(ref), stages[0]])
        ]
        (tmp_path / "go").touch()
        await asyncio.gather(*steps)
    for order in local, local[::-1]:
        mse_loss(order[1][0](order[0][0](batch(0, 12))), batch(9, 12)).backward()
    for pair in zip(stages, local, strict=True):
        await assert_same_gradients(*pair)


async def in_a_task(pipeline):
    return await step(pipeline)


async def test_later_calls_wait_for_a_step_whose_stage_is_idle(workers, tmp_path):
    pipeline = await pipeline_of(workers, [nn.BatchNorm1d(4), waiting(tmp_path / "go")], 6)
    pending, state = step(pipeline), pipeline.stages[0].state_dict()
    await asyncio.sleep(0.3)  # Long enough for the first stage to let go of its module.
    (tmp_path / "go").touch()
    await pending
    assert (await state)["num_batches_tracked"] == 6


async def test_a_cancelled_step_adds_nothing_and_the_next_one_works(workers, tmp_path):
    pipeline = await pipeline_of(workers, [layer(0), waiting(tmp_path / "go")], 4)
    pending = step(pipeline)
    await eventually((tmp_path / "go.reached").exists)
    pending.cancel()
    for stage in pipeline.stages:
        assert set((await stage.ref.call(gradients_of)).values()) == {None}
    (tmp_path / "go").touch()
    assert (await step(pipeline)).isfinite()


@pytest.mark.parametrize("victim", [0, 1, 2])
async def test_a_dead_worker_fails_the_step(tmp_path, victim):
    async with aiorpc.spawn(3) as workers:
        pipeline = await pipeline_of(workers, [layer(0), waiting(tmp_path / "go"), layer(2)], 4)
        pid, pending = await workers[victim].call(os.getpid), step(pipeline)
        await eventually((tmp_path / "go.reached").exists)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(aiorpc.RefLost):
            await pending


async def test_stages_that_are_no_peers_go_through_the_caller():
    local, fleets = stack(2), [aiorpc.spawn(1) for _ in range(2)]
    async with fleets[0] as (first,), fleets[1] as (second,):
        pipeline = await pipeline_of([first, second], local, 4)
        (expected := mse_loss(local(batch(0, 12)), batch(9, 12))).backward()
        assert_close(await step(pipeline), expected.detach())
        await assert_same_gradients(pipeline.stages[0], local[0])


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


async def test_a_stage_may_write_to_its_microbatch(workers):
    local = nn.Sequential(Doubling(4, 4), layer(1))
    pipeline = await pipeline_of(workers, local, 4)
    await step(pipeline)
    mse_loss(local(batch(0, 12)), batch(9, 12)).backward()
    await assert_same_gradients(pipeline.stages[0], local[0])


async def test_the_callers_seed_decides_dropout(workers):
    pipeline = await pipeline_of(workers, [nn.Dropout(), nn.Sequential(nn.Dropout(), layer(0))], 4)
    losses = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        losses.append([(await step(pipeline)).item() for _ in range(2)])
        losses[-1] += [(await pipeline(batch(0))).sum().item() for _ in range(2)]
    assert losses[0] == losses[1] and len({*losses[1], *losses[2]}) == 8
