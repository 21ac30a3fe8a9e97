"""Grad mode and autocast. torch keeps them for each thread; aiorpc carries them with a call."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from aiorpc import _torch

T = TypeVar("T")

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_NO_AUTOCAST: Mapping[str, torch.dtype] = {}


def current_autocast() -> Mapping[str, torch.dtype]:
    if not _torch.is_any_autocast_enabled():
        return _NO_AUTOCAST
    return {
        kind: torch.get_autocast_dtype(kind) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    }


class Modes(NamedTuple):
    grad: bool
    autocast: Mapping[str, torch.dtype] = _NO_AUTOCAST

    @staticmethod
    def current() -> Modes:
        return Modes(torch.is_grad_enabled(), current_autocast())

    def install(self) -> Modes:
        """Makes these the thread's modes, and returns the ones that it had."""
        previous = Modes.current()
        if previous.grad is not self.grad:
            _torch.set_grad_enabled(self.grad)
        if previous.autocast or self.autocast:
            for kind in AUTOCAST_DEVICES:
                torch.set_autocast_enabled(kind, kind in self.autocast)
            for kind, dtype in self.autocast.items():
                torch.set_autocast_dtype(kind, dtype)
            # Cached casts would outlive the next optimizer step.
            torch.clear_autocast_cache()
        return previous


class WithModes(Generic[T]):
    """Awaits something under modes of its own, which the other tasks on the loop never see."""

    def __init__(
        self, awaitable: Awaitable[T], modes: Modes, around_steps: Callable[[], Any] = contextlib.nullcontext
    ) -> None:
        self._around_steps = around_steps
        self._awaitable = awaitable
        self.modes = modes

    def __await__(self) -> Generator[Any, Any, T]:
        steps = self._awaitable.__await__()
        resume: Any = steps.send
        message: Any = None
        while True:
            outer = self.modes.install()
            try:
                with self._around_steps():
                    waiting_on = resume(message)
            except StopIteration as stop:
                return stop.value
            finally:
                message = None
                self.modes = outer.install()
            try:
                resume, message = steps.send, (yield waiting_on)
            except BaseException as error:
                resume, message = steps.throw, error
