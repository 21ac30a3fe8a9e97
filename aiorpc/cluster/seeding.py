"""Keeps the items of a map from drawing the same random numbers out of copies of one generator.

A generator that all items share gets a new seed for each call. Where the function reaches several of one
kind, each item may have its own, whose numbers must stay as they are. Those are only watched, and the map
fails if two workers have drawn from one.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiorpc.cluster import shares
from aiorpc.codec import bytecode, definitions
from aiorpc.containers import everything_in
from aiorpc.lazy import is_tensor
from aiorpc.scripting.generators import core_of, digest_of, is_generator, kinds, reseed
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
        counts = Counter(type(_generator_at(each)) for each in sources)
        shared = [each for each in sources if is_spread and counts[type(_generator_at(each))] == 1]
        watched = [each for each in sources if is_spread and counts[type(_generator_at(each))] > 1]
        seeded = [(each, digest_of(_generator_at(each))) for each in shared]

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
        for part in everything_in(item, kinds(), limit=_PARTS_OF_AN_ITEM):
            if is_generator(part):
                if (key := (id(generator := core_of(part)), digest_of(generator))) in self._in_items:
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


def _sources_of(fn: Any) -> list[Source]:
    reached, functions = [], [fn]
    # If this fails, the call will too, and say why. Or the code is not kept, and may then change nothing.
    with contextlib.suppress(Exception):
        sights = Survey([lambda: fn]).sights.values()
        reached = [sight.target for sight in sights if is_generator(sight.target)]
        functions = [constant for sight in sights for constant in sight.constants]
    # A `RandomState` is pickled with its bit generator, which is not one more.
    inner = {
        id(part) for each in reached if type(each) is np.random.RandomState for part in each.__reduce__()[1]
    }
    cores = {id(core): core for core in map(core_of, reached) if id(core) not in inner}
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
            if is_generator(value):
                found[module, name] = None
            elif type(value) is types.FunctionType and value.__module__ == module and value not in pending:
                pending.append(value)
    return list(found)


def _generator_at(source: Source) -> Any:
    is_named = type(source) is tuple
    return core_of(getattr(importlib.import_module(source[0]), source[1])) if is_named else source


# On the worker.


def run(fn: Any, item: Any, is_packed: bool, number: int, seeded: list[Any], watched: list[Source]) -> Any:
    """Returns the result, and the positions of the `watched` generators that have moved meanwhile."""
    for source, seed in seeded:
        reseed(_generator_at(source), seed + number)
    generators = list(map(_generator_at, watched))
    before = list(map(digest_of, generators))

    def with_draws(result: Any) -> Any:
        return result, [at for at, each in enumerate(generators) if digest_of(each) != before[at]]

    async def finish(result: Any) -> Any:
        while hasattr(type(result), "__await__"):
            result = await result
        return with_draws(result)

    result = shares.run(fn, item) if is_packed else fn(item)
    return finish(result) if hasattr(type(result), "__await__") else with_draws(result)
