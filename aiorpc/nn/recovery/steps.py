"""A call of the user's function, with all that it takes to run it again."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
import torch

from aiorpc import autograd, trees
from aiorpc._torch import modules as insides
from aiorpc.codec import bytecode
from aiorpc.concurrency import loops, task_modes
from aiorpc.concurrency.future import Future, end_of, run_on
from aiorpc.nn.nesting import RemoteModel
from aiorpc.nn.recovery.arguments import Arguments, Passed, State
from aiorpc.nn.recovery.keepers import Action
from aiorpc.order import fence
from aiorpc.utils.objects import ABSENT, set_entry

Variable = types.CellType | tuple[dict[str, Any], str]
Bindings = dict[tuple[Any, ...], tuple[Variable, Any]]

_COMPARED = 4096  # The most numbers in a tensor of a result that is compared.
_SETTINGS = (dict, argparse.Namespace, types.SimpleNamespace)
_MAX_ENTRIES = 1024
_ENTRY = "entry"  # Of a dict or an object. It is no counter, since a keeper may have it too.


class Step:
    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, is_queued: bool
    ) -> None:
        if used_up := trees.leaves((args, kwargs), Iterator):
            raise TypeError(
                f"a step may run again, and would then get other items from the {type(used_up[0]).__name__}; "
                "pass it the batch"
            )
        self._fn = fn
        self._modes = task_modes.current()
        self._loop = loops.nearest() if loops.running() else None
        self._given: Any = (args, kwargs), Passed((args, kwargs) if is_queued else ())  # Until it begins.
        self.bindings: Bindings = {}
        self._numbers: list[torch.Tensor] | None = None  # Until it has finished.
        self._losses: autograd.Losses  # Of its latest run. They tell even if it returns nothing.
        self._awaited: Future[Any] | None = None
        self.edits: list[Action] = []  # What the caller changed since the step before.
        self.is_cancelled = self._has_run = False

    def begin(self, read_state: Callable[[], State]) -> None:
        """Its turn has come."""
        (given, passed), self._given = self._given, None
        passed.raise_if_changed(state := read_state())
        self.arguments = Arguments(given, state, read_state, on_a_loop=self._loop is not None)

    def run(self, flags: Bindings) -> Any:
        """`flags` collects the variables that steps assign to, but for counters. They are never set back."""
        if not self._has_run:
            self.bindings, self._has_run = _bindings_of(self._fn), True
        bindings = {key: each for key, each in self.bindings.items() if key not in flags}
        present = {key: _read(variable) for key, (variable, _) in bindings.items()}
        for key, (variable, then) in bindings.items():
            if present[key] is not then:
                _write(variable, then)
        try:
            args, kwargs = self.arguments.for_a_run()
            with autograd.listing_losses() as self._losses:
                return self._call(args, kwargs)
        finally:
            for key, (variable, then) in bindings.items():
                is_written = (now := _read(variable)) is not then
                if is_written and not (_is_number(then) and _is_number(now) and key[0] != _ENTRY):
                    flags[key] = variable, None
                elif now is not present[key] and (self._numbers is not None or not is_written):
                    _write(variable, present[key])

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self._modes.install()
        try:
            result = self._fn(*args, **kwargs)
            if isinstance(result, Future):
                result = result.wait()
            fence.wait(bool)
        except Exception:
            drain()
            raise
        finally:
            outer.install()
        if not inspect.isawaitable(result):
            return result
        whole = _with_its_operations(result)
        work = task_modes.WithModes(whole, self._modes._replace(autocast_depth=0))
        if self._loop is None:
            return loops.run(_awaiting(work))
        start = functools.partial(contextvars.copy_context().run, asyncio.ensure_future, work)
        for each in filter(inspect.iscoroutine, (whole, result)):
            weakref.finalize(start, each.close)  # A cancelled step may never start them.
        self._awaited = run_on(self._loop, start)
        try:
            if self.is_cancelled:
                self._awaited.cancel()
            return self._awaited.wait()
        finally:
            self._awaited = None

    def cancel(self) -> None:
        self.is_cancelled = True
        if (awaited := self._awaited) is not None:
            awaited.cancel()

    def note(self, result: Any, rates: list[float]) -> None:
        """It has finished, and has left these learning rates."""
        self._numbers, self._rates, self._first_losses = _numbers_in(result), rates, self._losses
        self.arguments.finish()

    def gave(self, result: Any, rates: list[float], tolerance: float) -> bool:
        """Whether the first run was like this one."""
        first, now = self._numbers or [], _numbers_in(result)
        if not self._losses.agree_with(self._first_losses, tolerance):
            return False
        if len(rates) != len(self._rates) or not np.allclose(rates, self._rates, tolerance, 0, True):
            return False
        return len(first) == len(now) and all(
            (one.shape, one.dtype) == (other.shape, other.dtype)
            and torch.allclose(one, other, rtol=tolerance, atol=tolerance / 100, equal_nan=True)
            for one, other in zip(first, now, strict=True)
        )


def _numbers_in(result: Any) -> list[torch.Tensor]:
    """Its small tensors, and the floats that look like a loss. Others may be times."""
    if isinstance(result, dict):
        floats = [each for key, each in result.items() if "loss" in str(key).lower()]
    else:
        floats = list(result[:1]) if isinstance(result, tuple | list) else [result]
    losses = [torch.tensor(each, dtype=torch.float64) for each in floats if isinstance(each, float)]
    found = (each for each in trees.leaves(result, torch.Tensor) if insides.has_data(each))
    small = (each for each in found if each.layout is torch.strided and each.numel() <= _COMPARED)
    return losses + [each.detach().to("cpu", copy=True) for each in small if each.is_floating_point()]


def drain() -> None:
    """Waits for what a failed run has started. The run's own error speaks for theirs."""
    while True:
        with contextlib.suppress(Exception):
            return fence.wait(bool)


