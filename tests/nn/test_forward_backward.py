import asyncio
import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

import aiorpc
from aiorpc.nn.pipeline import feeds
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_gradients, batch, layer, stack
from tests.nn.test_pipeline import Body, pipeline_of
from tests.support import stat_reaches


async def assert_all_gradients(pipeline, local):
    for stage, module in zip(pipeline.stages, local, strict=True):
        await assert_same_gradients(stage, module)


@pytest.mark.parametrize(
    ("places", "rows", "microbatches"),
    [("a", 5, 2), ("ab", 3, 8), ("abc", 23, 9), ("abab", 11, 4), ("aaa", 6, 3)],
)
async def test_gradients_add_up_as_in_one_process(workers, places, rows, microbatches):
    local = stack(len(places))
    pipeline = await pipeline_of([workers["abc".index(each)] for each in places], local, microbatches)
    for seed in range(2):
        ours, theirs = ([batch(seed + k, rows).requires_grad_() for k in (0, 9)] for _ in range(2))
        loss = await pipeline.forward_backward(ours[0] * 2, target=ours[1], loss_fn=mse_loss)
        (expected := mse_loss(local(theirs[0] * 2), theirs[1])).backward()
        assert not loss.requires_grad
        assert_close([loss, *(each.grad for each in ours)], [expected, *(each.grad for each in theirs)])
    await assert_all_gradients(pipeline, local)


async def test_a_large_batch_is_fed_as_it_was_at_the_call(workers, monkeypatch):
    monkeypatch.setattr(feeds, "_BLOCK_BYTES", 1)
    local, inputs, target = stack(2), batch(0, 12), batch(1, 12)
    pipeline = await pipeline_of(workers, local, 6)
    (expected := mse_loss(local(inputs), target)).backward()
    pending = pipeline.forward_backward(inputs, target=target, loss_fn=mse_loss)
    inputs.zero_(), target.zero_()
    assert_close(await pending, expected.detach())
    await assert_all_gradients(pipeline, local)


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, outputs, targets):
        return mse_loss(outputs * self.scale, targets)


async def test_the_last_stage_may_be_the_loss(workers):
    local = [Body(), Distance()]
    pipeline = await pipeline_of(workers, local, 4)
    (expected := local[1](*local[0](batch(0), 2.0, targets=batch(1)))).backward()
    assert_close(await pipeline.forward_backward(batch(0), 2.0, targets=batch(1)), expected.detach())
    await assert_all_gradients(pipeline, local)


async def test_a_loss_functions_parameters_and_frozen_stages(workers):
    local, ours, theirs = stack(3), Distance(), Distance()
    local[0].requires_grad_(False)
    pipeline = await pipeline_of(workers, local, 3)
    await pipeline.forward_backward(batch(0), target=batch(1), loss_fn=ours)
    theirs(local(batch(0)), batch(1)).backward()
    assert_close(ours.scale.grad, theirs.scale.grad)
    await assert_all_gradients(pipeline, local)


async def test_steps_keep_their_order_without_being_awaited(workers):
    local = stack(3)
    pipeline = await pipeline_of(workers, local, 3)
    ours = await DistributedOptimizer.create(torch.optim.SGD, pipeline, lr=0.5)
    theirs, pending = torch.optim.SGD(local.parameters(), lr=0.5), []
    for seed in range(4):
        pending += [
            ours.zero_grad(),
            pipeline.forward_backward(batch(seed), target=batch(9), loss_fn=mse_loss),
        ]
        pending.append(ours.step())
        theirs.zero_grad()
        mse_loss(local(batch(seed)), batch(9)).backward()
        theirs.step()
    await asyncio.gather(*pending)
    assert_close(await pipeline.state_dict(), local.state_dict())


