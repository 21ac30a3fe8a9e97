"""Grad mode and autocast. torch keeps them for each thread; aiorpc carries them with a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from aiorpc.lazy import imported, torch, torch_private

T = TypeVar("T")


class Modes(NamedTuple):
    grad: bool
    autocast: Mapping[str, str] | None = None  # From device type to the name of a dtype.
    caches_casts: bool = True

    def install(self) -> Modes:
        """Makes these the thread's modes, and returns the ones that it had."""
        previous = current()
        self.impose()
        return previous

    def impose(self) -> None:
        if (now := current()) is not self and imported("torch"):
            torch_private.set_modes(*self, was_casting=bool(now.autocast))


GRAD, NO_GRAD = Modes(True), Modes(False)


def current() -> Modes:
    if not imported("torch"):
        return NO_GRAD
    is_casting = torch_private.is_any_autocast_enabled() or any(
        map(torch.is_autocast_enabled, torch_private.UNCHECKED_AUTOCAST)
    )
    if is_casting or not torch.is_autocast_cache_enabled():
        return Modes(
            torch.is_grad_enabled(),
            torch_private.autocast_dtypes() or None,
            torch.is_autocast_cache_enabled(),
        )
    return GRAD if torch.is_grad_enabled() else NO_GRAD


def watch() -> Callable[[], bool]:
    """A quick test of whether code has switched this thread's grad mode or autocast since."""
    now = current()
    if now.autocast or not imported("torch"):
        return lambda: current() != now
    has_grad, is_casting, grad = torch.is_grad_enabled, torch_private.is_any_autocast_enabled, now.grad
    return lambda: has_grad() is not grad or is_casting()


def call_inside(
    guard: AbstractContextManager[Any], function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    with guard:
        return function(*args, **kwargs)


def guarded(guards: Sequence[Callable[[], Any]], function: Callable[..., T]) -> Callable[..., T]:
    """For one call."""
    for guard in guards:
        function = functools.partial(call_inside, guard(), function)
    return function
