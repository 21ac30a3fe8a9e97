"""What the clients do. A scenario checks every value that it gets, and stops at the first error."""

import asyncio
import collections
import contextlib
import itertools
import random

import torch

import aiorpc
from aiorpc.nn import Pipeline, Recovery, RemoteModule, split
from aiorpc.optim import DistributedOptimizer
from tests.chaos.handlers import Residual, descend, initial_weight, pattern, stage
from tests.codec.samples import random_long_value
from tests.codec.support import assert_same

# In elements of 8 bytes: from what rides in the envelope to what takes many chunks.
_SIZES = (1, 1, 100, 5_000, 40_000, 300_000)


class Player:
    """One client process: its clients, its dice, and what it keeps from one scenario to a later one."""

    def __init__(self, clients, journal, seed, serial):
        self.clients = clients
        self.random = random.Random(f"{seed}/{serial}")
        self.kept_refs = collections.deque(maxlen=8)
        self.kept_tensors = collections.deque(maxlen=8)
        self.undisturbed = {}  # The weights that each kind of model ended with at first.
        self.recoveries = 0
        self._journal = journal
        # The gaps are for the nested calls and the backward of each call.
        self._tickets = itertools.count(serial << 40, 8)

    def ticket(self):
        return next(self._tickets)

    def workers(self):
        return self.random.sample(list(self.clients.values()), 3)

    def route(self):
        return self.random.choices(list(self.clients), k=self.random.randrange(4))

    def seed_and_size(self):
        return self.random.getrandbits(40), self.random.choice(_SIZES)

    def call(self, target, name, *args):
        ticket = self.ticket()
        future = target.call(name, ticket, *args)
        future.add_done_callback(lambda done: self._note_outcome(ticket, done))
        return future

    def remote(self, target, name, *args):
        return target.remote(name, self.ticket(), *args)

    def _note_outcome(self, ticket, future):
        error = None if future.cancelled() else future.exception()
        if isinstance(error, aiorpc.RpcError) and not error.maybe_ran:
            self._journal.never_ran(ticket)


def expect(tensor, seed, size):
    assert torch.equal(tensor, pattern(seed, size)), f"wrong value: {tensor} for {size} from {seed}"


async def echo(player):
    seed, size = player.seed_and_size()
    argument = pattern(seed, size)
    future = player.call(player.workers()[0], player.random.choice(["increment", "incremented"]), argument)
    argument.zero_()
    result = await future
    expect(result, seed + 1, size)
    # A result must survive whatever happens later to the connection that brought it.
    player.kept_tensors.append((result, seed + 1, size))
    expect(*player.kept_tensors[0])


async def borrowed(player):
    seed, size = player.seed_and_size()
    argument = pattern(seed, size)
    expect(await player.call(player.workers()[0], "increment", aiorpc.borrow(argument)), seed + 1, size)
    expect(argument, seed, size)


async def burst(player):
    worker = player.workers()[0]
    futures = [player.call(worker, "increment", pattern(index, 4)) for index in range(40)]
    await asyncio.wait(futures)
    for index, future in enumerate(futures):
        expect(future.value(), index + 1, 4)


async def long_values(player):
    value = [random_long_value(player.random, 2), list(range(player.random.choice(_SIZES[:-1])))]
    assert_same(await player.call(player.workers()[0], "pass_on", player.route(), value), value)


async def inspecting(player):
    worker = player.workers()[0]
    ref = player.remote(worker, "make", 0, _SIZES[-1])
    await ref.to_here()
    found = await worker.inspect()
    await ref.to_here()  # So it was there meanwhile.
    assert any(each["bytes"] >= 8 * _SIZES[-1] for each in found["refs"]), "a large ref is not listed"


async def nested(player):
    seed, size = player.seed_and_size()
    expect(await player.call(player.workers()[0], "pass_on", player.route(), pattern(seed, size)), seed, size)


async def failing(player):
    a, b, _ = player.workers()
    ticket = player.ticket()
    ref = a.remote("fail", ticket)
    try:
        await player.call(b, "incremented", ref.by_value())
    except ValueError as error:
        assert error.args == (ticket,), f"another call's error: {error!r}"
    else:
        raise AssertionError("a failed creation gave a value")


async def abandoned(player):
    """If the news does not reach every handler of the chain, their tables never empty."""
    worker, seconds = player.workers()[0], player.random.uniform(0, 0.05)
    name = player.random.choice(["wait_for_ever", "poll_for_ever"])
    if player.random.random() < 0.5:
        with contextlib.suppress(aiorpc.DeadlineExceeded):
            await player.call(worker.with_options(timeout=seconds), name, player.route())
            raise AssertionError("a call that never returns gave a result")
    else:
        future = player.call(worker, name, player.route())
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:  # `wait` does not pass on a cancellation of this scenario.
            is_cancelled = future.cancel()
        if not is_cancelled:
            future.value()


