"""Graphs that pass from one call to the next through what a worker keeps."""

import asyncio
import gc
import os
import queue
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from tests.autograd.test_backward import gradient, leaf, same
from tests.nn.models import batch, gradients_of, layer
from tests.support import PATIENCE, TOKEN, eventually


class Shelf:
    def put(self, x):
        self.kept = x.sin()

    def put_and_fail(self, x):
        self.put(x)
        raise KeyError("after all")

    def keep(self, value):
        self.kept = value

    def weigh(self, y):
        kept = self.kept.to_here().wait() if isinstance(self.kept, aiorpc.RRef) else self.kept
        return (kept * y).sum()


class Cell(nn.Module):
    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(batch(0).shape, generator=generator))
        self.state, self.backwards = torch.zeros(()), 0

    def forward(self, x):
        self.state = (self.weight * (x + self.state)).tanh()
        self.state.register_hook(weak_counter(self))
        return self.state * 2

    def truncate(self):
        self.state = self.state.detach()


def weak_counter(cell):
    cell = weakref.ref(cell)
    return lambda _: setattr(cell(), "backwards", cell().backwards + 1)


def remote_cells(workers, count):
    refs = [workers[index].remote(Cell, index) for index in range(count)]
    return refs, [lambda x, ref=ref: ref.call("forward", x).wait() for ref in refs]


def unrolled(cells, x, steps, feeds_back):
    loss, value = 0, x
    for step in range(steps):
        value = value.sin() if feeds_back else x * step
        for cell in cells:
            value = cell(value)
        loss = loss + value.square().mean()
    return loss


async def test_backward_reaches_the_call_that_stored_a_tensor(workers):
    shelf, x, y = workers[0].remote(Shelf), leaf(0), leaf(1)
    await shelf.call("put", x.exp())
    loss = await shelf.call("weigh", y)
    same((await aiorpc.grad(loss, x, retain_graph=True))[0], gradient(lambda x: x.exp().sin() * y.detach()))
    assert x.grad is None
    await aiorpc.backward(loss)
    same([x.grad, y.grad], [gradient(lambda x: x.exp().sin() * y.detach()), x.exp().sin()])


async def test_a_call_that_failed_may_have_stored_one(workers):
    shelf, x = workers[0].remote(Shelf), leaf()
    with pytest.raises(KeyError):
        await shelf.call("put_and_fail", x)
    await aiorpc.backward(await shelf.call("weigh", 1))
    same(x.grad, x.cos())


async def test_a_stored_ref_leads_to_its_producer_which_the_caller_has_dropped(workers):
    shelf, x = workers[0].remote(Shelf), leaf()
    await shelf.call("keep", workers[1].remote(torch.sin, x))
    await aiorpc.backward(await shelf.call("weigh", 3))
    same(x.grad, 3 * x.cos())


async def test_the_tensor_may_come_from_another_client(workers):
    shelf, x = workers[0].remote(Shelf), leaf()
    async with aiorpc.connect(workers[1].address, token=TOKEN, allow_code=True) as other:
        await other.call(lambda shelf, x: shelf.call("put", x.exp()), shelf, x)
        await aiorpc.backward(await shelf.call("weigh", 1))
    same(x.grad, gradient(lambda x: x.exp().sin()))


async def test_backward_raises_if_that_client_has_gone(workers):
    shelf = workers[0].remote(Shelf)
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as other:
        await other.call(lambda shelf, x: shelf.local_value().put(x), shelf, leaf())
    with pytest.raises(aiorpc.RemoteError, match="closed the connection"):
        await aiorpc.backward(await shelf.call("weigh", 1))


async def test_the_gradient_passes_through_a_relay(workers):
    def make(peer):
        return aiorpc.current().peers[peer].remote(Shelf)

    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as only:
        shelf, x = await only.call(make, workers[1].name), leaf()
        await shelf.call("put", x)
        (slope,) = await aiorpc.grad(await shelf.call("weigh", x), x, create_graph=True)
        await aiorpc.backward(slope.sum())
    same([slope, x.grad], [x.sin() + x * x.cos(), 2 * x.cos() - x * x.sin()])


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(("layers", "feeds_back"), [(1, False), (3, False), (1, True), (2, True)])
def test_a_recurrent_state_trains_as_in_one_process(plain_workers, layers, feeds_back, needs_gradient):
    refs, ours = remote_cells(plain_workers, layers)
    theirs, steps = [Cell(index) for index in range(layers)], 25
    x, y = (batch(0).requires_grad_(needs_gradient) for _ in range(2))
    for _ in range(2):
        unrolled(ours, x, steps, feeds_back).backward()
        unrolled(theirs, y, steps, feeds_back).backward()
        for ref, cell in zip(refs, theirs, strict=True):
            ref.call("truncate").wait()
            cell.truncate()
    same(x.grad, y.grad, rtol=1e-3, atol=1e-3)
    same(
        [ref.call(gradients_of).wait() for ref in refs], list(map(gradients_of, theirs)), rtol=1e-3, atol=1e-3
    )
    assert {ref.call(getattr, "backwards").wait() for ref in refs} == {2 * steps}


