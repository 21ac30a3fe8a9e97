"""Random training programs whose calls are mostly not awaited, each beside the same program in one process.

python -m tests.optim.programs --count 2000 [--first SEED]
"""

import argparse
import asyncio
import contextvars
import copy
import functools
import random
import time

import torch
from torch import nn
from torch.nn.functional import mse_loss

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.support import PATIENCE

STEPS = 16

same = functools.partial(torch.testing.assert_close, rtol=1e-7, atol=1e-9)


class Lagging(nn.Linear):
    """Slow enough, in one direction or the other, for a later call to overtake it."""

    def __init__(self, forward_seconds, backward_seconds):
        super().__init__(3, 3, dtype=torch.float64)
        self.seconds = forward_seconds, backward_seconds

    def forward(self, x):
        time.sleep(self.seconds[0])
        y = super().forward(x).tanh()
        if y.requires_grad:
            y.register_hook(lambda _, seconds=self.seconds[1]: time.sleep(seconds))
        return y * (1 if self.training else 0.5)


class Program:
    """With `is_plain` nothing in it suspends, so a thread without a loop can run it."""

    def __init__(self, seed, is_plain):
        self.random, self.is_plain = random.Random(seed), is_plain
        self.generator = torch.Generator().manual_seed(seed)
        self.checks = []  # Futures, with what they have to give.

    def chance(self, probability):
        return self.random.random() < probability

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    async def result(self, future):
        return future.wait(PATIENCE) if self.is_plain else await asyncio.wait_for(future, PATIENCE)

    async def start(self, future, expected=None):
        self.checks.append((future, copy.deepcopy(expected)))
        if self.chance(0.15):
            await self.result(future)

    async def build(self, workers):
        layers = [Lagging(*self.random.choices([0, 0, 0.002], k=2)) for _ in range(self.random.randint(2, 4))]
        for parameter in nn.Sequential(*layers).parameters():
            parameter.data = self.noise(*parameter.shape)
        has_head = self.chance(0.5)
        if len(layers) - has_head > 1 and self.chance(0.3):
            layers[1].weight = layers[0].weight
        self.whole = nn.Sequential(*layers)
        self.head = copy.deepcopy(layers[-1]) if has_head else None
        self.stages = [
            await self.result(RemoteModule.create(self.random.choice(workers), layer))
            for layer in layers[: len(layers) - has_head]
        ]
        self.pipeline = Pipeline(self.stages, microbatches=2)
        kind, options = self.random.choice([(torch.optim.SGD, {"momentum": 0.5}), (torch.optim.Adam, {})])
        params = [*self.stages, *([self.head] if has_head else [])]
        self.ours = await self.result(DistributedOptimizer.create(kind, params, lr=0.1, **options))
        self.theirs = kind(self.whole.parameters(), lr=0.1, **options)
        self.scalers = (
            GradScaler("cpu", 4.0, growth_interval=2),
            torch.amp.GradScaler("cpu", 4.0, growth_interval=2),
        )

    async def forward(self, x):
        way = self.random.randrange(3)
        if way == 0:
            x = await self.result(self.pipeline(x))
        else:
            for stage in self.stages[:-1]:
                x = stage.remote(x).by_value() if way == 1 else await self.result(stage(x))
            x = await self.result(self.stages[-1](x))
        return x if self.head is None else self.head(x)

    async def backward(self, scales=(None, None)):
        x, target = self.noise(4, 3), self.noise(4, 3)
        expected = mse_loss(self.whole(x), target)
        if self.head is None and scales[0] is None and self.chance(0.4):
            loss = self.pipeline.forward_backward(given := x.clone(), target=target, loss_fn=mse_loss)
            given.zero_()  # The call has taken its snapshot, however late it is sent.
            await self.start(loss, expected.detach())
        else:
            loss = mse_loss(await self.forward(x), target)
            same(loss, expected)
            loss = loss if scales[0] is None else scales[0](loss)
            if self.is_plain and self.chance(0.3):
                loss.backward()
            else:
                await self.start(aiorpc.backward(loss))
        (expected if scales[1] is None else scales[1](expected)).backward()

    async def zero_grad(self):
        to_none = self.chance(0.7)
        self.theirs.zero_grad(to_none)
        await self.start(self.ours.zero_grad(to_none))

    async def clip(self):
        expected = nn.utils.clip_grad_norm_(self.whole.parameters(), 0.3).double()
        norm = self.ours.clip_grad_norm_(0.3)
        await self.start(norm.then(lambda done: done.value().double()), expected)

    async def step(self):
        self.theirs.step()
        await self.start(self.ours.step())

    async def train(self):
        await self.backward()
        if self.chance(0.5):
            await self.clip()
        await self.step()

    async def train_scaled(self):
        ours, theirs = self.scalers
        factor = self.random.choice([1, 1, torch.inf])
        await self.zero_grad()
        await self.backward([lambda loss, each=each: each.scale(loss * factor) for each in self.scalers])
        theirs.step(self.theirs), theirs.update()
        await self.start(ours.step(self.ours))
        ours.update()
        await self.zero_grad()

    async def schedule(self):
        self.ours.param_groups[0]["lr"] = self.theirs.param_groups[0]["lr"] = self.random.random() / 5

    async def reset(self):
        self.ours.state.clear(), self.theirs.state.clear()

    async def switch(self):
        index, mode = self.random.randrange(len(self.stages)), self.chance(0.5)
        self.whole[index].train(mode)
        await self.start(self.stages[index].train(mode))

    async def save(self):
        await self.start(self.pipeline.state_dict(), self.whole[: len(self.stages)].state_dict())
        saved = self.ours.state_dict().then(lambda done: done.value()["state"])
        await self.start(saved, self.theirs.state_dict()["state"])

    async def load_weights(self):
        index = self.random.randrange(len(self.stages))
        state = {"bias": self.noise(3)}
        self.whole[index].load_state_dict(state, strict=False)
        await self.start(self.stages[index].load_state_dict(state, strict=False))
        state["bias"].zero_()

    async def load_optimizer(self):
        state = copy.deepcopy(self.theirs.state_dict())
        for entry in state["state"].values():
            entry.get("exp_avg", entry.get("momentum_buffer")).mul_(0.5)
        self.theirs.load_state_dict(copy.deepcopy(state))
        await self.start(self.ours.load_state_dict(state))

    async def run(self, workers):
        await self.build(workers)
        actions = [
            *(self.backward, self.zero_grad, self.clip, self.step, self.train, self.train, self.train_scaled),
            *(self.schedule, self.reset, self.switch, self.save, self.load_weights, self.load_optimizer),
        ]
        for action in (*self.random.choices(actions, k=STEPS), self.save):
            await action()
        for future, expected in self.checks:
            found = await self.result(future)
            if expected is not None:
                same(found, expected)
        if self.head is not None:
            same(self.head.state_dict(), self.whole[-1].state_dict())
        assert self.scalers[0].state_dict() == self.scalers[1].state_dict()


async def check(workers, seed):
    await Program(seed, is_plain=False).run(list(workers))


def check_plain(workers, seed):
    try:
        Program(seed, is_plain=True).run(list(workers)).send(None)
    except StopIteration:
        return
    raise AssertionError("a plain program has suspended")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, failed = range(options.first, options.first + options.count), []

    def note(seed, error):
        failed.append(seed)
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)

    async def on_a_loop():
        async with aiorpc.spawn(3) as workers:
            for seed in (each for each in seeds if each % 2):
                try:
                    await asyncio.create_task(check(workers, seed))
                except Exception as error:
                    note(seed, error)

    aiorpc.run(on_a_loop())
    with aiorpc.spawn(3) as workers:
        for seed in (each for each in seeds if not each % 2):
            try:
                contextvars.Context().run(check_plain, workers, seed)
            except Exception as error:
                note(seed, error)
    print(f"{options.count - len(failed)} of {options.count} programs agree with one process")
    return bool(failed)


if __name__ == "__main__":
    from tests.optim import programs  # So that the workers import its classes, as in the tests.

    raise SystemExit(programs.main())
