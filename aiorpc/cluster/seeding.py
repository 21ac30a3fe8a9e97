"""Keeps the items of a map from drawing the same random numbers out of copies of one generator.

A generator that all items share gets a new seed for each call, and each worker's default generators get one
as the map reaches it. Where the function reaches several of one kind, each item may have its own, whose
numbers must stay as they are. Those are only watched, and the map fails if two workers have drawn from one.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
import threading
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aiorpc.cluster import map_chunks
from aiorpc.codec import bytecode, definitions
from aiorpc.lazy import is_tensor
from aiorpc.runtime.scope import current_request
from aiorpc.scripting.client_state import current_view
from aiorpc.scripting.generators import (
    core_of,
    digest_of,
    is_generator,
    kinds,
    parts_of,
    reseed,
    reseed_defaults,
)
from aiorpc.scripting.object_graph import ObjectGraph
from aiorpc.scripting.versions import sender_id
from aiorpc.utils.objects import everything_in

_PARTS_OF_AN_ITEM = 256
_ITEMS_REMEMBERED = 1024
_FUNCTIONS_FOLLOWED = 256
_SHARED = (
    "two workers have drawn the same numbers from their copies of a {}. Give each item a generator of its "
    "own, or let all items share a single one"
)

# Seeds are counted, not drawn: torch uses only 32 bits of one, which would soon collide.
_calls = itertools.count(1)

# One for each depth of nested calls, so that an item can run a map of its own.
_turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

Source = Any  # A generator, or the names of its importable module and of its variable there.


class Task(NamedTuple):
    """One call of a map."""

    item: Any
    is_packed: bool
    number: int
    repeated: list[tuple[Any, int]]  # The item's generators that need new seeds.
    sets_seeds: bool
    sender: bytes  # Empty if the default generators need no new seeds.


class Seeding:
    """The caller's side, for one map."""

    def __init__(self, fn: Callable[[Any], Any], is_spread: bool) -> None:
        """Unless the items are spread, the worker's one copy of each generator is all that they need."""
        reach = _ReachedGenerators(fn)
        sources = reach.sources if is_spread else []
        counts = Counter(type(_generator_at(each)) for each in sources)
        # A seed sequence cannot be given a new seed: items may derive theirs from its entropy.
        counts[np.random.SeedSequence] += 1
        shared = [each for each in sources if counts[type(_generator_at(each))] == 1]
        watched = [each for each in sources if counts[type(_generator_at(each))] > 1]
        seeded = [(each, digest_of(_generator_at(each))) for each in shared]

        # As a closure it stays on each worker, and so does a generator in a partial or a callable object.
        def work(task: tuple[Any, ...]) -> Any:
            return run(fn, task, seeded, watched)

        self._fn, self._work, self._watched = fn, work if reach.sources else None, watched
        self._is_spread, self._sets_seeds = is_spread, reach.sets_seeds
        self._reseeded: set[object] = set()  # The connections whose default generators have new seeds.
        self._drawers: dict[int, object] = {}
        self._in_items: OrderedDict[tuple[int, int], Any] = OrderedDict()

    def call_for(self, item: Any, is_packed: bool, workers: Iterable[object]) -> tuple[Any, Any] | None:
        """The function and its arguments, or None if the item can go as it is."""
        repeated = [] if is_packed else list(self._repeated_in(item))
        # Code that sets seeds may set the same on each worker, as when it first builds a model there.
        reseeds = self._is_spread and (self._sets_seeds or not self._reseeded.issuperset(workers))
        if not (repeated or reseeds or self._sets_seeds or self._work):
            return None
        task = item, is_packed, next(_calls), repeated, self._sets_seeds, sender_id() if reseeds else b""
        return (run, (self._fn, task)) if self._work is None else (self._work, (task,))

    def _repeated_in(self, item: Any) -> Iterator[tuple[Any, int]]:
        """The generators that an earlier item had too, in the same state."""
        if is_tensor(item) or type(item) is np.ndarray:
            return
        for part in everything_in(item, kinds(), limit=_PARTS_OF_AN_ITEM):
            if is_generator(part):
                if (key := (id(generator := core_of(part)), digest_of(generator))) in self._in_items:
                    yield part, key[1]
                self._in_items[key] = generator
                self._in_items.move_to_end(key)
                if len(self._in_items) > _ITEMS_REMEMBERED:
                    self._in_items.popitem(last=False)

    def on_reply(self, drawn_from: list[int], worker: object) -> RuntimeError | None:
        """Returns an error if the call has drawn from a watched generator that another worker has used."""
        self._reseeded.add(worker)
        for index in drawn_from:
            if self._drawers.setdefault(index, worker) is not worker:
                return RuntimeError(_SHARED.format(type(_generator_at(self._watched[index])).__name__))
        return None