class ClippingCell(Cell):
    def forward(self, x):
        result = super().forward(x)
        self.state.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return result


def test_a_hook_sees_the_whole_gradient_of_a_state(plain_workers):
    refs = [plain_workers[index].remote(ClippingCell, index) for index in range(2)]
    x, y = (batch(0).requires_grad_() for _ in range(2))
    theirs = [ClippingCell(0), ClippingCell(1)]
    unrolled([lambda x, ref=ref: ref.call("forward", x).wait() for ref in refs], x, 5, True).backward()
    unrolled(theirs, y, 5, True).backward()
    same(x.grad, y.grad)


async def test_a_closure_over_a_result_gets_its_gradient_once(workers):
    shelf, x, seen = workers[0].remote(Shelf), leaf(), []
    hidden = await workers[1].call(torch.exp, x)
    hidden.grad_fn.register_prehook(seen.append)
    await shelf.call(lambda shelf: shelf.put(hidden))
    weight = await shelf.call("weigh", 1)
    await aiorpc.backward(
        await workers[0].call(lambda weight: (weight * hidden).sum(), weight) + hidden.sum()
    )
    same(x.grad, gradient(lambda x: x.exp().sin().sum() * x.exp() + x.exp()))
    assert len(seen) == 1


async def test_passes_that_overlap_and_share_a_closure(workers):
    x = leaf()

    async def run():
        shelves = [each.remote(Shelf) for each in workers[:2]]
        await shelves[0].call(lambda shelf: shelf.put(x))
        await shelves[1].call(lambda shelf, y: shelf.put(x * y), await shelves[0].call("weigh", 1))
        await aiorpc.backward(await shelves[1].call("weigh", 1))

    await asyncio.gather(*[run() for _ in range(8)])
    same(x.grad, 8 * gradient(lambda x: (x * x.sin().sum()).sin()), rtol=1e-3, atol=1e-3)


def test_a_handlers_reentrant_checkpoint_may_use_an_argument_that_is_no_input(plain_workers):
    def put(shelf, x, y):
        shelf.kept = checkpoint(lambda x: x * y, x.sin(), use_reentrant=True)

    shelf, x, y = plain_workers[0].remote(Shelf), leaf(0), leaf(1)
    shelf.call(put, x, y.exp()).wait()
    shelf.call("weigh", 1).wait().backward()
    same([x.grad, y.grad], [x.cos() * y.exp(), x.sin() * y.exp()])


async def test_one_call_in_flight_is_enough():
    async with aiorpc.spawn(1, limits=aiorpc.Limits(max_calls_in_flight=1)) as (worker,):
        shelf, x = worker.remote(Shelf), leaf()
        await shelf.call("put", x)
        await aiorpc.backward(await shelf.call("weigh", 1))
    same(x.grad, x.cos())


def test_a_state_that_was_not_detached_raises_in_the_next_step(plain_workers):
    _, cells = remote_cells(plain_workers, 1)
    unrolled(cells, leaf(), 3, False).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        unrolled(cells, leaf(), 3, False).backward()


async def test_a_queue_between_running_handlers(workers):
    def drain(inbox, count):
        return sum(inbox.local_value().get(timeout=PATIENCE).sin().sum() for _ in range(count))

    async def fill(inbox, x):
        await asyncio.gather(*[inbox.call("put", row * 2) for row in x])

    inbox, x = workers[1].remote(queue.Queue), leaf()
    total = workers[1].call(drain, inbox, len(x))
    await workers[0].call(fill, inbox, x)
    await aiorpc.backward(await total)
    same(x.grad, gradient(lambda x: (2 * x).sin()))