async def _with_its_operations(awaitable: Awaitable[Any]) -> Any:
    async def wait_for_operations() -> None:
        await asyncio.gather(*(end_of(each.future) for each in fence.unfinished() if each.future))

    try:
        result = await awaitable
    except Exception:
        await wait_for_operations()
        drain()
        raise
    await wait_for_operations()
    fence.wait(bool)
    return result


async def _awaiting(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


# A function such as `lambda: train(batch)` has to find the batch of its own time.


def _bindings_of(fn: Any) -> Bindings:
    """The variables of `fn` and of its module's functions that it names, and the settings in those."""
    bindings: Bindings = {}
    pending, seen, holders = [fn], set(), []
    for each in pending:
        if isinstance(each, types.MethodType):
            holders.append(each.__self__)
        while isinstance(each, functools.partial | types.MethodType):
            each = each.func if isinstance(each, functools.partial) else each.__func__
        if type(each) is not types.FunctionType or each in seen:
            continue
        seen.add(each)
        for cell in each.__closure__ or ():
            bindings[(id(cell),)] = cell, _read(cell)
            pending.append(_read(cell))
        for name in bytecode.global_names(each.__code__):
            value = each.__globals__.get(name, ABSENT)
            bindings[id(each.__globals__), name] = (each.__globals__, name), value
            if type(value) is types.FunctionType and (
                value.__globals__ is each.__globals__ or value.__closure__
            ):
                pending.append(value)
    holders += [value for _, value in bindings.values() if isinstance(value, _SETTINGS) or _is_record(value)]
    for holder in (each for each in holders if not isinstance(each, torch.nn.Module | RemoteModel)):
        entries = holder if type(holder) is dict else getattr(holder, "__dict__", None)
        if type(entries) is dict and len(entries) <= _MAX_ENTRIES:
            bindings |= {
                (_ENTRY, id(entries), name): ((entries, name), each) for name, each in entries.copy().items()
            }
    return bindings


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | torch.Tensor) and not isinstance(value, bool)


def _read(variable: Variable) -> Any:
    if isinstance(variable, tuple):
        return variable[0].get(variable[1], ABSENT)
    try:
        return variable.cell_contents
    except ValueError:
        return ABSENT


def _write(variable: Variable, value: Any) -> None:
    if isinstance(variable, tuple):
        set_entry(*variable, value)
    elif value is ABSENT:
        del variable.cell_contents
    else:
        variable.cell_contents = value
