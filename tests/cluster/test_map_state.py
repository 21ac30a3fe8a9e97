"""A map keeps the modes of its call, and its items draw different random numbers."""

import functools
import random
import sys
import time

import numpy as np
import pytest
import torch

import aiorpc
from aiorpc.autograd.passes import ambient_context
from tests.scripting.conftest import Notebook

IMPORTED = np.random.default_rng(0)


@pytest.fixture
async def pool(workers):
    async with aiorpc.pool(workers) as pool:
        yield pool


async def collect(results):
    return [each async for each in results]


def draw_from(generator, _item=None):
    time.sleep(0.001)  # So that the items spread.
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return generator.random()


def draw_imported(_item):
    return draw_from(IMPORTED)


def in_a_global(generator):
    script = Notebook()
    script.generator, script.draw_from = generator, draw_from
    return script("def f(_): return draw_from(generator)").f


def in_a_coroutine(generator):
    async def draw(_):
        return draw_from(generator)

    return draw


GENERATORS = {
    "numpy": lambda: np.random.default_rng(0),
    "legacy numpy": lambda: np.random.RandomState(0),
    "torch": lambda: torch.Generator().manual_seed(0),
    "random": lambda: random.Random(0),
}


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
async def test_items_that_share_a_generator_repeat_no_number(pool, make):
    generator, drawn = make(), []
    for fn in (
        in_a_global(generator),
        in_a_coroutine(generator),
        lambda _: draw_from(generator),
        functools.partial(draw_from, generator),
    ):
        drawn += await collect(pool.map(fn, [*range(12), *torch.ones(6)]))
    drawn += await collect(pool.map(lambda item: draw_from(*item), [(make(), 0)] * 6))
    assert len(set(drawn)) == len(drawn) == 78


async def test_nor_do_those_that_use_a_modules_generator_or_spawn_from_one(pool):
    parent = np.random.default_rng(0)
    for fn in (draw_imported, lambda _: draw_from(parent.spawn(1)[0])):
        assert len(set(await collect(pool.map(fn, range(20))))) == 20


async def test_items_with_generators_of_their_own_get_the_numbers_of_one_process(pool):
    def make():
        return [np.random.default_rng(seed // 2) for seed in range(12)]

    expected, own = list(map(draw_from, make())), make()
    assert await collect(pool.map(lambda n: draw_from(own[n]), range(12))) == expected
    assert await collect(pool.map(draw_from, make())) == expected


async def test_a_map_fails_if_two_workers_draw_from_one_of_several_generators(pool):
    several = [random.Random(0), random.Random(1)]
    with pytest.raises(RuntimeError, match="same numbers"):
        await collect(pool.map(lambda _: draw_from(several[0]), range(30)))


async def test_one_worker_draws_what_one_process_would(workers):
    fn = functools.partial(draw_from, random.Random(0))
    async with aiorpc.pool(workers[:1]) as pool:
        there = [await collect(pool.map(fn, torch.ones(3), concurrency=1)) for _ in range(2)]
    assert there == [[fn(), fn(), fn()], [fn(), fn(), fn()]]


DEFAULTS = {
    "torch": ("torch.manual_seed", "torch.rand((), dtype=torch.float64).item()"),
    "numpy": ("np.random.seed", "np.random.rand()"),
    "random": ("random.seed", "random.random()"),
}


def script_with(seed, draw):
    return Notebook()(f"""
        import random, time, torch, numpy as np
        def set_up(n): {seed}(n)
        def draw(_): time.sleep(0.002); return {draw}
        def repeatable(n): set_up(n); return draw(n)
    """)


@pytest.mark.parametrize("calls", DEFAULTS.values(), ids=DEFAULTS)
async def test_workers_that_were_seeded_alike_repeat_no_number(workers, pool, calls):
    script = script_with(*calls)
    for items in (range(12), torch.ones(12)):
        for worker in workers:
            await worker.call(script.set_up, 0)
        assert len(set(await collect(pool.map(script.draw, items)))) == 12


@pytest.mark.parametrize("calls", DEFAULTS.values(), ids=DEFAULTS)
async def test_an_item_that_sets_its_seed_gets_the_numbers_of_one_process(workers, pool, calls):
    repeatable = script_with(*calls).repeatable
    expected = [await workers[0].call(repeatable, n) for n in range(12)]
    assert await collect(pool.map(repeatable, range(12))) == expected


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
async def test_the_caller_may_draw_the_items_from_the_generator_that_they_share(pool, make):
    draw, drawn = in_a_global(generator := make()), []
    for _ in range(2):
        drawn += await collect(pool.map(draw, (draw_from(generator) for _ in range(12))))
    assert len(set(drawn)) == 24


async def test_a_generator_is_found_through_its_module(pool):
    script = Notebook()
    script.helpers = sys.modules[__name__]
    script("def f(item): return helpers.draw_imported(item)")
    assert len(set(await collect(pool.map(script.f, range(20))))) == 20


async def test_a_map_fails_if_two_workers_spawn_from_one_seed_sequence(pool):
    sequence = np.random.SeedSequence(0)
    derived = pool.map(lambda n: draw_from(np.random.default_rng([sequence.entropy, n])), range(6))
    assert await collect(derived) == [np.random.default_rng([0, n]).random() for n in range(6)]
    with pytest.raises(RuntimeError, match="same numbers"):
        await collect(pool.map(lambda _: draw_from(np.random.default_rng(sequence.spawn(1)[0])), range(30)))


async def test_each_item_sees_the_variables_as_its_iterator_has_left_them(pool):
    config = {}
    items = (config.update(n=n) for n in range(100))
    assert await collect(pool.map(lambda _: config["n"], items)) == list(range(100))


def surroundings(_item):
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), ambient_context.get()


async def test_items_run_in_the_modes_and_the_context_of_the_call(pool):
    items = [0, torch.ones(1)] * 10
    plain = pool.map(surroundings, items)
    with aiorpc.autograd.context(), torch.no_grad(), torch.autocast("cpu"):
        inside, expected = pool.map(surroundings, items), surroundings(None)
        assert set(await collect(plain)) == {(True, False, 0)}
        assert surroundings(None) == expected
    assert set(await collect(inside)) == {expected}
