"""What a leaf gets from a pass: its whole gradient, in its own layout, through its hooks."""

import asyncio
import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

import aiorpc
from aiorpc.autograd import Returned
from aiorpc.autograd.requests import Backward
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.autograd.test_contexts import context_gradients
from tests.nn.models import assert_same_state, batch, gradients_of, layer

same = torch.testing.assert_close


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("images", [torch.contiguous_format, torch.channels_last])
async def test_a_fused_step_in_a_context_equals_one_process(workers, weights, images):
    local = nn.Conv2d(2, 3, 2).to(memory_format=weights)
    remote = await RemoteModule.create(workers[0], copy.deepcopy(local))
    optimizer = await DistributedOptimizer.create(torch.optim.AdamW, [remote], lr=0.1, fused=True)
    with aiorpc.autograd.context():
        for x in torch.randn(2, 4, 2, 5, 5):
            x = x.contiguous(memory_format=images)
            await aiorpc.backward((await remote(x)).sin().sum())
            local(x).sin().sum().backward()
        await optimizer.step()
    torch.optim.AdamW(local.parameters(), lr=0.1, fused=True).step()
    await assert_same_state(remote, local)


async def test_a_named_input_gets_a_gradient_in_its_own_layout(workers):
    weight, factor = torch.randn(3, 4).t().requires_grad_(), torch.randn(4, 3)
    await aiorpc.backward((await workers[0].call(torch.mul, weight, 2) * factor).sum(), inputs=[weight])
    same(weight.grad, 2 * factor)
    assert weight.grad.stride() == weight.stride()


class Watched(nn.Linear):
    """Its hooks are not linear, so they give another result if they see a gradient in parts."""

    def __init__(self):
        super().__init__(4, 4)
        with torch.no_grad():
            self.weight.copy_(batch(7, 4) / 2), self.bias.fill_(0.1)
        self.seen = []

    def watch(self):
        seen = self.seen

        def squash(bias):
            seen.append("bias")
            bias.grad.tanh_()

        self.weight.register_hook(
            unserializable_hook(lambda grad: seen.append("weight") or grad.clamp(-1, 1))
        )
        self.bias.register_post_accumulate_grad_hook(unserializable_hook(squash))

    def recur(self, x):
        self.state = self(x + getattr(self, "state", 0))
        return self.state * 1


def apply(module, x):
    return module(x)


def call_on(ref, x):
    return ref.call("forward", x).wait()


USES = {
    "calls": lambda ref, other, x: ref.call("forward", x),
    "refs": lambda ref, other, x: ref.remote("forward", x).to_here(),
    "nested calls": lambda ref, other, x: other.call(call_on, ref, x),
    "copies": lambda ref, other, x: other.call(apply, ref.by_value(), x),
    "kept state": lambda ref, other, x: ref.call("recur", x),
}


@pytest.mark.parametrize("how", ["plain", "future", "context"])
@pytest.mark.parametrize("use", USES)
def test_a_workers_hooks_see_the_whole_gradient_once(plain_workers, use, how):
    ref, local = plain_workers[0].remote(Watched), Watched()
    ours, theirs = batch(0), batch(0)
    for _ in range(3):
        ours = USES[use](ref, plain_workers[1], ours).wait() + ref.call("forward", batch(1)).wait()
        theirs = (local.recur if use == "kept state" else local)(theirs) + local(batch(1))
    ref.call("watch").wait()  # After the forward, as one process allows.
    local.watch()
    theirs.square().mean().backward()
    with aiorpc.autograd.context() if how == "context" else contextlib.nullcontext():
        ours.square().mean().backward() if how == "plain" else aiorpc.backward(ours.square().mean()).wait()
        same(ref.call(context_gradients if how == "context" else gradients_of).wait(), gradients_of(local))
    assert sorted(ref.call(getattr, "seen").wait()) == ["bias", "weight"]


@pytest.mark.parametrize("use", ["nested calls", "copies"])
def test_the_callers_hooks_wait_for_calls_that_come_back(plain_workers, use):
    ours, theirs = Watched(), Watched()
    ours.watch(), theirs.watch()
    ref = aiorpc.RRef(ours)
    outputs = [USES[use](ref, worker, batch(seed)).wait() for seed, worker in enumerate(plain_workers)]
    (sum(outputs) * ours(batch(3))).mean().backward()
    (sum(theirs(batch(seed)) for seed in range(3)) * theirs(batch(3))).mean().backward()
    same(gradients_of(ours), gradients_of(theirs))
    assert sorted(ours.seen) == ["bias", "weight"]


async def test_hooks_run_for_a_copy_that_trains_on_the_loop(workers):
    ref, local = workers[0].remote(Watched), Watched()
    ref.call("watch"), local.watch()
    for module in (await ref.to_here(), local):
        module(batch(0)).square().sum().backward()
    same(await ref.call(gradients_of), gradients_of(local))