async def test_a_handlers_own_backward_reaches_its_caller(workers):
    x = leaf()
    await workers[0].call(lambda x: x.sin().sum().backward(), x.exp())
    same(x.grad, gradient(lambda x: x.exp().sin()))


async def test_a_handlers_own_grad_ends_at_its_arguments(workers):
    x, seen = leaf(), []
    x.register_hook(seen.append)
    same(await workers[0].call(lambda x: torch.autograd.grad(x.sin().sum(), x)[0], x * 1), x.cos())
    assert not seen


async def test_a_module_argument_gets_the_gradient_of_what_it_made(workers):
    shelf, ours, theirs = workers[0].remote(Shelf), layer(0), layer(0)
    await shelf.call(lambda shelf, module: shelf.put(module(batch(0))), ours)
    await aiorpc.backward(await shelf.call("weigh", 1))
    theirs(batch(0)).sin().sum().backward()
    same(gradients_of(ours), gradients_of(theirs))


def test_a_reentrant_checkpoint_may_surround_a_call_of_such_a_pass(plain_workers):
    a, b, _ = plain_workers
    shelf, x = a.remote(Shelf), leaf()
    shelf.call("put", checkpoint(lambda x: b.call(torch.exp, x).wait(), x, use_reentrant=True)).wait()
    shelf.call("weigh", x).wait().backward()
    same(x.grad, gradient(lambda x: x.exp().sin() * x))


async def test_an_error_in_the_earlier_call_reaches_the_root_and_the_next_pass_works(workers):
    def refuse(_):
        raise ValueError("no gradient today")

    shelf, x = workers[0].remote(Shelf), leaf()
    await shelf.call("put", x * 2)
    handle = x.register_hook(refuse)
    loss = await shelf.call("weigh", 1)
    with pytest.raises(ValueError, match="no gradient today"):
        await aiorpc.backward(loss, retain_graph=True)
    handle.remove()
    await aiorpc.backward(loss)
    same(x.grad, 2 * (2 * x).cos())


async def test_the_callers_history_lasts_as_long_as_the_worker_needs_it(workers):
    shelf, x = workers[0].remote(Shelf), leaf()
    await shelf.call("put", x.exp())
    watched = weakref.ref(x)
    del x
    await shelf.call("weigh", 1)
    gc.collect()
    assert watched() is not None
    await shelf.call("keep", None)
    await eventually(lambda: watched() is None, "the release of the history")


async def test_a_worker_that_dies_in_the_pass_fails_it_and_the_others_go_on(workers):
    def put_and_doom(shelf, x):
        shelf.put(x)
        shelf.kept.register_hook(lambda _: os._exit(1))

    async with aiorpc.spawn(1) as (doomed,):
        first, second, x = workers[0].remote(Shelf), doomed.remote(Shelf), leaf()
        await first.call("put", x)
        await second.call(put_and_doom, await first.call("weigh", 1))
        with pytest.raises(aiorpc.Disconnected):
            await aiorpc.backward(await second.call("weigh", 1))
    assert x.grad is None
    await aiorpc.backward(await first.call("weigh", 1))
    same(x.grad, x.cos())


def clipped(tensor):
    tensor.register_hook(torch.utils.hooks.unserializable_hook(lambda grad: grad.clamp(-1, 1)))
    return tensor


@pytest.mark.parametrize("way", ["attribute", "callback", "ref", "result"])
async def test_a_captured_tensor_that_is_kept_as_it_is_leads_to_its_history(workers, way):
    shelf, x = workers[0].remote(Shelf), leaf()
    hidden = x.exp()
    if way == "attribute":
        await shelf.call(lambda shelf: shelf.keep(hidden))
        loss = await shelf.call("weigh", 1)
    elif way == "callback":
        await shelf.call("keep", lambda: hidden.sum())
        loss = await shelf.call(lambda shelf: shelf.kept())
    elif way == "ref":
        loss = (await workers[0].remote(lambda: hidden).to_here()).sum()
    else:
        await shelf.call("put", x)
        loss = (await workers[0].call(lambda: hidden)).sum() + await shelf.call("weigh", 0)
    await aiorpc.backward(loss)
    same(x.grad, x.exp())


async def test_a_captured_leafs_hook_sees_its_whole_gradient(workers):
    shelf, x = workers[0].remote(Shelf), clipped(leaf())
    await shelf.call(lambda shelf: shelf.put(x))
    await aiorpc.backward(await shelf.call("weigh", 1) + x.sum())
    same(x.grad, (x.cos() + 1).clamp(-1, 1))
    (slope,) = await aiorpc.grad(await workers[0].call(lambda: x.sin().sum()) + x.sum(), x, create_graph=True)
    same(slope, x.grad)


