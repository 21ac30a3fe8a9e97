"""Lends the caller's random generator to a worker, which then draws what one process would have."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aiorpc._torch import CPU, generators
from aiorpc.autograd import current_checkpoint
from aiorpc.utils.forking import on_fork

T = TypeVar("T")

_lent_out: set[LentState] = set()
on_fork(after_in_child=_lent_out.clear)


class LentState:
    """At the caller, for one request. In a checkpoint it is logged like a random operator."""

    def __init__(self, *, may_draw: bool) -> None:
        """One that is not expected to draw leaves other threads' requests alone."""
        self._may_draw = may_draw

    def __enter__(self) -> LentState:
        region = current_checkpoint()
        self._replay = region and region.replay
        with generators.lock:
            self._found = self.state = generators.read(CPU)
            if self._may_draw and _lent_out:  # Another thread's worker may be drawing these very numbers.
                self.state = _derived(self._found, os.urandom(8))
            self._logged: list[Any] = [self.state, None]
            if region is not None:
                self._logged = region.take(LentState, self._logged) or self._logged
                self.state = self._logged[0]
            if self._may_draw and self.state is self._found:
                _lent_out.add(self)
        return self

    def end_at(self, state: torch.Tensor | None) -> None:
        """Takes the state in which the worker left it, if that drew."""
        if not self._replay:
            self._logged[1] = state
        elif CPU not in self._replay.log.starts:
            return
        if (state := self._logged[1]) is not None and (self._replay or self.state is self._found):
            with generators.lock:
                now = generators.read(CPU)
                is_untouched = torch.equal(now, self._found)
                generators.write(CPU, state if is_untouched else _derived(now, state.numpy().tobytes()))

    def __exit__(self, *_: object) -> None:
        _lent_out.discard(self)


class Seed:
    """A seed from the caller's generator, which moves on only if the seed turns out to be used."""

    def __init__(self, *, is_used: bool) -> None:
        """If it `is_used`, as far as is known, the next seed differs even before this one is settled."""
        with generators.lock:
            self._found = generators.read(CPU)
            self.value = _digest(self._found, b"seed")
            self._left = _derived(self._found, b"next") if is_used else None
            if self._left is not None:
                generators.write(CPU, self._left)

    def settle(self, *, was_used: bool) -> None:
        if was_used == (self._left is not None):
            return
        with generators.lock:
            now = generators.read(CPU)
            if self._left is None:
                generators.write(CPU, _derived(now, b"next"))
            elif torch.equal(now, self._left):
                generators.write(CPU, self._found)


def of_microbatch(seed: int, index: int) -> int:
    """The numbers just above it are for its visits to stages."""
    return hash((seed, index)) % (1 << 56)


def run_from(state: torch.Tensor, function: Callable[[], T]) -> tuple[T, torch.Tensor | None]:
    """On the worker. Its other threads neither disturb the lent state nor are disturbed."""
    return generators.run_from(state, CPU, function)


def run_on(device: torch.device, function: Callable[[], T]) -> T:
    """Seeds a device's generator from the CPU's, which moves on only if `function` draws."""
    if device == CPU or not generators.exists(device):
        return function()
    with generators.lock:
        state = _derived(generators.read(CPU), b"", device)
    result, after = generators.run_from(state, device, function)
    if after is not None:
        torch.rand((), device=CPU)
    return result


def _derived(state: torch.Tensor, salt: bytes, device: torch.device = CPU) -> torch.Tensor:
    return generators.state_for(_digest(state, salt), device)


def _digest(state: torch.Tensor, salt: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(state.numpy().tobytes() + salt, digest_size=7).digest(), "little")