async def test_an_error_in_a_workers_hook_reaches_the_caller(workers):
    def refuse(_):
        raise ValueError("too steep")

    ref = workers[0].remote(Watched)
    await ref.call(lambda module: module.weight.register_hook(refuse) and None)
    with pytest.raises(ValueError, match="too steep"):
        await aiorpc.backward((await ref.call("forward", batch(0))).sum())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


async def test_an_argument_that_is_not_used_gives_its_leaves_nothing(workers):
    used, hooked, behind = (batch(seed).requires_grad_() for seed in range(3))
    hooked.register_hook(unserializable_hook(lambda grad: grad.clamp(-1, 1)))
    loss = await workers[0].call(
        lambda x, *_: x.sum(), Doubled.apply(used), hooked, Doubled.apply(behind).sin()
    )
    await aiorpc.backward(loss)
    same([used.grad, hooked.grad, behind.grad], [torch.full_like(used, 2), None, None])


def halving(module):
    module.register_forward_hook(lambda module, args, output: output / 2)
    module.weight.register_hook(lambda grad: grad / 2)
    module.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad / 2))
    return module


def learn(module):
    module(batch(0)).square().sum().backward()
    return gradients_of(module)


@pytest.mark.filterwarnings("ignore:.*is copied with it")
async def test_hooks_that_travel_with_a_module_act_once(workers):
    worker, expected = workers[0], learn(halving(Watched()))
    placed = await RemoteModule.create(worker, halving(Watched()))
    await aiorpc.backward((await placed(batch(0))).square().sum())
    same(await placed.ref.call(gradients_of), expected)

    await aiorpc.backward((await worker.call(apply, passed := halving(Watched()), batch(0))).square().sum())
    same(gradients_of(passed), expected)

    same([await worker.call(learn, taught := halving(Watched())), gradients_of(taught)], [expected] * 2)

    owned = worker.remote(lambda: halving(Watched()))
    await aiorpc.backward((fetched := await owned.to_here())(batch(0)).square().sum())
    same([await owned.call(gradients_of), gradients_of(fetched)], [expected] * 2)


async def test_ddp_in_a_handler_reduces_the_gradient_of_all_its_calls(workers):
    local = layer(0)
    async with aiorpc.process_group(workers[:2]):
        refs = [each.remote(lambda: nn.parallel.DistributedDataParallel(layer(0))) for each in workers[:2]]
        outputs = []
        for first in (0, 2):
            outputs += await asyncio.gather(
                *(ref.call("forward", batch(first + at)) for at, ref in enumerate(refs))
            )
        await aiorpc.backward(sum(outputs).sum())
        (sum(local(batch(seed)) for seed in range(4)).sum() / 2).backward()
        for ref in refs:
            same(await ref.call(lambda ddp: gradients_of(ddp.module)), gradients_of(local))


def stepping_in_backward():
    module = layer(0)
    for parameter in module.parameters():
        optimizer = torch.optim.Adam([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    return module


async def test_an_optimizer_in_a_hook_steps_once_for_a_layer_that_is_called_twice(workers):
    remote, local = await RemoteModule.create(workers[0], stepping_in_backward), stepping_in_backward()
    for seed in range(2):
        await aiorpc.backward((await remote(await remote(batch(seed)))).square().sum())
        local(local(batch(seed))).square().sum().backward()
    await assert_same_state(remote, local)


async def test_a_handlers_backward_fills_the_grad_of_its_argument(workers):
    def saliency(x):
        for _ in range(2):
            x.square().sum().backward()
        return x.grad

    x = batch(0).requires_grad_()
    same([await workers[0].call(saliency, x), x.grad], [4 * x.detach()] * 2)


async def test_a_handlers_backward_reaches_a_module_that_it_has_converted(workers):
    passed, local = layer(0), layer(0)
    await workers[0].call(lambda module: module.double()(batch(0).double()).sum().backward(), passed)
    local(batch(0)).sum().backward()
    same(gradients_of(passed), gradients_of(local))


def read_pair(call, message, *_):
    """As such a client does, which has no second request."""
    grads, _ = message.decoder(call.connection.receiving).value(())
    return Returned(grads, {}, None)


async def test_hooks_run_within_the_request_for_a_client_of_the_public_protocol(monkeypatch):
    served, service = Watched(), aiorpc.Service()
    served.watch()
    service.expose(lambda x: served(x), name="apply", grad=True)
    async with aiorpc.serve(service) as server:
        monkeypatch.setattr("aiorpc.runtime.endpoint.REVISION", 0)
        monkeypatch.setattr(Backward, "read", read_pair)
        async with aiorpc.connect(server.address) as client:
            await aiorpc.backward((await client.call("apply", batch(0))).square().sum())
    (local := Watched()).watch()
    local(batch(0)).square().sum().backward()
    same(gradients_of(served), gradients_of(local))
