"""torch's default generators, which all threads share. A context can be given a state of its own in one.

Hold `lock` to read or write a state. Random operators hold it too, but only while `gate` has users.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aiorpc._torch import CPU, patches
from aiorpc.utils.forking import on_fork

T = TypeVar("T")
States = dict[torch.device, torch.Tensor]

lock = threading.RLock()
watchers = 0
jumps = 0  # How often, while watched, a generator was found in another state than it was left in.

_left_at: States = {}
_shared: States = {}  # The process's own states, while a private one is in their place.
_loaded: dict[torch.device, States] = {}  # Where the state that each generator has belongs.
_private: contextvars.ContextVar[dict[torch.device, States] | None] = contextvars.ContextVar(
    "aiorpc.generators", default=None
)


class _Gate:
    """What random operators pass, on every thread, once it has been used."""

    def __init__(self) -> None:
        self.users: set[object] = set()
        self.unlocked: set[int] = set()  # The operators under way that began while there was no user.
        self.around_draws: Callable[..., Any] = lambda run, *_: run()

    def add_user(self, user: object) -> None:
        """Makes random operators take the lock until `user` is discarded from `users`."""
        patches.wrap_random_operators(self)
        self.users.add(user)
        while self.unlocked:
            time.sleep(0.0001)

    def draw(self, run: Callable[[], T], operator: object, tensor: torch.Tensor) -> T:
        with lock:
            switch(tensor.device)
            return self.around_draws(run, operator, tensor)


gate = _Gate()


def exists(device: torch.device) -> bool:
    return device == CPU or hasattr(getattr(torch, device.type, None), "set_rng_state")


def watch(change: int) -> None:
    global watchers
    watchers += change
    if not watchers:
        _left_at.clear()


def read(device: torch.device) -> torch.Tensor:
    """This context's state. A difference from the last one known counts as a jump."""
    switch(device)
    return _observe(device)


def read_after_drawing(device: torch.device) -> torch.Tensor:
    return _note(device, _state_of(device))


def write(device: torch.device, state: torch.Tensor) -> None:
    switch(device)
    _put(device, state)


def seed(value: int, *, returns_state: bool) -> torch.Tensor | None:
    """Seeds this context's state for the CPU."""
    with lock:
        switch(CPU)
        torch.default_generator.manual_seed(value)
        return read_after_drawing(CPU) if returns_state or watchers else None


def has_left(state: torch.Tensor | None) -> bool:
    with lock:
        return state is None or not torch.equal(read(CPU).view(torch.int64), state.view(torch.int64))


def switch(device: torch.device) -> None:
    """Loads the state that this context draws from."""
    wanted = (_private.get() or {}).get(device) or _shared  # An empty one's function has returned.
    if (holder := _loaded.get(device, _shared)) is not wanted:
        holder[device] = _observe(device)
        _put(device, wanted[device])
        _loaded[device] = wanted


def state_for(seed: int, device: torch.device) -> torch.Tensor:
    with contextlib.suppress(NotImplementedError):
        return torch.Generator(device).manual_seed(seed).get_state()
    backend = torch.get_device_module(device)  # One from outside torch may have only its default generators.
    before = {
        each: _state_of(each)
        for at in range(backend.device_count())
        for each in [torch.device(device.type, at)]
    }
    backend.manual_seed_all(seed)
    state = _state_of(device)
    for each, earlier in before.items():
        backend.set_rng_state(earlier, each)
    return state


def run_from(
    state: torch.Tensor, device: torch.device, function: Callable[[], T]
) -> tuple[T, torch.Tensor | None]:
    """Runs `function` with a private state. Also returns the one that it ends in, if it drew."""
    own, user = {device: state}, object()
    gate.add_user(user)
    token = _private.set({**(_private.get() or {}), device: own})
    try:
        with lock:
            switch(device)  # For kernels that draw without an operator.
        result = function()
    finally:
        _private.reset(token)
        with lock:
            switch(device)
            after = own.pop(device)
        gate.users.discard(user)
    return result, None if torch.equal(after, state) else after


def _observe(device: torch.device) -> torch.Tensor:
    global jumps
    state, last = _state_of(device), _left_at.get(device)
    if last is not None and not torch.equal(state, last):
        jumps += 1
    return _note(device, state)


def _note(device: torch.device, state: torch.Tensor) -> torch.Tensor:
    if watchers:
        _left_at[device] = state
    return state


def _state_of(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)


def _put(device: torch.device, state: torch.Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
    _note(device, state)


def _after_fork() -> None:
    global lock
    lock = threading.RLock()
    gate.unlocked.clear()


on_fork(after_in_child=_after_fork)
