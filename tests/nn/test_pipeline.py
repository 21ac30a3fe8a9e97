import asyncio
import threading

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from tests.nn.models import assert_same_gradients, batch, layer
from tests.support import PATIENCE, TOKEN


async def pipeline_of(workers, modules, microbatches):
    stages = [await RemoteModule.create(worker, each) for worker, each in zip(workers, modules, strict=False)]
    return Pipeline(stages, microbatches=microbatches)


@pytest.mark.parametrize(("rows", "microbatches"), [(6, 1), (7, 3), (2, 4)])
async def test_outputs_and_gradients_match_one_process(workers, rows, microbatches):
    local = nn.Sequential(layer(0), nn.ReLU(inplace=True), layer(1), layer(2))
    local[0][2] = nn.Identity()
    a, b, c = workers
    pipeline = await pipeline_of([a, b, b, c], local, microbatches)
    ours, theirs = batch(0, rows).requires_grad_(), batch(0, rows).requires_grad_()
    output = await pipeline(ours)
    torch.testing.assert_close(output, local(theirs))
    await aiorpc.backward(output.square().sum())
    local(theirs).square().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    for stage, module in zip(pipeline.stages, local, strict=True):
        await assert_same_gradients(stage, module)


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layer(0)

    def forward(self, inputs, scale, *, targets):
        return self.layer(inputs) * scale, targets


class Loss(nn.Module):
    def forward(self, outputs, targets):
        return {"loss": (outputs - targets).square().mean(), "outputs": outputs, "rows": len(outputs)}


async def test_tuples_unpack_and_scalars_stack(workers):
    body = Body()
    pipeline = await pipeline_of(workers, [body, Loss()], 3)
    result = await pipeline(batch(0), 2.0, targets=batch(1))
    expected = Loss()(*body(batch(0), 2.0, targets=batch(1)))
    assert (result["loss"].shape, result["rows"]) == ((3,), [2, 2, 2])
    torch.testing.assert_close(result["outputs"], expected["outputs"])
    await aiorpc.backward(result["loss"].mean())
    expected["loss"].backward()
    await assert_same_gradients(pipeline.stages[0], body)


async def test_activations_do_not_pass_through_the_caller(workers):
    wide = 1 << 16
    async with (
        aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as a,
        aiorpc.connect(workers[1].address, token=TOKEN, allow_code=True) as b,
    ):
        pipeline = await pipeline_of([a, b], [nn.Linear(4, wide), nn.Linear(wide, 1)], 2)
        before = (await a.stats())["bytes_sent"], traffic(a) + traffic(b)
        await aiorpc.backward((await pipeline(batch(0))).sum())
        assert (await a.stats())["bytes_sent"] - before[0] > 6 * wide * 4
        assert traffic(a) + traffic(b) - before[1] < wide


def traffic(client):
    stats = client._dialer.endpoint.stats()
    return stats["bytes_sent"] + stats["bytes_received"]


class Meeting(nn.Module):
    """Waits, in one microbatch of each pass, until the other stage is at work too."""

    def __init__(self, barrier, forward_at, backward_at):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.barrier, self.forward_at, self.backward_at = barrier, forward_at, backward_at
        self.backward_order = []

    def forward(self, inputs):
        index = int(inputs)
        if index == self.forward_at:
            self.barrier.call(wait_at).wait()
        outputs = inputs * self.weight
        outputs.register_hook(lambda _: self.on_backward(index))
        return outputs * 1

    def on_backward(self, index):
        self.backward_order.append(index)
        if index == self.backward_at:
            self.barrier.call(wait_at).wait()


async def wait_at(barrier):
    await asyncio.to_thread(barrier.wait, PATIENCE)


async def test_stages_overlap_in_both_passes(workers):
    barrier = workers[2].remote(threading.Barrier, 2)
    first = await RemoteModule.create(workers[0], Meeting, (barrier, 1, 3))
    second = await RemoteModule.create(workers[1], Meeting, (barrier, 0, 2))
    output = await Pipeline([first, second], microbatches=4)(torch.arange(4.0))
    await aiorpc.backward(output.sum())
    for stage in (first, second):
        assert await stage.ref.call(getattr, "backward_order") == [3, 2, 1, 0]


async def test_inference_records_nothing(workers):
    pipeline = await pipeline_of(workers, [layer(0), nn.Dropout(0.5)], 2)
    pipeline.eval()
    with torch.no_grad():
        pending = pipeline(batch(0))
    output = await pending
    assert not output.requires_grad
    torch.testing.assert_close(output, layer(0)(batch(0)))


async def test_a_failure_in_any_stage_reaches_the_caller(workers):
    pipeline = await pipeline_of(workers, [layer(0), layer(1, inputs=3), layer(2)], 3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        await pipeline(batch(0))


async def test_bad_arguments_say_what_is_wrong(workers):
    pipeline = await pipeline_of(workers, [layer(0)], 2)
    with pytest.raises(ValueError, match=r"differ in dimension 0: \[2, 6\]"):
        pipeline(batch(0), batch(0, 2))
    with pytest.raises(ValueError, match="needs a tensor"):
        pipeline(3)
    with pytest.raises(ValueError, match="positive int"):
        Pipeline(pipeline.stages, microbatches=0)
    with pytest.raises(ValueError, match="at least one stage"):
        Pipeline([], microbatches=1)
    with pytest.raises(TypeError, match="not ReLU"):
        Pipeline([nn.ReLU()], microbatches=1)
