import asyncio

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.autograd import passes
from aiorpc.autograd.passes import ambient_context
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import batch, gradients_of, layer
from tests.support import both_lanes, eventually

pytestmark = both_lanes

same = torch.testing.assert_close


def context_gradients(module, context_id=None):
    apart = passes.gradients_of(context_id or ambient_context.get())
    return {name: apart.get(parameter) for name, parameter in module.named_parameters()}


async def test_concurrent_trainers_keep_their_gradients_apart(workers):
    module, scale = workers[0].remote(layer, 0), batch(9).requires_grad_()

    async def train(seed):
        local, local_scale = layer(0), batch(9).requires_grad_()
        async with aiorpc.autograd.context() as context:
            for _ in range(2):
                hidden = module.remote("forward", batch(seed) * scale)
                await aiorpc.backward((await workers[1].call(torch.square, hidden.by_value())).sum())
                local(batch(seed) * local_scale).square().sum().backward()
            assert list(map(id, context.gradients())) == [id(scale)]
            same(context.gradients()[scale], local_scale.grad)
            same(await module.call(context_gradients), gradients_of(local))

    await asyncio.gather(*map(train, range(6)))
    assert scale.grad is None
    assert set((await module.call(gradients_of)).values()) == {None}


async def test_workers_forget_a_context_when_it_ends(workers):
    module = workers[0].remote(layer, 0)
    with aiorpc.autograd.context() as context:
        await context.backward((await module.call("forward", batch(0))).sum())
        assert None not in (await module.call(context_gradients)).values()

    async def is_forgotten():
        return set((await module.call(context_gradients, context.id)).values()) == {None}

    await eventually(is_forgotten)
    with pytest.raises(RuntimeError, match="not open"):
        context.gradients()


@pytest.mark.parametrize(
    "held", [None, lambda g: g, lambda g: g[1:], torch.Tensor.numpy], ids=["spare", "itself", "view", "numpy"]
)
@pytest.mark.parametrize("listings", [0, 1, 2], ids=["all leaves", "inputs", "inputs repeated"])
async def test_a_context_copies_a_gradient_only_if_something_else_uses_it(lane, held, listings):
    x, seen = torch.ones(4, requires_grad=True), []
    x.register_hook(lambda gradient: seen.extend([gradient.data_ptr(), held and held(gradient)]))
    async with aiorpc.autograd.context() as context:
        await aiorpc.backward((3 * x).sum(), inputs=[x] * listings or None)
        gradient = context.gradients()[x]
    same(gradient, torch.full([4], 3.0))
    assert (gradient.data_ptr() == seen[0]) == (held is None and hasattr(torch._C, "_storage_Use_Count"))


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["one tensor", "views"])
async def test_the_gradients_in_a_context_share_no_memory(lane, shape):
    x, y = (torch.ones(shape, requires_grad=True) for _ in range(2))
    async with aiorpc.autograd.context() as context:
        await aiorpc.backward((3 * (x.flatten() + y.flatten())).sum())
        context.gradients()[x].zero_()
        same(context.gradients()[y], torch.full(shape, 3.0))


async def test_a_gradient_that_is_zero_by_definition_can_be_written_to(lane):
    x = torch.ones(4, requires_grad=True)
    async with aiorpc.autograd.context() as context:
        await aiorpc.backward(x.sgn().sum())
        same(context.gradients()[x].add_(1), torch.ones(4))


def checkpointed(module, x, reentrant):
    return checkpoint(module, x, use_reentrant=reentrant)


async def test_only_the_modern_checkpoint_works_in_a_context(workers):
    local, module, x = layer(0), workers[0].remote(layer, 0), batch(0).requires_grad_()
    local(x).square().sum().backward()
    with aiorpc.autograd.context() as context:
        with pytest.raises(RuntimeError, match="use_reentrant"):
            await context.backward((await module.call(checkpointed, x, True)).square().sum())
        await context.backward((await module.call(checkpointed, x, False)).square().sum())
        same(await module.call(context_gradients), gradients_of(local))


def backward_inside(x):
    aiorpc.backward(x.detach().requires_grad_().sum()).wait()


async def test_a_handler_cannot_lose_gradients_in_its_callers_context(workers):
    with aiorpc.autograd.context(), pytest.raises(RuntimeError, match="Open one here"):
        await workers[0].call(backward_inside, batch(0))