class _ReachedGenerators:
    """The generators that a function can reach, and whether its code mentions seeding."""

    def __init__(self, fn: Any) -> None:
        targets, imported = [], [fn]
        # If this fails, the call will too, and say why. Or the code is not kept, and may then change nothing.
        with contextlib.suppress(Exception):
            nodes = ObjectGraph([lambda: fn]).nodes.values()
            targets = [node.target for node in nodes]
            imported = [constant for node in nodes for constant in node.constants]
        found = [each for each in targets if is_generator(each) or type(each) is np.random.SeedSequence]
        inner = {id(part) for each in found for part in parts_of(core_of(each))}
        # A wrapper wins over its core, since NumPy 1 pickles the two apart.
        found.sort(key=lambda each: each is not core_of(each))
        self.sources: list[Source] = list(
            {id(core_of(each)): each for each in found if id(core_of(each)) not in inner}.values()
        )
        self.sets_seeds = False
        self._functions = [each for each in targets if type(each) is types.FunctionType]
        for each in imported:
            self._follow(each)
        for function in self._functions:
            self._read(function)

    def _follow(self, value: Any) -> None:
        for each in vars(value).values() if isinstance(value, type) else (value,):
            is_new = type(each) is types.FunctionType and each not in self._functions
            if is_new and len(self._functions) < _FUNCTIONS_FOLLOWED and _is_followed(each.__module__):
                self._functions.append(each)

    def _read(self, function: Any) -> None:
        """Adds the generators that a function names. Each worker's import makes the same, so those count."""
        code, namespace = function.__code__, function.__globals__
        names = bytecode.all_names(code)
        is_installed = "-packages" in code.co_filename  # A library is not followed beyond the module.
        self.sets_seeds |= any("seed" in name and callable(namespace.get(name, len)) for name in names)
        scopes: list[tuple[Any, Collection[str]]] = [(namespace, bytecode.global_names(code))]
        for scope, mentioned in scopes:
            is_imported = scope is not namespace or not definitions.goes_by_value(function)
            for name in filter(scope.__contains__, mentioned):
                value, source = scope[name], (scope.get("__name__"), name)
                if is_imported and is_generator(value) and source not in self.sources:
                    self.sources.append(source)
                elif not isinstance(value, types.ModuleType):
                    if not is_installed or getattr(value, "__module__", None) == function.__module__:
                        self._follow(value)
                elif not is_installed and _is_followed(value.__name__):
                    scopes += [] if any(vars(value) is each for each, _ in scopes) else [(vars(value), names)]


def _is_followed(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("aiorpc", "numpy", "torch")


def _generator_at(source: Source) -> Any:
    is_named = type(source) is tuple
    return core_of(getattr(importlib.import_module(source[0]), source[1]) if is_named else source)


# On the worker.


def run(fn: Any, fields: tuple[Any, ...], seeded: Iterable[Any] = (), watched: Iterable[Source] = ()) -> Any:
    """Returns the result, and the positions of the `watched` generators that have moved meanwhile."""
    task, generators = Task(*fields), list(map(_generator_at, watched))
    request: Any = current_request.get()
    # An item that sets a seed must not share the generator with one on another thread.
    with _turns[request.depth] if task.sets_seeds else contextlib.nullcontext():
        if task.sender and task.sender != sender_id():
            reseed_defaults(task.number)
        for source, seed in (*seeded, *task.repeated):
            generator = _generator_at(source)
            if (view := current_view.get(None)) is not None:
                view.client.objects.disown([source, generator, *parts_of(generator)])
            reseed(generator, seed + task.number)
        before = list(map(digest_of, generators))
        result = map_chunks.run(fn, task.item) if task.is_packed else fn(task.item)

    def with_draws(result: Any) -> Any:
        return result, [at for at, each in enumerate(generators) if digest_of(each) != before[at]]

    async def finish(result: Any) -> Any:
        while hasattr(type(result), "__await__"):
            result = await result
        return with_draws(result)

    return finish(result) if hasattr(type(result), "__await__") else with_draws(result)
