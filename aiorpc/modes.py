"""Grad mode and autocast. torch keeps them for each thread; aiorpc carries them with a call."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from aiorpc import _torch

T = TypeVar("T")

_NO_AUTOCAST: Mapping[str, torch.dtype] = {}
_DEFAULT_DTYPES = {
    kind: torch.bfloat16 if kind in ("cpu", "hpu", "maia", "xla") else torch.float16
    for kind in _torch.autocast_devices()
}
AUTOCAST_DEVICES = tuple(_DEFAULT_DTYPES)


def current_autocast() -> Mapping[str, torch.dtype]:
    if not _torch.is_any_autocast_enabled():
        return _NO_AUTOCAST
    return {
        kind: torch.get_autocast_dtype(kind) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    }


class Modes(NamedTuple):
    grad: bool
    autocast: Mapping[str, torch.dtype] = _NO_AUTOCAST
    caches_casts: bool = True

    @staticmethod
    def current() -> Modes:
        return Modes(torch.is_grad_enabled(), current_autocast(), torch.is_autocast_cache_enabled())

    def install(self) -> Modes:
        """Makes these the thread's modes, and returns the ones that it had."""
        previous = Modes.current()
        self.impose()
        return previous

    def impose(self) -> None:
        _torch.set_grad_enabled(self.grad)
        torch.set_autocast_cache_enabled(self.caches_casts)
        if self.autocast or _torch.is_any_autocast_enabled():
            for kind in AUTOCAST_DEVICES:
                torch.set_autocast_enabled(kind, kind in self.autocast)
                # Even where it is off: a later `torch.autocast(kind)` takes its dtype from here.
                torch.set_autocast_dtype(kind, self.autocast.get(kind, _DEFAULT_DTYPES[kind]))
            # Cached casts would outlive the next optimizer step.
            torch.clear_autocast_cache()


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
        # Inference mode has no setter, only guards. Between steps, a guard of ours covers the awaitable's.
        cover: torch.inference_mode | None = None
        while True:
            outer_inference = torch.is_inference_mode_enabled()
            outer = self.modes.install()
            if cover is not None:
                cover.__exit__(None, None, None)
                cover = None
            try:
                with self._around_steps():
                    waiting_on = resume(message)
            except StopIteration as stop:
                return stop.value
            finally:
                message = None
                if torch.is_inference_mode_enabled() is outer_inference:
                    self.modes = outer.install()
                else:
                    self.modes, cover = Modes.current(), torch.inference_mode(outer_inference)
                    cover.__enter__()
                    outer.install()
            try:
                resume, message = steps.send, (yield waiting_on)
            except BaseException as error:
                resume, message = steps.throw, error
