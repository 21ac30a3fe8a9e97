"""Keeps the items of a map from drawing the same random numbers out of copies of one generator.

A generator that all items share gets a new seed for each call. Where the function reaches several of one
kind, each item may have its own, whose numbers must stay as they are. Those are only watched, and the map
fails if two workers have drawn from one.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import pickle
import random
import sys
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiorpc.cluster import shares
from aiorpc.codec import bytecode, definitions
from aiorpc.containers import everything_in
from aiorpc.lazy import imported, is_tensor, torch
from aiorpc.scripting import digests
from aiorpc.scripting.survey import Survey

_PARTS_OF_AN_ITEM = 256
_ITEMS_REMEMBERED = 1024
_SHARED = (
    "two workers have drawn the same numbers from their copies of a {}. Give each item a generator of its "
    "own, or let all items share a single one"
)

# Seeds are counted, not drawn: torch uses only 32 bits of one, which would soon collide.
_calls = itertools.count(1)

Source = Any  # A generator, or the names of its importable module and of its variable there.


class Seeding:
    """The caller's side, for one map."""

    def __init__(self, fn: Callable[[Any], Any], is_spread: bool) -> None:
        """Unless the items are spread, the worker's one copy of each generator is all that they need."""
        sources = _sources_of(fn)
        kinds = Counter(type(_generator_at(each)) for each in sources)
        shared = [each for each in sources if is_spread and kinds[type(_generator_at(each))] == 1]
        watched = [each for each in sources if is_spread and kinds[type(_generator_at(each))] > 1]
        seeded = [(each, _seed_of(_generator_at(each))) for each in shared]

        # As a closure it stays on each worker, and so does a generator in a partial or a callable object.
        def work(number: int, item: Any, is_packed: bool, repeated: list[Any]) -> Any:
            return run(fn, item, is_packed, number, [*seeded, *repeated], watched)

        self.work, self._watched, self._has_sources = work, watched, bool(sources)
        self._drawers: dict[int, object] = {}
        self._in_items: OrderedDict[tuple[int, int], Any] = OrderedDict()

    def arguments(self, item: Any, is_packed: bool) -> tuple[Any, ...] | None:
        """For `work`, or None if the call does not need it."""
        repeated = [] if is_packed else list(self._repeated_in(item))
        return (next(_calls), item, is_packed, repeated) if repeated or self._has_sources else None

    def _repeated_in(self, item: Any) -> Iterator[tuple[Any, int]]:
        """The generators that an earlier item had too, in the same state."""
        if is_tensor(item) or type(item) is np.ndarray:
            return
        for part in everything_in(item, _kinds(), limit=_PARTS_OF_AN_ITEM):
            if _is_generator(part):
                if (key := (id(generator := _core_of(part)), _seed_of(generator))) in self._in_items:
                    yield generator, key[1]
                self._in_items[key] = generator
                self._in_items.move_to_end(key)
                if len(self._in_items) > _ITEMS_REMEMBERED:
                    self._in_items.popitem(last=False)

    def clash(self, drawn_from: list[int], worker: object) -> RuntimeError | None:
        """The error, if a call has drawn from a watched generator that another worker has used too."""
        for index in drawn_from:
            if self._drawers.setdefault(index, worker) is not worker:
                return RuntimeError(_SHARED.format(type(_generator_at(self._watched[index])).__name__))
        return None


def _kinds() -> tuple[type, ...]:
    of_numpy = np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return random.Random, *of_numpy, *([torch.Generator] if imported("torch") else [])


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), _kinds()) and not isinstance(value, random.SystemRandom)


def _core_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def _sources_of(fn: Any) -> list[Source]:
    reached, functions = [], [fn]
    # If this fails, the call will too, and say why. Or the code is not kept, and may then change nothing.
    with contextlib.suppress(Exception):
        sights = Survey([lambda: fn], lambda _: ()).sights.values()
        reached = [sight.target for sight in sights if _is_generator(sight.target)]
        functions = [constant for sight in sights for constant in sight.constants]
    # A `RandomState` is pickled with its bit generator, which is not one more.
    inner = {
        id(part) for each in reached if type(each) is np.random.RandomState for part in each.__reduce__()[1]
    }
    cores = {id(core): core for core in map(_core_of, reached) if id(core) not in inner}
    return [*cores.values(), *_in_modules(functions)]


def _in_modules(values: list[Any]) -> list[tuple[str, str]]:
    """The global generators that importable functions mention. Each worker's import makes the same ones."""
    found: dict[tuple[str, str], None] = {}
    pending = [each for each in values if type(each) is types.FunctionType]
    for function in pending:
        module = function.__globals__.get("__name__", "")
        if definitions.goes_by_value(function) or module.partition(".")[0] in sys.stdlib_module_names:
            continue
        for name in bytecode.global_names(function.__code__):
            value = function.__globals__.get(name)
            if _is_generator(value):
                found[module, name] = None
            elif type(value) is types.FunctionType and value.__module__ == module and value not in pending:
                pending.append(value)
    return list(found)


def _generator_at(source: Source) -> Any:
    is_named = type(source) is tuple
    return _core_of(getattr(importlib.import_module(source[0]), source[1])) if is_named else source


def _seed_of(generator: Any) -> int:
    """A digest of its state."""
    if isinstance(generator, random.Random):
        state = generator.getstate()
    elif isinstance(generator, np.random.BitGenerator):
        state = generator.state
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.get_state().tolist()
    return int.from_bytes(digests.digest(pickle.dumps(state))[:7], "little")


# On the worker.


def run(fn: Any, item: Any, is_packed: bool, number: int, seeded: list[Any], watched: list[Source]) -> Any:
    """Returns the result, and the positions of the `watched` generators that have moved meanwhile."""
    for source, seed in seeded:
        _reseed(_generator_at(source), seed + number)
    generators = list(map(_generator_at, watched))
    before = list(map(_seed_of, generators))

    def with_draws(result: Any) -> Any:
        return result, [at for at, each in enumerate(generators) if _seed_of(each) != before[at]]

    async def finish(result: Any) -> Any:
        while hasattr(type(result), "__await__"):
            result = await result
        return with_draws(result)

    result = shares.run(fn, item) if is_packed else fn(item)
    return finish(result) if hasattr(type(result), "__await__") else with_draws(result)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        with generator.lock:  # Unlike `state`, this covers the seed sequence, from which `spawn` derives.
            generator.__setstate__(type(generator)(seed).__getstate__())
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(seed, 1 << 32))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
