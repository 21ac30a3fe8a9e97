"""Gradients find their way back through modules, objects and jagged tensors."""

import asyncio
import collections
import copy
import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc import RRef
from aiorpc.nn import RemoteModule
from aiorpc.utils import objects
from tests.nn.models import assert_same_gradients, batch, gradients_of, layer
from tests.support import TOKEN, stat_reaches

same = torch.testing.assert_close


def loss_of(model, seed=0):
    return model(batch(seed)).square().sum()


async def test_each_use_of_a_module_by_value_counts(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    losses = [await worker.call(loss_of, remote.ref.by_value(), seed) for seed, worker in enumerate(workers)]
    await aiorpc.backward(sum(losses))
    sum(loss_of(local, seed) for seed in range(3)).backward()
    await assert_same_gradients(remote, local)


@pytest.mark.parametrize(
    "get", [RRef.to_here, lambda ref: ref.call(lambda module: {"it": RRef(module).by_value()})]
)
@pytest.mark.parametrize("is_plain", [False, True])
async def test_a_fetched_module_trains_here_and_sends_its_gradients_on(workers, get, is_plain):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    fetched = await get(remote.ref)
    fetched = fetched["it"] if isinstance(fetched, dict) else fetched
    for each in (fetched, local):
        each[0].weight.register_hook(lambda grad: grad * 3)
    for seed in range(2):
        loss_of(fetched, seed).backward() if is_plain else await aiorpc.backward(loss_of(fetched, seed))
        loss_of(local, seed).backward()
        await assert_same_gradients(remote, local)
    same(gradients_of(fetched), gradients_of(local))
    assert all(each.is_leaf for each in fetched.parameters())


async def test_a_fetched_module_that_is_passed_on_keeps_its_link(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    await aiorpc.backward(loss_of(await workers[1].call(nn.Sequential, remote.ref.by_value())))
    loss_of(local).backward()
    await assert_same_gradients(remote, local)


async def test_steps_on_the_loop_share_a_request_and_stay_behind_the_optimizer(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    optimizer = await aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.1)
    fetched = await remote.ref.to_here()
    loss_of(fetched).backward()
    optimizer.zero_grad()
    for seed in range(20):
        loss_of(fetched, seed).backward()
        loss_of(local, seed).backward()
    assert len(workers[0]._dialer.latest.sent) == 3
    await assert_same_gradients(remote, local)


async def test_what_a_copy_sends_on_is_not_its_own_grad(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    fetched = await remote.ref.to_here()
    late = batch(0).requires_grad_()
    late.register_post_accumulate_grad_hook(lambda _: fetched.zero_grad(set_to_none=False))
    await aiorpc.backward(fetched(late * 1).square().sum())
    loss_of(local).backward()
    await assert_same_gradients(remote, local)


async def test_a_copy_is_on_its_own_without_gradients_and_for_grad(workers):
    remote = await RemoteModule.create(workers[0], layer, (0,))
    await aiorpc.backward(loss_of(await remote.ref.with_options(grad=False).to_here()))
    await aiorpc.backward(loss_of(await remote.ref.call(lambda module: module)))
    fetched = await remote.ref.to_here()
    await aiorpc.grad(loss_of(fetched), fetched[0].weight)
    torch.autograd.grad(loss_of(fetched), fetched[0].weight)
    await assert_same_gradients(remote, layer(0))


async def test_a_copy_outlives_its_original_and_its_connection(workers):
    built = await workers[0].call(layer, 0)
    await stat_reaches(workers[0], "graphs", 0)
    dropped = await workers[0].remote(layer, 0).to_here()
    await stat_reaches(workers[0], "rrefs", 0)
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        orphan = await (kept := client.remote(layer, 0)).to_here()
    del kept
    loss_of(expected := layer(0)).backward()
    for each in (built, dropped, orphan):
        await aiorpc.backward(loss_of(each))
        same(gradients_of(each), gradients_of(expected))


async def test_a_copy_raises_if_its_link_ends_while_the_original_may_live(workers):
    ref = workers[0].remote(layer, 0)
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        await workers[0].call(lend, ref)
        cut_off = await (await client.call(borrow)).to_here()
    resized, outdated = await ref.to_here(), await ref.to_here()
    resized[0].weight.data = resized[0].weight.data[:, :2]
    await ref.call(replace_last_bias)
    for loss in (loss_of(cut_off), resized[0].weight.sum(), loss_of(outdated)):
        with pytest.raises(RuntimeError, match=r"cannot reach its original.*grad=False"):
            await aiorpc.backward(loss)
    await aiorpc.backward(loss_of(copy.deepcopy(cut_off)))
    await assert_same_gradients(RemoteModule(ref), layer(0))


_lent = []


def lend(ref):
    _lent.append(ref)


def borrow():
    return _lent.pop()


def replace_last_bias(module):
    module[1].bias = nn.Parameter(module[1].bias.detach())


PUSHES = {
    "as they are": lambda grads: grads,
    "one": lambda grads: grads[0],
    "cloned": lambda grads: {str(at): grad.clone() for at, grad in enumerate(grads)},
    "scaled": lambda grads: [batch(0), *(grad / 3 for grad in grads)],
    "flat": lambda grads: torch.cat([grad.flatten() for grad in grads]),
    "arrays": lambda grads: [grad.numpy().copy() for grad in grads],
}


def gradients_to_push(module, how):
    aiorpc.backward(loss_of(module)).wait()
    return PUSHES[how]([each.grad for each in module.parameters()])


@pytest.mark.parametrize("how", PUSHES)
def test_a_linked_copys_gradients_are_not_sent_a_second_time(plain_workers, how):
    ref = plain_workers[0].remote(layer, 0)
    fetched = ref.to_here().wait()
    pushed = gradients_to_push(fetched, how)
    ref.call("load_state_dict", fetched.state_dict()).wait()
    with pytest.raises(aiorpc.SerializationError, match="grad=False"):
        ref.call(lambda module, pushed: None, pushed).wait()
    with pytest.raises(aiorpc.SerializationError, match="grad=False"):
        plain_workers[1].call(gradients_to_push, ref.by_value(), how).wait()
    unlinked = ref.with_options(grad=False).to_here().wait()
    ref.call(lambda module, pushed: None, gradients_to_push(unlinked, how)).wait()


async def test_a_fetched_modules_gradients_stay_in_their_context(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    optimizer = await aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.1)
    with aiorpc.autograd.context():
        await aiorpc.backward(loss_of(await remote.ref.to_here()))
        await assert_same_gradients(remote, local)
        await optimizer.step()
    loss_of(local).backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    same(await remote.state_dict(), local.state_dict())


async def test_a_module_argument_may_be_passed_on_by_ref(workers):
    def pass_on(module):
        return aiorpc.current().peers["worker1"].call(loss_of, RRef(module).by_value()).wait() + loss_of(
            module, 1
        )

    ours, theirs = layer(0), layer(0)
    loss = await workers[0].call(pass_on, ours)
    (loss_of(theirs) + loss_of(theirs, 1)).backward()
    expected = [each.grad for each in theirs.parameters()]
    same(await aiorpc.grad(loss, list(ours.parameters()), retain_graph=True), expected)
    with aiorpc.autograd.context() as context:
        await context.backward(loss, retain_graph=True)
        same([context.gradients()[each] for each in ours.parameters()], expected)
    await aiorpc.backward(loss)
    same(gradients_of(ours), gradients_of(theirs))


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


@dataclasses.dataclass
class Derived:
    source: object

    def __post_init__(self):
        self.tensor, self.source = self.source, None


def cyclic(tensor):
    holder = types.SimpleNamespace(tensor=tensor)
    holder.itself = [holder]
    return holder


HOLDERS = {
    "distribution": (lambda t: torch.distributions.Normal(t, 1.0), lambda d: d.mean),
    "slots": (Slotted, lambda held: held.tensor),
    "derived": (Derived, lambda held: held.tensor),
    "cyclic": (cyclic, lambda held: held.itself[0].tensor),
    "mapping": (lambda t: collections.UserDict(a=(t, 1)), lambda held: held["a"][0]),
    "proxy": (lambda t: types.MappingProxyType({"a": t}), lambda held: held["a"]),
    "deque": (lambda t: collections.deque([t]), lambda held: held[0]),
    "closure": (lambda t: lambda: t, lambda held: held()),
    "partial": (lambda t: functools.partial(torch.clone, input=t), lambda held: held()),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("made", ["remote", "in a handler", "here"])
async def test_an_object_behind_a_ref_serves_many_consumers(workers, holder, made):
    (wrap, unwrap), x = HOLDERS[holder], batch(0).requires_grad_()
    if made == "remote":
        ref = workers[0].remote(lambda x: wrap(x.sin()), x)
    else:
        ref = (
            RRef(wrap(x.sin())) if made == "here" else await workers[0].call(lambda x: RRef(wrap(x.sin())), x)
        )
    uses = [await worker.call(lambda held: unwrap(held).square(), ref.by_value()) for worker in workers[:2]]
    uses += [await ref.call(lambda held: unwrap(held).square()), unwrap(await ref.to_here()).square()]
    await aiorpc.backward(sum(uses).sum())
    same(x.grad, 8 * (x.sin() * x.cos()).detach())
    if holder == "cyclic":
        await asyncio.gather(*(worker.call(gc.collect) for worker in workers))


class Agent:
    def __init__(self):
        self.weight, self.calls = torch.ones(1, requires_grad=True), 0
        self.cached = self.weight.exp()

    def act(self, x):
        self.calls += 1
        return self.weight * x

    def learn(self):
        self.cached.sum().backward()
        return self.weight.grad


async def test_an_object_keeps_its_identity_and_its_own_history(workers):
    same(await workers[0].remote(Agent).call("learn"), torch.ones(1).exp())
    agent = Agent()
    agent.learn()  # Its graph is spent now.
    used = await workers[0].call(lambda ref, x: ref.call("act", x).wait(), RRef(agent), torch.tensor([10.0]))
    same(await aiorpc.grad(used + agent.act(1), agent.weight), (torch.tensor([11.0]),))
    assert agent.calls == 2


async def test_an_object_with_a_history_makes_no_other_pass_keep_its_graph(workers):
    pending = await workers[0].call(lambda agent: agent.cached * 2, RRef(agent := Agent()).by_value())
    unrelated = (await workers[0].call(torch.sin, batch(0).requires_grad_())).sum()
    await aiorpc.backward(unrelated)
    with pytest.raises(RuntimeError, match="second time"):
        await aiorpc.backward(unrelated)
    await aiorpc.backward(pending + agent.cached)
    same(agent.weight.grad, 3 * agent.cached.detach())


def test_a_large_or_odd_object_is_not_searched_to_its_end():
    holder = types.SimpleNamespace(rows=[[row] for row in range(100_000)], gone=weakref.proxy(Agent()))
    assert len(list(objects.everything_in(holder, (), limit=1000))) <= 1001
    assert RRef(holder).local_value() is holder


async def test_each_jagged_result_fits_its_own_argument(workers):
    pair = [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged) for _ in range(2)]
    results = await asyncio.gather(*(workers[0].call(torch.neg, each) for each in pair))
    assert [result.offsets() is each.offsets() for result, each in zip(results, pair, strict=True)] == [
        True
    ] * 2


async def test_grad_in_a_handler_leaves_the_calls_that_feed_it_alone(workers):
    def penalty(module, hidden):
        (inner,) = torch.autograd.grad(module(hidden).square().sum(), module[0].weight, create_graph=True)
        return inner.square().sum()

    x, local, remote = batch(0).requires_grad_(), layer(0), await RemoteModule.create(workers[1], layer, (0,))
    keep = await remote.parameters()
    losses = [await remote.ref.call(penalty, workers[0].remote(torch.sin, x).by_value()) for _ in range(2)]
    await aiorpc.backward(sum(losses))
    same(x.grad, torch.autograd.grad(2 * penalty(local, x.sin()), x)[0])
    del keep


@pytest.mark.parametrize("has_holes", [False, True])
async def test_a_jagged_result_has_its_gradient_and_fits_its_argument(workers, has_holes):
    def loss(through):
        values, lengths = batch(0).requires_grad_(), torch.tensor([1, 3]) if has_holes else None
        jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 6]), lengths)
        return values, jagged, through(jagged)

    values, jagged, pending = loss(
        lambda t: workers[1].call(torch.cos, workers[0].remote(torch.sin, t).by_value())
    )
    await aiorpc.backward((await pending * jagged).values().sum())
    theirs, jagged, result = loss(lambda t: t.sin().cos())
    (result * jagged).values().sum().backward()
    same(values.grad, theirs.grad)


