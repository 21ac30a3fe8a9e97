"""Random programs over three workers have the gradients of the same programs in one process."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc import RRef
from tests.support import both_lanes

pytestmark = both_lanes

SHAPE = (2, 3)


def mixed(a, b):
    return (a * b).sin() + a


def first_only(a, b):
    return a.tanh()


def identity(a, b):
    return a


def detached(a, b):
    return a.detach() * b


def constant(a, b):
    return torch.ones(SHAPE, dtype=torch.float64)


def viewed(a, b):
    return a.t()[:, :1].expand(SHAPE[::-1]).t()


def recomputed(a, b):
    return checkpoint(mixed, a, b, use_reentrant=False)


FUNCTIONS = [mixed, mixed, mixed, first_only, identity, detached, constant, viewed, recomputed]


def fetched(value):
    return value.to_here().wait() if isinstance(value, RRef) else value


def apply(function, inputs):
    return function(fetched(inputs["a"]), fetched(inputs["b"][0]))


def apply_twice(function, inputs):
    result = apply(function, inputs)
    return {"same": result, "more": [result.cos(), 3]}


def apply_and_share(function, inputs):
    return RRef(apply(function, inputs))


async def apply_on(peer, function, inputs):
    return (await aiorpc.current().peers[peer].call(apply, function, inputs)).sin()


class Scale(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(start, 2, SHAPE[1], dtype=torch.float64))

    def forward(self, function, inputs):
        return apply(function, inputs) * self.weight


def gradient_of(module):
    return module.weight.grad


class Program:
    """Runs each random step twice: `ours` across the workers, and `theirs` here."""

    def __init__(self, workers, seed):
        self.random = random.Random(seed)
        generator = torch.Generator().manual_seed(seed)
        data = [torch.randn(SHAPE, dtype=torch.float64, generator=generator) for _ in range(4)]
        self.workers = workers
        self.our_leaves = [each.clone().requires_grad_() for each in data[:3]]
        self.their_leaves = [each.clone().requires_grad_() for each in data[:3]]
        self.values = [*zip(self.our_leaves, self.their_leaves, strict=True), (data[3], data[3])]
        self.modules = [(worker.remote(Scale, index), Scale(index)) for index, worker in enumerate(workers)]

    def pick(self):
        return self.random.choice(self.values[-4:] if self.random.random() < 0.7 else self.values)

    def as_argument(self, value):
        return value.by_value() if isinstance(value, RRef) and self.random.random() < 0.5 else value

    async def here(self, value):
        return await value.to_here() if isinstance(value, RRef) else value

    async def step(self):
        (a, their_a), (b, their_b) = self.pick(), self.pick()
        function, worker = self.random.choice(FUNCTIONS), self.random.choice(self.workers)
        inputs = {"a": self.as_argument(a), "b": (self.as_argument(b),)}
        theirs = function(their_a, their_b)
        match self.random.randrange(11):
            case 0:
                ours = function(await self.here(a), await self.here(b))
            case 1:
                ours = await worker.call(apply, function, inputs)
            case 2 | 3:
                ours = worker.remote(apply, function, inputs)
            case 4:
                both = await worker.call(apply_twice, function, inputs)
                self.values.append((both["more"][0], theirs.cos()))
                ours = both["same"]
            case 5:
                peer = self.random.choice([each.name for each in self.workers if each is not worker])
                inputs = {"a": await self.here(a), "b": (await self.here(b),)}
                ours, theirs = await worker.call(apply_on, peer, function, inputs), theirs.sin()
            case 6:
                ours = await worker.call(apply_and_share, function, inputs)
            case 7:
                ours = RRef(function(await self.here(a), await self.here(b)))
            case 8:
                ours, theirs = (
                    await worker.with_options(grad=False).call(apply, function, inputs),
                    theirs.detach(),
                )
            case kind:
                module, local = self.random.choice(self.modules)
                start = module.remote if kind == 9 else module.call
                ours, theirs = start("forward", function, inputs), theirs * local.weight
                ours = ours if kind == 9 else await ours
        self.values.append((ours, theirs))

    async def roots(self):
        pairs = [(await self.here(ours), theirs) for ours, theirs in (self.pick() for _ in range(3))]
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs)
        pairs = [pair for pair in pairs if pair[1].requires_grad]
        seeds = [torch.full(SHAPE, self.random.uniform(-2, 2), dtype=torch.float64) for _ in pairs]
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs], seeds

    async def assert_same_gradients(self):
        ours = [leaf.grad for leaf in self.our_leaves] + [
            await ref.call(gradient_of) for ref, _ in self.modules
        ]
        theirs = [leaf.grad for leaf in self.their_leaves] + [each.weight.grad for _, each in self.modules]
        torch.testing.assert_close(ours, theirs)


async def check(workers, seed):
    program = Program(workers, seed)
    for _ in range(12):
        await program.step()
    for is_last in (False, True):
        ours, theirs, seeds = await program.roots()
        if not ours:
            continue
        if not is_last:
            options = {"retain_graph": True, "allow_unused": True}
            torch.testing.assert_close(
                await aiorpc.grad(ours, program.our_leaves, seeds, **options),
                torch.autograd.grad(theirs, program.their_leaves, seeds, **options),
            )
        await aiorpc.backward(ours, seeds, retain_graph=not is_last)
        torch.autograd.backward(theirs, seeds, retain_graph=not is_last)
        await program.assert_same_gradients()


@pytest.mark.parametrize("first_seed", range(0, 30, 15))
async def test_gradients_equal_those_of_one_process(workers, lane, first_seed):
    for seed in range(first_seed, first_seed + 15):
        try:
            await check(workers, seed + 1000 * (lane == "grpc"))
        except Exception as error:
            raise AssertionError(f"seed {seed} on {lane}") from error