async def test_a_workers_own_history_runs_once_for_two_calls(workers):
    def prepare(shelf):
        shelf.weight = leaf()
        shelf.keep(clipped(shelf.weight + 1))

    shelf = workers[0].remote(Shelf)
    await shelf.call(prepare)
    await aiorpc.backward(await shelf.call("weigh", 0.8) + await shelf.call("weigh", 0.8))
    same(await shelf.call(lambda shelf: shelf.weight.grad), torch.ones_like(leaf()))


async def test_a_handlers_grad_follows_a_result_that_came_back_as_an_argument(workers):
    shelf = workers[0].remote(Shelf)
    await shelf.call(lambda shelf: shelf.keep(leaf()))
    result = await shelf.call(lambda shelf: shelf.kept.exp())
    (found,) = await shelf.call(lambda shelf, y: torch.autograd.grad(shelf.weigh(y), shelf.kept), result)
    same(found, gradient(lambda x: x * x.exp()))


async def test_backward_with_inputs_runs_their_hooks(workers):
    shelf, x, seen = workers[0].remote(Shelf), leaf(), []
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    await shelf.call("put", x * 1)
    await aiorpc.backward(await shelf.call("weigh", 1), inputs=[x])
    same(seen, [x.cos()])


@pytest.mark.parametrize("way", ["argument", "closure", "checkpoint"])
@pytest.mark.parametrize("needs_gradient", [False, True])
async def test_a_handlers_own_backward_reaches_a_module(workers, way, needs_gradient):
    def learn(module, x, way=way):
        x = x * torch.ones((), requires_grad=True)
        (
            checkpoint(module, x, use_reentrant=True) if way == "checkpoint" else module(x)
        ).square().sum().backward()
        return gradients_of(module)

    ours, x, expected = layer(0), batch(0).requires_grad_(needs_gradient), learn(layer(0), batch(0))
    pending = (
        workers[0].call(lambda x: learn(ours, x), x) if way == "closure" else workers[0].call(learn, ours, x)
    )
    same([await pending, gradients_of(ours)], [expected] * 2)


async def test_a_handler_can_train_its_copy_of_a_module(workers):
    def train(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for seed in range(3):
            optimizer.zero_grad()
            module(batch(seed)).square().sum().backward()
            optimizer.step()
        return module.state_dict()

    same(await workers[0].call(train, layer(0)), train(layer(0)))


async def test_a_kept_reentrant_checkpoint_reaches_a_module_argument(workers):
    shelf, ours, theirs = workers[0].remote(Shelf), layer(0), layer(0)
    await shelf.call(
        lambda shelf, module, x: shelf.put(checkpoint(module, x, use_reentrant=True)), ours, leaf()
    )
    await aiorpc.backward(await shelf.call("weigh", 1))
    theirs(batch(0)).sin().sum().backward()
    same(gradients_of(ours), gradients_of(theirs))


class Scale:
    def __init__(self, factor):
        self.kept = factor

    keep, weigh = Shelf.keep, Shelf.weigh


@pytest.mark.parametrize("way", ["constructor", "method"])
async def test_a_kept_leaf_gets_the_gradient_of_each_pass_until_it_is_changed(workers, way):
    x = leaf()
    scale = workers[0].remote(Scale, x if way == "constructor" else None)
    if way == "method":
        await scale.call("keep", x)
    for factor in (1, 2):
        await aiorpc.backward(await scale.call("weigh", factor))
    same(x.grad, torch.full_like(x, 3))
    torch.optim.SGD([x], lr=0.1).step()
    with pytest.raises(RuntimeError, match="has kept an argument"):
        await aiorpc.backward(await scale.call("weigh", 1))


@pytest.mark.parametrize(
    "step", [lambda x: torch.optim.SGD([x], lr=0.1, fused=True).step(), lambda x: x.data.sub_(x.grad)]
)
async def test_a_kept_argument_raises_after_a_step_that_leaves_its_version(workers, step):
    kept = workers[0].remote(lambda x: x, x := torch.ones(3, requires_grad=True))
    await aiorpc.backward(await kept.call(torch.sum))
    step(x)
    with pytest.raises(RuntimeError, match="has kept an argument"):
        await aiorpc.backward(await kept.call(torch.sum))
