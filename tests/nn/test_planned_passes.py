"""Graphs that are no tree of calls, through pipelines and replicas."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.concurrency.future import failed
from aiorpc.nn.data_parallel import lockstep
from tests.autograd.test_kept_state import Shelf
from tests.nn import replicated
from tests.nn.models import assert_same_gradients, batch, layer
from tests.nn.test_pipeline import pipeline_of


class Gain:
    """No container, so its history cannot be cut."""

    def __init__(self, source):
        self.factor = source.exp()

    def apply(self, x):
        return x * self.factor.to(x.dtype)


class Amplified(nn.Linear):
    gain = None

    def forward(self, x):
        x, gain = super().forward(x), self.gain
        return gain.call("apply", x).wait() if isinstance(gain, aiorpc.RRef) else gain.apply(x)


class Recurrent(nn.Linear):
    state = 0

    def forward(self, x):
        self.state = (super().forward(x) + self.state).tanh()
        return self.state


def set_gain(module, gain):
    module.gain = gain


def sources():
    return [torch.linspace(-1, 1, 4).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("is_its_own", [False, True])
async def test_a_stage_may_use_an_object_with_a_history(workers, position, is_its_own):
    local = nn.Sequential(layer(0))
    local.insert(position, Amplified(4, 4))
    pipeline, (ours, theirs) = await pipeline_of(workers, local, 3), sources()
    stage = pipeline.stages[position].ref
    for seed in range(2):
        gain = (
            workers[position].remote(Gain, ours * 2).by_value()
            if is_its_own
            else workers[2].remote(Gain, ours * 2)
        )
        await stage.call(set_gain, gain)
        set_gain(local[position], Gain(theirs * 2))
        await pipeline.forward_backward(batch(seed), target=batch(9), loss_fn=mse_loss)
        mse_loss(local(batch(seed)), batch(9)).backward()
    await stage.call(set_gain, None)
    assert_close(ours.grad, theirs.grad)
    for remote, module in zip(pipeline.stages, local, strict=True):
        await assert_same_gradients(remote, module)


async def test_the_input_of_a_pipeline_may_come_from_kept_state(workers):
    local, (ours, theirs) = nn.Sequential(layer(0), layer(1)), sources()
    pipeline, shelf = await pipeline_of(workers, local, 2), workers[2].remote(Shelf)
    await shelf.call("put", ours)
    await pipeline.forward_backward(
        batch(0) * await shelf.call("weigh", 1), target=batch(9), loss_fn=mse_loss
    )
    mse_loss(local(batch(0) * theirs.sin().sum()), batch(9)).backward()
    assert_close(ours.grad, theirs.grad)


async def test_a_state_that_leads_from_one_microbatch_into_the_next_raises(workers):
    pipeline = await pipeline_of(workers, [layer(0), Recurrent(4, 4)], 3)
    with pytest.raises(RuntimeError, match="a second time"):
        await pipeline.forward_backward(batch(0), target=batch(9), loss_fn=mse_loss)


async def test_hooks_run_once_for_two_stages_on_one_worker(workers):
    def count_hooks(module):
        module.seen = []
        module[0].weight.register_hook(module.seen.append)

    local = nn.Sequential(layer(0), layer(1))
    pipeline = await pipeline_of([workers[0]] * 2, local, 3)
    for stage in pipeline.stages:
        await stage.ref.call(count_hooks)
    await pipeline.forward_backward(batch(0), target=batch(9), loss_fn=mse_loss)
    mse_loss(local(batch(0)), batch(9)).backward()
    for stage, module in zip(pipeline.stages, local, strict=True):
        assert_close(await stage.ref.call(getattr, "seen"), [module[0].weight.grad])


async def test_replicas_may_use_an_object_with_a_history(workers):
    (group, oracle), (ours, theirs) = await replicated.replicate(workers[:2], Amplified(4, 4)), sources()
    for _ in range(2):
        await replicated.on_each(group, set_gain, workers[2].remote(Gain, ours * 2))
        set_gain(oracle, Gain(theirs * 2))
        await replicated.step_both(group, oracle, replicated.batch(5))
    await replicated.on_each(group, set_gain, None)
    assert_close(ours.grad, theirs.grad)
    await replicated.assert_same_gradients(group, oracle)


async def test_a_planned_pass_goes_through_replicas(workers):
    (group, oracle), (ours, theirs) = await replicated.replicate(workers[:2], replicated.mlp()), sources()
    before, after, x = workers[0].remote(Shelf), workers[1].remote(Shelf), replicated.batch(5)
    await before.call("put", ours)
    await after.call("put", await group(x * await before.call("weigh", 1)))
    await aiorpc.backward(await after.call("weigh", 1))
    oracle(x * theirs.sin().sum()).sin().sum().backward()
    assert_close(ours.grad, theirs.grad)
    await replicated.assert_same_gradients(group, oracle)


async def test_a_replicas_state_does_not_lose_the_gradient_of_an_earlier_batch(workers):
    group, _ = await replicated.replicate(workers[:2], Recurrent(4, 4))
    await group(replicated.batch(4).requires_grad_())
    with pytest.raises(RuntimeError, match="Detach what is kept"):
        await aiorpc.backward((await group(replicated.batch(4))).sum())


def test_the_replica_that_stopped_a_pass_is_the_one_that_is_reported():
    calls = [failed(RuntimeError(aiorpc.autograd.STOPPED)), failed(ValueError("the cause"))]
    assert str(lockstep.first_failure(calls, ["a", "b"])) == "replica 1 on b: the cause"


def amplify(worker, x):
    return checkpoint(lambda x: worker.remote(Gain, x).call("apply", x).wait(), x, use_reentrant=True)


def amplify_on_peer(name, x):
    return amplify(aiorpc.current().peers[name], x)


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("in_a_handler", [False, True])
def test_a_reentrant_checkpoint_may_use_an_object_with_a_history(plain_workers, is_planned, in_a_handler):
    a, b, c = plain_workers
    ours, theirs = sources()
    x = c.remote(Gain, ours).call("apply", ours).wait() if is_planned else ours * ours.exp()
    aiorpc.backward(
        (a.call(amplify_on_peer, b.name, x).wait() if in_a_handler else amplify(b, x)).sum()
    ).wait()
    (y := theirs * theirs.exp()).mul(y.exp()).sum().backward()
    assert_close(ours.grad, theirs.grad)
