"""Refs whose holder has no route to the owner, and hand-offs that overtake the creation."""

import asyncio
import contextlib
import socket

import pytest
import pytest_asyncio
import torch

import aiorpc
from aiorpc import RRef
from tests.runtime.handlers import (
    Log,
    client_of,
    client_through,
    drop,
    echo,
    fail,
    fetch_kept,
    keep,
    raise_flag,
    wait_for_flag,
    without_collector,
)
from tests.runtime.processes import lone_worker
from tests.runtime.proxy import Proxy
from tests.support import both_lanes, stat_reaches

pytestmark = both_lanes

LARGE = 1 << 18


@pytest_asyncio.fixture(scope="module")
async def stranger_address():
    async with lone_worker() as process:
        yield process.address
        assert process.stderr == ""


@pytest.fixture
async def owner(workers):
    return workers[0]


@pytest.fixture
async def stranger(stranger_address, owner, lane):
    """A worker that has no peers, and is nobody's."""
    async with client_of(stranger_address, lane) as client:
        yield client


async def test_a_holder_fetches_and_calls_through_the_sender(owner, stranger):
    async def use(ref):
        await ref.call("add_", torch.ones(LARGE))
        return ref.owner, await ref.to_here()

    name, value = await stranger.call(use, owner.remote(torch.ones, LARGE))
    assert name == "worker0" and torch.equal(value, torch.full((LARGE,), 2.0))


async def test_by_value_goes_through_the_sender_in_both_directions(owner, stranger):
    there = stranger.remote(torch.add, owner.remote(torch.ones, LARGE).by_value(), 1)
    assert await owner.call(torch.sum, there.by_value()) == 2 * LARGE


async def test_a_holder_makes_new_values_at_the_owner(owner, stranger):
    def chain(ref):
        for _ in range(10):
            ref = ref.remote("add", ref.by_value())
        return ref

    async with without_collector(owner, stranger):
        result = await stranger.call(chain, owner.remote(torch.ones, ()))
        assert result.owner == "worker0"
        assert await result.to_here() == 1024
        assert await owner.call(RRef.is_owner, result)
        del result
        await stat_reaches(owner, "rrefs", 0)


async def test_relayed_methods_keep_their_order(owner, stranger):
    async def send(log):
        ballast = torch.ones(LARGE)
        return await asyncio.gather(
            *(log.call("add", index, ballast[: index % 2 * LARGE]) for index in range(8))
        )

    assert await stranger.call(send, owner.remote(Log)) == list(range(1, 9))


@pytest.mark.parametrize("lazily", [False, True])
async def test_a_method_may_wait_for_a_value_that_is_made_from_its_own_object(owner, stranger, lazily):
    def double(x):
        return 2 * (x.to_here().wait() if lazily else x)

    x = owner.remote(torch.ones, 2)
    y = stranger.remote(double, x if lazily else x.by_value())
    assert (await x.with_options(timeout=20).call("add", y.by_value())).tolist() == [3, 3]


async def test_errors_come_back_as_the_owner_raised_them(owner, stranger):
    with pytest.raises(KeyError, match="original"):
        await stranger.call(echo, owner.remote(fail, KeyError("original")).by_value())
    with pytest.raises(IndexError, match="pop from empty list"):
        await stranger.call(lambda ref: ref.remote("pop").to_here(), owner.remote(list))


async def test_a_cancellation_reaches_the_owner(owner, stranger):
    async def wait_for_ever(_):
        raise_flag("started")
        await asyncio.Event().wait()

    call = stranger.call(lambda ref: ref.call(wait_for_ever).wait(), owner.remote(int))
    await owner.call(wait_for_flag, "started")
    call.cancel()
    for worker in (owner, stranger):
        await stat_reaches(worker, "calls_in_flight", 0)


async def test_gradients_flow_back_through_the_relay(owner, stranger):
    def loss(ref, scale):
        return (ref.to_here().wait() * scale).sum() + ref.call("mul", scale).wait().square().sum()

    def gradients(x, scale):
        return x.grad, scale.grad

    here, there = ([torch.tensor([1.0, 2.0]).requires_grad_() for _ in range(2)] for _ in range(2))
    hidden = here[0].exp()
    ((hidden * here[1]).sum() + (hidden * here[1]).square().sum() + hidden.sum()).backward()

    hidden = owner.remote(torch.exp, there[0])
    await aiorpc.backward(
        await stranger.call(loss, hidden, there[1]) + await stranger.call(torch.sum, hidden.by_value())
    )
    torch.testing.assert_close(gradients(*there), gradients(*here))