class Picky(nn.Module):
    def __init__(self, when):
        super().__init__()
        self.layer, self.when = layer(0), when

    def forward(self, inputs):
        outputs = self.layer(inputs)
        if inputs.isnan().any() and self.when == "forward":
            self.refuse(None)
        if inputs.isnan().any() and self.when == "backward":
            outputs.register_hook(self.refuse)
        return outputs * 1

    def refuse(self, _grad):
        raise ValueError("a bad row")


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("at", [0, 1, 2])
async def test_a_failure_ends_the_step_and_leaks_no_graph(workers, when, at):
    pipeline = await pipeline_of(workers, [Picky(when if k == at else None) for k in range(3)], 8)
    inputs, target = batch(0, 8), batch(1, 8)
    with pytest.raises(ValueError, match="a bad row"):
        bad = inputs.index_fill(0, torch.tensor(3), torch.nan)
        await pipeline.forward_backward(bad, target=target, loss_fn=mse_loss)
    for worker in workers:
        await stat_reaches(worker, "graphs", 0)
    assert (await pipeline.forward_backward(inputs, target=target, loss_fn=mse_loss)).isfinite()


async def test_bad_losses_say_what_is_wrong(workers):
    pipeline = await pipeline_of(workers, stack(2), 2)
    with pytest.raises(TypeError, match="a target is for loss_fn"):
        pipeline.forward_backward(batch(0), target=batch(1))
    for loss_fn, kind, message in [
        (None, ValueError, r"the last stage has to return one number.*\[3, 4\]"),
        (lambda output, _: output.sum().item(), TypeError, "not float"),
        (lambda output, _: output.sum().detach(), RuntimeError, "does not require gradients"),
    ]:
        with pytest.raises(kind, match=message):
            await pipeline.forward_backward(batch(0), loss_fn=loss_fn)


async def test_a_context_gets_the_gradients(workers):
    local = stack(2)
    pipeline = await pipeline_of(workers, local, 3)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, pipeline, lr=0.5)
    async with aiorpc.autograd.context() as context:
        await pipeline.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss)
        await assert_all_gradients(pipeline, local)  # Which are None.
        await optimizer.step(context)
    mse_loss(local(batch(0)), batch(1)).backward()
    torch.optim.SGD(local.parameters(), lr=0.5).step()
    assert_close(await pipeline.state_dict(), local.state_dict())


async def test_a_checkpoint_fits_the_unsplit_model_and_any_placement(workers):
    a, b, c = workers
    local = nn.Sequential(layer(0), nn.BatchNorm1d(4), nn.ReLU(), layer(1))
    blank = copy.deepcopy(local)
    local(batch(0))
    nn.init.ones_(local[3][0].weight)
    state = await (await pipeline_of([a, b, b, c], local, 2)).state_dict()
    assert list(state) == list(local.state_dict())
    assert state._metadata == local.state_dict()._metadata
    other = await pipeline_of([c, c, a, a], blank, 2)
    assert await other.load_state_dict(state) == ([], [])
    assert_close(await other.state_dict(), local.state_dict())

    state["4.weight"] = state.pop("3.0.weight")
    with pytest.raises(
        RuntimeError, match=r"Missing keys: \['3.0.weight'\]. Unexpected keys: \['4.weight'\]"
    ):
        await other.load_state_dict(state)
    assert await other.load_state_dict(state, strict=False) == (["3.0.weight"], ["4.weight"])


PADDED = torch.tensor([-100, -100, 1, -100, 0, 3, 2, 2])
CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2, 2.0])


@pytest.mark.parametrize(
    "loss_fn",
    [
        cross_entropy,
        nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1),
        functools.partial(nn.functional.nll_loss, weight=CLASS_WEIGHTS),
        lambda output, target: cross_entropy(output, target, reduction="sum") / (len(target) * 5 / 8),
    ],
    ids=["function", "module", "partial", "by hand"],
)
async def test_padding_and_class_weights_count_as_in_the_whole_batch(workers, loss_fn):
    local = stack(2)
    pipeline = await pipeline_of(workers, local, 4)
    (expected := loss_fn(local(batch(0, 8)), PADDED)).backward()
    assert_close(
        await pipeline.forward_backward(batch(0, 8), target=PADDED, loss_fn=loss_fn), expected.detach()
    )
    await assert_all_gradients(pipeline, local)
