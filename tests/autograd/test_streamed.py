"""Gradients cross the items of a stream, in both directions."""

import pytest
import torch

import aiorpc
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.autograd.test_backward import gradient, leaf, same
from tests.nn.models import batch, gradients_of, layer
from tests.support import TOKEN


def unroll(module, x):
    for step in range(3):
        x = module(x)
        yield {"step": step, "state": x, "plain": x.detach()}


async def unroll_on_the_loop(module, x):
    for item in unroll(module, x):
        yield item


@pytest.mark.parametrize("handler", [unroll, unroll_on_the_loop])
@pytest.mark.parametrize("where", ["on the worker", "an argument"])
@pytest.mark.parametrize("needs_gradient", [False, True])
async def test_items_lead_to_parameters_and_arguments(workers, handler, where, needs_gradient):
    local, ours, theirs = layer(0), *(batch(0).requires_grad_(needs_gradient) for _ in range(2))
    module = workers[0].remote(layer, 0) if where == "on the worker" else layer(0)
    stream = (
        module.stream(handler, ours) if where == "on the worker" else workers[0].stream(handler, module, ours)
    )
    items = [item async for item in stream]
    assert not any(item["plain"].requires_grad for item in items)
    await aiorpc.backward(sum(item["state"].square().sum() for item in items))
    sum(item["state"].square().sum() for item in unroll(local, theirs)).backward()
    found = await module.call(gradients_of) if where == "on the worker" else gradients_of(module)
    same([found, ours.grad], [gradients_of(local), theirs.grad])


def test_each_item_may_have_its_own_pass_while_the_stream_goes_on(plain_workers):
    def powers(x):
        for exponent in range(40):
            yield x * exponent

    x = leaf()
    for item in plain_workers[0].stream(powers, x):
        item.sum().backward()
    same(x.grad, torch.full_like(x, sum(range(40))))


async def test_an_item_is_a_snapshot_of_its_moment(workers):
    def doubling(x):
        x = x * 1
        for _ in range(3):
            yield x.mul_(2)

    x = leaf()
    items = [item async for item in workers[0].stream(doubling, x)]
    same(items, [2 * x, 4 * x, 8 * x])
    same((await aiorpc.grad(sum(items).sum(), x))[0], torch.full_like(x, 14))


async def test_a_stream_without_gradients_keeps_no_graph(workers):
    items = [each async for each in workers[0].with_options(grad=False).stream(unroll, layer(0), leaf())]
    assert not any(item["state"].requires_grad for item in items)
    assert (await workers[0].stats())["graphs"] == 0


def total(items):
    return sum(item.sin() for item in items)


def sines(items):
    for item in items:
        yield item.sin()


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("answer", ["result", "stream"])
def test_a_streamed_argument_gets_its_gradients(plain_workers, is_lazy, answer):
    def program(x, through):
        hidden = x.exp()
        items = (hidden * factor for factor in (1, 2, 3))
        return through(items if is_lazy else list(items)) + hidden

    def remotely(items):
        if answer == "stream":
            return sum(plain_workers[0].stream(sines, aiorpc.streamed(items)))
        return plain_workers[0].call(total, aiorpc.streamed(items)).wait()

    x, expected = leaf(), gradient(lambda x: program(x, total))
    same(torch.autograd.grad(program(x, remotely).sum(), x)[0], expected)
    program(x, remotely).sum().backward()
    same(x.grad, expected)


async def test_streams_need_a_name_exposed_with_grad():
    service, x = aiorpc.Service(), leaf()
    for function in (total, sines):
        service.expose(function, name=f"open_{function.__name__}", grad=True)
        service.expose(function, name=f"closed_{function.__name__}")
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:

        async def outputs(kind, items):
            streams = [client.stream(f"{kind}_sines", each) for each in (items, aiorpc.streamed(items))]
            found = [item for stream in streams async for item in stream]
            return [*found, await client.call(f"{kind}_total", aiorpc.streamed(items))]

        await aiorpc.backward(sum(await outputs("open", [x])).sum())
        same(x.grad, 3 * x.cos())
        for output in await outputs("closed", [x]):
            with pytest.raises(RuntimeError, match=r"'closed_.*grad=True"):
                await aiorpc.backward((output + x).sum())
        assert not any(each.requires_grad for each in await outputs("closed", [x.detach()]))


async def test_gradients_cross_a_relayed_stream(workers):
    def make(peer):
        return aiorpc.current().peers[peer].remote(layer, 0)

    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as only:
        module, x = await only.call(make, workers[1].name), leaf()
        await aiorpc.backward(sum([item["state"].sum() async for item in module.stream(unroll, x)]))
    same(x.grad, gradient(lambda x: sum(item["state"] for item in unroll(layer(0), x))))


def predictions(module):
    return (module(batch(seed)) for seed in range(4))


def test_a_generator_does_not_run_ahead_of_the_readers_steps(plain_workers):
    local, remote = layer(0), RemoteModule.create(plain_workers[0], layer, (0,)).wait()
    for items, optimizer in [
        (
            remote.ref.stream(predictions),
            DistributedOptimizer.create(torch.optim.SGD, [remote], lr=0.1).wait(),
        ),
        (predictions(local), torch.optim.SGD(local.parameters(), lr=0.1)),
    ]:
        for item in items:
            optimizer.zero_grad()
            item.square().mean().backward()
            optimizer.step()
    same(remote.state_dict().wait(), local.state_dict())


def test_a_generator_raises_once_the_original_of_its_module_has_been_stepped(plain_workers):
    items = plain_workers[0].stream(predictions, module := layer(0))
    next(items).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="has kept an argument"):
        next(items).sum().backward()
