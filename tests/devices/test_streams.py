"""A caller on a CUDA stream of its own sees what it would if the work were local."""

import asyncio

import pytest
import torch

import aiorpc
from tests.codec.support import round_trip
from tests.devices.test_values import echo
from tests.support import TOKEN

SIZE = 1 << 20


def fall_behind():
    """What is queued on the current stream after this starts half a second later."""
    torch.cuda._sleep(1 << 30)


def late(value, like):
    tensor = torch.zeros_like(like)
    fall_behind()
    return tensor.add_(value)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return late(grad, grad)


@pytest.fixture
def client(workers, cuda):
    with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True, device_map={cuda: cuda}) as client:
        # CUDA loads a kernel at its first use, and waits for all streams to do so.
        x = torch.ones(SIZE, device=cuda, requires_grad=True)
        aiorpc.backward(SlowBackward.apply(client.call(torch.mul, x, 2).wait()).sum()).wait()
        late(1, x.detach())
        torch.cuda.synchronize()
        yield client


@pytest.fixture
def side(cuda):
    yield torch.cuda.stream(torch.cuda.Stream())
    torch.cuda.synchronize()


def test_a_snapshot_waits_for_the_work_that_is_queued(client, cuda, side):
    async def send():
        with side:
            like = torch.empty(SIZE, device=cuda)
            return round_trip(late(3, like)), client.call(echo, late(3, like))

    at_once, from_the_loop = asyncio.run(send())
    assert (at_once == 3).all() and (from_the_loop.wait() == 3).all()


@pytest.mark.parametrize("size", [4, SIZE])
def test_a_result_is_not_overwritten_while_queued_work_needs_it(client, cuda, side, size):
    with side:
        sums = torch.zeros(8, size, device=cuda)
        for number, row in enumerate(sums):
            result = client.call(torch.full, [size], float(number), device=cuda).wait()
            if number == 0:
                fall_behind()
            row += result
            del result
        assert sums[:, 0].tolist() == list(range(8))


def test_backward_waits_for_seeds_that_are_queued(client, cuda, side):
    x = torch.ones(SIZE, device=cuda, requires_grad=True)
    y = client.call(torch.mul, x, 2).wait()
    with side:
        aiorpc.backward(y, late(3, y)).wait()
        assert (x.grad == 6).all()


@pytest.mark.parametrize("is_plain", [False, True])
def test_work_that_is_queued_after_backward_sees_the_gradients(client, cuda, side, is_plain):
    x = torch.ones(SIZE, device=cuda, requires_grad=True)
    loss = client.call(torch.mul, SlowBackward.apply(x), 2).wait().sum()
    torch.cuda.synchronize()
    with side:
        loss.backward() if is_plain else aiorpc.backward(loss).wait()
        assert x.grad.cpu().unique().tolist() == [2]


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_step_on_one_stream_has_its_gradients(client, cuda, side, is_plain):
    with side:
        x = torch.ones(SIZE, device=cuda, requires_grad=True)
        y = SlowBackward.apply(client.call(torch.mul, SlowBackward.apply(x), 2).wait())
        y.sum().backward() if is_plain else aiorpc.backward(y.sum()).wait()
        assert x.grad.cpu().unique().tolist() == [2]


def test_a_ref_and_a_streamed_argument_wait_for_the_work_that_is_queued(client, cuda, side):
    with side:
        like = torch.empty(SIZE, device=cuda)
        assert (client.call(echo, aiorpc.RRef(late(3, like)).by_value()).wait() == 3).all()
        ref = aiorpc.RRef(tensor := torch.zeros_like(like))
        add_late(tensor, 5)
        assert (client.call(echo, ref.by_value()).wait() == 5).all()
        assert (client.call(next, aiorpc.streamed([late(4, like)])).wait() == 4).all()


def add_late(tensor, value):
    tensor.add_(late(value, tensor))


def test_a_call_on_a_ref_of_this_process_keeps_its_place_on_the_stream(client, cuda, side):
    with side:
        ref = aiorpc.RRef(tensor := torch.zeros(SIZE, device=cuda))
        add_late(tensor, 1)
        ref.call("mul_", 2).wait()
        ref.call(add_late, 3).wait()
        assert tensor.cpu().unique().tolist() == [5]


async def test_a_fetched_module_that_trains_on_the_loop_sends_finished_gradients(workers, client, cuda, side):
    ref = workers[0].remote(torch.nn.Linear, 1, 1, bias=False)
    fetched = (await ref.to_here()).to(cuda)
    with side:
        SlowBackward.apply(3 * fetched.weight).sum().backward()
    assert await ref.call(lambda module: module.weight.grad.item()) == 3


def test_a_handler_may_compute_on_a_stream_that_it_then_waits_for(client, cuda):
    def on_its_own_stream(x):
        own, outer = torch.cuda.Stream(), torch.cuda.current_stream()
        with torch.cuda.stream(own):
            fall_behind()
            y = SlowBackward.apply(x * 2)
        outer.wait_stream(own)
        return y

    x = torch.ones(SIZE, device=cuda, requires_grad=True)
    y = client.call(on_its_own_stream, x).wait()
    y.sum().backward()
    assert (y == 2).all() and (x.grad == 2).all()