async def streaming(player):
    seed, size = player.seed_and_size()
    items = 40 if size < 10_000 else 4
    wanted = player.random.choice([items, player.random.randrange(1, items)])
    name, seen = player.random.choice(["count", "count_async"]), 0
    async with player.workers()[0].stream(name, player.ticket(), seed, size, items) as stream:
        async for item in stream:
            expect(item, seed + seen, size)
            seen += 1
            if seen == wanted < items:
                break
    assert seen == wanted, f"a stream ended quietly after {seen} of {wanted} items"


async def streaming_both_ways(player):
    seed, size = player.seed_and_size()
    items, seen = 40 if size < 10_000 else 4, 0
    sent = aiorpc.streamed(pattern(seed + index, size) for index in range(items))
    async with player.workers()[0].stream("incremented_each", player.ticket(), sent) as stream:
        async for item in stream:
            seen += 1
            expect(item, seed + seen, size)
    assert seen == items, f"a stream ended quietly after {seen} of {items} items"


async def mapping(player):
    seed, size = player.seed_and_size()
    items, seen = [(player.ticket(), pattern(seed + index, size)) for index in range(8)], 0
    async with aiorpc.pool(player.workers()) as pool:
        async for result in pool.map("incremented_item", items):
            seen += 1
            expect(result, seed + seen, size)
    assert seen == len(items), f"a map ended quietly after {seen} items"


async def broadcasting(player):
    seed, size = player.seed_and_size()
    workers = player.workers()
    for worker, ref in zip(workers, await aiorpc.broadcast(workers, pattern(seed, size)), strict=True):
        expect(await player.call(worker, "incremented", ref.by_value()), seed + 1, size)


async def closure(player):
    """Its code is kept on the worker, and its data is released there when it dies here."""
    seed, size = player.seed_and_size()
    worker, captured = player.workers()[0], pattern(seed, size)
    for step in range(2):
        expect(await worker.call(lambda step: captured + step, step), seed + step, size)


async def ordering(player):
    shelf = player.remote(player.workers()[0], "Shelf")
    futures = [player.call(shelf, "put", pattern(*player.seed_and_size())) for _ in range(6)]
    await asyncio.wait(futures)
    lengths = [future.value() for future in futures]
    assert lengths == [1, 2, 3, 4, 5, 6], f"methods ran out of order: {lengths}"


async def pipeline(player):
    seed, size = player.seed_and_size()
    ref = player.remote(player.workers()[0], "make", seed, size)
    for _ in range(4):
        ref = player.remote(player.workers()[0], "incremented", ref.by_value())
    expect(await ref.to_here(), seed + 4, size)


async def hand_off(player):
    """The ref goes from holder to holder, and each lets go as soon as it has passed it on."""
    seed, size = player.seed_and_size()
    a, b, c = player.workers()
    is_ours = player.random.random() < 0.3
    ref = aiorpc.RRef(pattern(seed, size)) if is_ours else player.remote(a, "make", seed, size)
    for holder in (b, c):
        shelf = player.remote(holder, "Shelf")
        stored = player.call(shelf, "put", ref)
        del ref
        await stored
        ref = await player.call(shelf, "get", 0)
        del shelf
    expect(await ref.to_here(), seed, size)
    expect(await player.call(a, "pass_on", player.route(), ref), seed, size)


async def relayed_methods(player):
    seed, size = player.seed_and_size()
    a, b, _ = player.workers()
    outer = player.remote(b, "Shelf")
    await player.call(outer, "put", player.remote(a, "Shelf"))
    inner = await player.call(outer, "get", 0)
    stored = player.call(inner, "put", pattern(seed, size))
    fetched = player.remote(inner, "get", 0).to_here()
    try:
        assert await stored == 1
    finally:
        await asyncio.gather(fetched, return_exceptions=True)
    expect(fetched.value(), seed, size)


async def old_ref(player):
    """A ref from before a fault gives its own value or `RefLost`, even if its owner has a successor."""
    seed, size = player.seed_and_size()
    player.kept_refs.append((player.remote(player.workers()[0], "make", seed, size), seed, size))
    ref, seed, size = player.kept_refs[0]
    expect(await ref.to_here(), seed, size)