async def test_a_relayed_ref_is_lost_with_its_relay(owner, stranger, lane):
    async with client_of(owner.address, lane) as middle:
        await stranger.call(keep, middle.remote(int, 1))
        assert await stranger.call(fetch_kept) == 1
    await stat_reaches(owner, "rrefs", 0)
    with pytest.raises(aiorpc.RemoteError, match="RefLost"):
        await stranger.call(fetch_kept)
    await stranger.call(drop)


@pytest.mark.parametrize("holder", [0, 1])
async def test_a_value_that_another_holds_is_still_made_after_its_creator_has_gone(workers, lane, holder):
    a, b = workers[0], workers[holder]
    async with client_of(a.address, lane) as to_a, client_of(b.address, lane) as to_b:
        await (to_b if holder else to_a).call(keep, to_a.remote(wait_for_flag, "finish", "made"))
    await a.call(raise_flag, "finish")
    assert await b.call(fetch_kept) == "made"
    await b.call(drop)


async def test_a_peer_that_cannot_be_dialled_is_reached_through_the_sender(owner, lane):
    async with Proxy(owner.address) as closed_port:
        peers = {"worker0": closed_port.address}
    async with lone_worker(peers=peers) as process, client_of(process.address, lane) as client:
        ref = owner.remote(int, 3)
        assert await client.call(lambda ref, value: ref.to_here().wait() + value, ref, ref.by_value()) == 6


async def test_a_ref_made_while_dialling_names_its_owner_and_leads_straight_there(workers, lane):
    a, b, _ = workers

    async def make():
        return aiorpc.current().peers["worker0"].remote(int, 3)

    async def take_from(address):
        async with client_of(address) as maker:
            return (await maker.call(make)).owner

    async with lone_worker(peers={"worker0": a.address}) as process:
        assert await b.call(take_from, process.address) == "worker0"


@contextlib.asynccontextmanager
async def overtaken_creation(workers, lane, receiver, function, argument):
    """Calls `function` on a new ref, and lets the creation through only once the receiver is asking."""
    async with Proxy(workers[0].address) as proxy, client_through(proxy, lane) as slow:
        proxy.to_worker.open.clear()
        call = receiver.call(function, argument(slow.remote(str, "made")))
        relay = receiver._dialer.endpoint
        while not relay.active and not call.done():
            await receiver.stats()
        proxy.to_worker.open.set()
        yield await call


@pytest.mark.parametrize("receiver", [0, 1])
async def test_a_value_that_is_asked_for_ahead_of_its_creation_arrives(workers, lane, receiver):
    async with overtaken_creation(workers, lane, workers[receiver], echo, RRef.by_value) as value:
        assert value == "made"


async def test_a_ref_that_overtakes_its_creation_still_goes_direct(workers, lane):
    async with overtaken_creation(workers, lane, workers[1], keep, echo):
        pass
    assert await workers[1].call(fetch_kept) == "made"
    await workers[1].call(drop)


async def test_a_ref_that_overtakes_its_creation_is_still_local_on_its_owner(workers, lane):
    async with overtaken_creation(workers, lane, workers[0], RRef.local_value, echo) as value:
        assert value == "made"


async def test_a_holder_optimizes_a_module_through_the_sender(owner, stranger):
    async def step(ref):
        module = aiorpc.nn.RemoteModule(ref)
        optimizer = await aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, [module], lr=1.0)
        for _ in range(2):
            optimizer.zero_grad()
            await aiorpc.backward((await module(torch.ones(1))).sum())
            await optimizer.step()

    module = await aiorpc.nn.RemoteModule.create(owner, torch.nn.Linear, (1, 1))
    before = await module.state_dict()
    await stranger.call(step, module.ref)
    torch.testing.assert_close(await module.state_dict(), {name: each - 2 for name, each in before.items()})


async def test_a_call_that_is_stopped_while_it_dials_for_an_argument_ends_with_the_reason(workers):
    service = aiorpc.Service()
    service.expose(abs)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peers = {workers[0].name: f"127.0.0.1:{silent.getsockname()[1]}"}
        async with aiorpc.serve(service, peers=peers) as reader, aiorpc.connect(reader.address) as client:
            call = client.call("abs", workers[0].remote(abs, 1).by_value())
            await stat_reaches(client, "calls_in_flight", 1)
            await reader.close(grace=0)
            with pytest.raises(aiorpc.Disconnected):
                await call
