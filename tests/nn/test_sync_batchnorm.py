import copy
import inspect

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel, SyncBatchNorm
from tests.nn.replicated import assert_same_gradients, assert_trains, batch, gradients, on_each, replicate


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def cubed(output):
    """The sum of a normalized output, or of its squares, hardly depends on the input."""
    return output.pow(3).sum()


async def assert_same_state(group, oracle):
    for state in await on_each(group, nn.Module.state_dict):
        torch.testing.assert_close(state, oracle.state_dict())


# An older torch has no such option.
WITHOUT_BIAS = {"bias": False} if "bias" in inspect.signature(nn.BatchNorm1d).parameters else {}


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.BatchNorm1d, {}, (4, 3)),
        (nn.BatchNorm1d, {}, (2, 3)),
        (nn.BatchNorm1d, {"momentum": None, **WITHOUT_BIAS}, (7, 3, 5)),
        (nn.BatchNorm2d, {"affine": False, "eps": 0.1}, (7, 3, 2, 2)),
        (nn.BatchNorm2d, {}, (1, 3, 2, 2)),
        (nn.BatchNorm3d, {"track_running_stats": False}, (5, 3, 2, 1, 2)),
    ],
    ids=["single-rows", "idle-replica", "cumulative", "plain", "one-image", "untracked"],
)
async def test_it_equals_batch_norm_on_the_whole_batch(workers, kind, options, shape):
    model = nn.Sequential(nn.PReLU(3), randomized(kind(3, **options)))
    group, oracle = await replicate(workers, model, sync_batchnorm=True)
    for training in (True, True, False):
        await group.train(training)
        oracle.train(training)
        ours = batch(*shape).requires_grad_()
        theirs = ours.detach().requires_grad_()
        output, expected = await group(ours), oracle(theirs)
        await aiorpc.backward(cubed(output))
        cubed(expected).backward()
        torch.testing.assert_close((output, ours.grad), (expected, theirs.grad))
        await assert_same_gradients(group, oracle)
        await assert_same_state(group, oracle)


async def test_two_batches_share_one_backward(workers):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3))
    group, oracle = await replicate(workers, model, sync_batchnorm=True)
    a, b = batch(7), batch(7)
    await aiorpc.backward(cubed(await group(a) + await group(b)))
    cubed(oracle(a) + oracle(b)).backward()
    await assert_same_gradients(group, oracle)
    await assert_same_state(group, oracle)


def on_own_rows(ddp, rank, world_size, parts):
    x = parts[rank].requires_grad_()
    output = ddp(x)
    (cubed(output) * world_size).backward()
    return output.detach(), x.grad / world_size


async def test_a_job_may_have_empty_and_unequal_shards(workers):
    group, oracle = await replicate(workers, randomized(nn.BatchNorm2d(3)), sync_batchnorm=True)
    x = batch(6, 3, 2, 2)
    outputs, grads = zip(*await group.run(on_own_rows, x.split([0, 5, 1])), strict=True)
    expected = on_own_rows(oracle, 0, 1, [x])
    torch.testing.assert_close((torch.cat(outputs), torch.cat(grads)), expected)
    await assert_same_gradients(group, oracle)
    await assert_same_state(group, oracle)


async def test_values_far_from_zero_keep_their_variance(workers):
    group = await DataParallel.create(workers, nn.BatchNorm1d, (4,), {"momentum": 1.0}, sync_batchnorm=True)
    x = torch.randn(64, 4) + 10_000
    await group(x)
    variance = (await group.state_dict())["running_var"]
    torch.testing.assert_close(variance, x.double().var(0).float(), rtol=1e-2, atol=0)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
async def test_half_precision_inputs_come_out_in_their_own_type(workers, weights):
    oracle = nn.BatchNorm1d(4, dtype=weights)
    group = await DataParallel.create(workers, oracle, sync_batchnorm=True)
    x = torch.randn(16, 4, dtype=torch.bfloat16, requires_grad=True)
    output, expected = await group(x), oracle(x)
    await aiorpc.backward(cubed(output))
    found, x.grad = x.grad, None
    cubed(expected).backward()
    torch.testing.assert_close((output, found), (expected, x.grad), rtol=0.05, atol=0.1)


async def test_one_value_in_the_whole_batch_is_refused(workers):
    group, _ = await replicate(workers, nn.BatchNorm1d(4), sync_batchnorm=True)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        await group(batch(1))


@pytest.mark.parametrize("kind", [SyncBatchNorm, nn.SyncBatchNorm])
async def test_layers_that_are_synchronized_already_need_no_option(workers, kind):
    oracle = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    group = await DataParallel.create(workers, kind.convert_sync_batchnorm(copy.deepcopy(oracle)))
    await assert_trains(group, oracle, batch(7), loss=cubed)


def test_without_a_group_it_is_batch_norm():
    ours, theirs, x = SyncBatchNorm(3), nn.BatchNorm2d(3), torch.randn(4, 3, 2, 2)
    for layer in (ours, theirs):
        cubed(layer(x)).backward()
    torch.testing.assert_close((gradients(ours), ours.state_dict()), (gradients(theirs), theirs.state_dict()))


def test_conversion_keeps_tensors_modes_and_sharing():
    shared = nn.BatchNorm1d(3).eval().requires_grad_(False)
    model = nn.Sequential(shared, nn.Sequential(shared), nn.InstanceNorm1d(3))
    keys = list(model.state_dict())
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(model[0]), type(model[2])] == [SyncBatchNorm, nn.InstanceNorm1d]
    assert model[0] is model[1][0]
    assert model[0].weight is shared.weight and model[0].running_var is shared.running_var
    assert not model[0].training
    assert list(model.state_dict()) == keys


def test_conversion_refuses_layers_that_it_would_change():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(TypeError, match="forward of its own"):
        SyncBatchNorm.convert_sync_batchnorm(WithActivation(3))
    with pytest.raises(ValueError, match="run a batch"):
        SyncBatchNorm.convert_sync_batchnorm(nn.LazyBatchNorm1d())