async def training(player):
    """Two layers read one hidden value, so its producer has to wait for both of their gradients."""
    seed, width = player.random.getrandbits(30), player.random.choice([4, 96])
    layers = [player.remote(worker, "Layer", seed + at, width) for at, worker in enumerate(player.workers())]
    weights = [initial_weight(seed + at, width) for at in range(3)]
    for step in range(2):
        x, twin = (initial_weight(seed + 3 + step, width) for _ in range(2))
        hidden = player.remote(layers[0], "forward", x)
        left, right = await asyncio.gather(
            *(player.call(layer, "forward", hidden.by_value()) for layer in layers[1:])
        )
        await aiorpc.backward((left * right).sum())
        stepped = await asyncio.gather(*(player.call(layer, "step") for layer in layers))

        local = torch.tanh(twin @ weights[0])
        (torch.tanh(local @ weights[1]) * torch.tanh(local @ weights[2])).sum().backward()
        for weight in weights:
            descend(weight)
        for found, wanted in zip([x.grad, *stepped], [twin.grad, *weights], strict=True):
            assert torch.allclose(found, wanted, atol=1e-10), "training differs from that in one process"


async def recurrence(player):
    """Backward goes through the layers' own states, and so needs a plan. So does a second derivative."""
    seed, is_second = player.random.getrandbits(30), player.random.random() < 0.5
    layers = [player.remote(worker, "Layer", seed + at, 4) for at, worker in enumerate(player.workers()[:2])]
    weights, states = [initial_weight(seed + at, 4) for at in range(2)], [0, 0]
    ours, theirs = x, twin = initial_weight(seed + 2, 4), initial_weight(seed + 2, 4)
    for at in (0, 1, 0, 1):
        ours = await player.call(layers[at], "recur", ours)
        theirs = states[at] = torch.tanh((theirs + states[at]) @ weights[at])
    (wanted,) = torch.autograd.grad(theirs.sum(), twin, create_graph=is_second)
    if is_second:
        await player.call(layers[0], "forget_hooks")
        await player.call(layers[1], "forget_hooks")
        (slope,) = await aiorpc.grad(ours.sum(), x, create_graph=True)
        ours, (wanted,) = slope.square(), torch.autograd.grad(wanted.square().sum(), twin)
    await aiorpc.backward(ours.sum())
    assert torch.allclose(x.grad, wanted, atol=1e-10), "a recurrence differs from that in one process"


async def one_forward_one_backward(player):
    stages = [await RemoteModule.create(worker, stage, (at,)) for at, worker in enumerate(player.workers())]
    await _train(player, stages, torch.nn.Sequential(*map(stage, range(3))))


async def split_model(player, *, recovers=False):
    placement = {f"layers.{at}": worker for at, worker in enumerate(player.workers())}
    await _train(player, await split(Residual(), placement), Residual(), recovers=recovers)


async def recovering(player):
    """Several of these, and all the other scenarios, share the workers that it rolls back."""
    await split_model(player, recovers=True)


async def _train(player, model, local, *, recovers=False):
    pipeline, criterion = Pipeline(model, microbatches=4), torch.nn.functional.mse_loss
    ours = await DistributedOptimizer.create(torch.optim.SGD, [pipeline], lr=0.1, momentum=0.5)
    theirs = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.5)

    async def step(x, target):
        await ours.zero_grad()
        loss = await pipeline.forward_backward(x, target=target, loss_fn=criterion)
        await ours.step()
        return loss

    async def fetch():
        return {name: each.clone() for name, each in (await pipeline.state_dict()).items()}

    async with (
        Recovery(pipeline, ours, every=2, timeout=5) if recovers else contextlib.nullcontext() as guard
    ):
        run = guard.step if recovers else lambda fn, *args: fn(*args)
        for number in range(3):
            x, target = (initial_weight(10 * number + at, 16).detach() for at in (3, 4))
            await run(step, x, target)
            theirs.zero_grad()
            criterion(local(x), target).backward()
            theirs.step()
        weights = await run(fetch)
    torch.testing.assert_close(weights, local.state_dict(), rtol=0, atol=1e-10)
    torch.testing.assert_close(weights, player.undisturbed.setdefault(type(local), weights), rtol=0, atol=0)
    player.recoveries += len(guard.failures) if recovers else 0


SCENARIOS = [
    echo,
    borrowed,
    burst,
    nested,
    failing,
    abandoned,
    streaming,
    ordering,
    pipeline,
    hand_off,
    relayed_methods,
    old_ref,
    training,
    streaming_both_ways,
    mapping,
    broadcasting,
    closure,
    recurrence,
    one_forward_one_backward,
    split_model,
    recovering,
    long_values,
    inspecting,
]