@pytest.mark.parametrize("has_calls", [False, True])
def test_plain_backward_in_a_context_is_stepped(plain_workers, has_calls):
    local, head = torch.nn.Sequential(layer(0), layer(1)), layer(1)
    body = RemoteModule.create(plain_workers[0], layer, (0,)).wait()
    ours = DistributedOptimizer.create(torch.optim.SGD, [body, head], lr=0.1).wait()
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for seed in range(2):
        with aiorpc.autograd.context():
            head(body(batch(seed)).wait() if has_calls else batch(seed)).square().sum().backward()
            ours.step().wait()
        theirs.zero_grad()
        (local if has_calls else local[1])(batch(seed)).square().sum().backward()
        theirs.step()
    same([body.state_dict().wait(), head.state_dict()], [each.state_dict() for each in local])
    assert set(gradients_of(head).values()) == {None}


def test_plain_backward_without_calls_fills_grad_and_a_mixture_is_not_stepped(lane):
    head = layer(0)
    optimizer = DistributedOptimizer.create(torch.optim.SGD, [head], lr=0.1).wait()
    with aiorpc.autograd.context():
        head(batch(0)).sum().backward()
        assert None not in gradients_of(head).values()
    with aiorpc.autograd.context():
        head(batch(1)).sum().backward()
        with pytest.raises(RuntimeError, match="several contexts"):
            optimizer.step().wait()


def torch_step(module):
    torch.optim.SGD(module.parameters(), lr=0.1).step()


async def test_torchs_optimizer_does_not_pass_a_contexts_gradients_by(workers):
    body, head = workers[0].remote(layer, 0), layer(1)
    with aiorpc.autograd.context():
        await aiorpc.backward(head(await body.call("forward", batch(0))).sum())
        with pytest.raises(RuntimeError, match="in the gradient context"):
            torch_step(head)
        with pytest.raises(RuntimeError, match="in the gradient context"):
            await body.call(torch_step)


def test_a_reentrant_checkpoint_around_a_call_is_refused_in_a_context(plain_workers):
    y = checkpointed(lambda x: plain_workers[0].call(torch.sin, x).wait(), batch(0).requires_grad_(), True)
    with aiorpc.autograd.context(), pytest.raises(RuntimeError, match="use_reentrant=False"):
        y.sum().backward()


def step_with_a_closure(module, learn):
    module.zero_grad()
    torch.optim.LBFGS(module.parameters()).step(learn)


def step_with_zeros_in_grad(module, _):
    for each in module.parameters():
        each.grad = torch.zeros_like(each)
    torch_step(module)


@pytest.mark.parametrize(
    "tool",
    [
        step_with_a_closure,
        step_with_zeros_in_grad,
        lambda module, _: clip_grad_norm_(module.parameters(), 1.0),
    ],
)
def test_tools_that_read_grad_raise_in_a_context(plain_workers, tool):
    head = layer(0)

    def learn():
        (loss := plain_workers[0].call(torch.sum, head(batch(0))).wait()).backward()
        return loss

    with aiorpc.autograd.context(), pytest.raises(RuntimeError, match="in the gradient context"):
        learn()
        tool(head, learn)


def test_zero_grad_clears_a_context_whose_gradients_may_be_stepped_by_hand(plain_workers):
    head, local = layer(0), layer(0)
    with aiorpc.autograd.context() as context:
        for seed in range(2):
            head.zero_grad()
            plain_workers[0].call(torch.sum, head(batch(seed))).wait().backward()
        for each, grad in context.gradients().items():
            each.grad = grad.clone()
        torch_step(head)
    local(batch(1)).sum().backward()
    torch_step(local)
    same(head.state_dict(), local.state_dict())


def test_a_step_after_the_block_of_a_plain_backward_raises(plain_workers):
    body = RemoteModule.create(plain_workers[0], layer, (0,)).wait()
    optimizer = DistributedOptimizer.create(torch.optim.SGD, [body], lr=0.1).wait()
    with aiorpc.autograd.context():
        body(batch(0)).wait().sum().backward()
    with pytest.raises(RuntimeError, match="step inside its block"):
        optimizer.step()


@pytest.mark.heavy
async def test_a_handlers_own_backward_is_stepped_in_its_callers_context(lane):
    async with aiorpc.spawn(1) as (fresh,):  # Nothing has been recorded there.
        body, local = await RemoteModule.create(fresh, layer, (0,)), layer(0)
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, [body], lr=0.1)
        with aiorpc.autograd.context():
            await body.ref.call(lambda module, x: module(x).sum().backward(), batch(0))
            await optimizer.step()
        local(batch(0)).sum().backward()
        torch_step(local)
        same(await body.state_dict(), local.state_dict())