async def test_a_strided_nested_tensor_names_the_layout_that_has_gradients(workers):
    def nested():
        return torch.nested.as_nested_tensor([batch(0).requires_grad_()])

    for call in (workers[0].call(torch.neg, nested()), workers[0].call(nested)):
        with pytest.raises(aiorpc.SerializationError, match=r"torch\.jagged"):
            await call


@pytest.mark.parametrize("alias", [lambda t: t[0], lambda t: t.view(torch.int32), lambda t: t.t()[1]])
async def test_a_saved_tensor_that_is_overwritten_through_an_alias_raises(workers, alias):
    def square_then_overwrite(matrix, other):
        total = (matrix * matrix).sum()
        other.zero_()
        return total

    matrix = batch(0).requires_grad_() * 1
    pair = matrix, alias(matrix.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        await aiorpc.backward(await workers[0].call(square_then_overwrite, *pair))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        await aiorpc.backward(square_then_overwrite(*await workers[0].call(lambda *both: both, *pair)))


async def test_a_module_hook_that_is_copied_warns_once(workers, recwarn):
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.ReLU())
    model.register_forward_pre_hook(torch.utils.hooks.unserializable_hook(lambda *_: None))
    model[1].register_forward_hook(lambda *_: None, with_kwargs=True)
    for _ in range(2):
        await RemoteModule.create(workers[0], model)
    assert [str(each.message)[:15] for each in recwarn] == ["the ReLU's hook"]


@pytest.mark.parametrize(
    "change", [torch.clone, torch.Tensor.half, lambda grad: grad.clamp(-0.01, 0.01), aiorpc.streamed]
)
def test_one_matrix_of_a_linked_copys_gradients_is_recognized(plain_workers, change):
    ref = plain_workers[0].remote(lambda: torch.manual_seed(0) and nn.Linear(4, 16))
    wide = ref.to_here().wait()
    wide(batch(0)).sin().sum().backward()
    ref.call(lambda _, *others: None, wide.weight.detach(), torch.arange(64.0).view(16, 4)).wait()
    grad = wide.weight.grad
    with pytest.raises(aiorpc.RpcError, match="count twice"):
        ref.call(lambda _, rows: list(rows), change([grad] if change is aiorpc.streamed else grad)).wait()
