"""Carries what a module takes from its process to the worker: torch's settings, and the random generators."""

from __future__ import annotations

import contextlib
import marshal
import operator
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from aiorpc import _torch
from aiorpc.nn.splitting import seeds

T = TypeVar("T")

Generators = tuple[bytes, bytes]  # The states of torch's, and of Python's and NumPy's. Either may be empty.
Ambient = tuple[str, bytes, Generators]  # The type of the caller's device, and its settings.


def _flag(path: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    holder, _, name = path.rpartition(".")
    get_holder, get = operator.attrgetter(holder), operator.attrgetter(path)
    return lambda: get(torch.backends), lambda value: setattr(get_holder(torch.backends), name, value)


# A getter and a setter for each. The older precision settings come first, as they overwrite the newer.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (
        lambda: _torch.DTYPE_NAMES[torch.get_default_dtype()],
        lambda name: torch.set_default_dtype(_torch.DTYPES[name]),
    ),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *map(
        _flag,
        ("cudnn.enabled", "cudnn.deterministic", "cudnn.benchmark", "cudnn.allow_tf32", "mkldnn.enabled"),
    ),
    *[
        _flag(f"{each}.fp32_precision")
        for each in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
    ],
    *[
        (
            getattr(torch.backends.cuda, f"{each}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{each}_sdp"),
        )
        for each in ("flash", "mem_efficient", "math", "cudnn")
    ],
]


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except (AttributeError, RuntimeError):  # This torch lacks it, or a newer setting has overruled it.
        return None


def settings() -> bytes:
    return marshal.dumps([_read(get) for get, _ in _SETTINGS], 2)


def impose(wanted: bytes) -> None:
    for (get, put), value in zip(_SETTINGS, marshal.loads(wanted), strict=True):
        if value is not None and _read(get) != value:
            with contextlib.suppress(AttributeError):
                put(value)


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _set_other_generators(states: bytes) -> None:
    of_python, of_numpy = pickle.loads(states)
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def _as_bytes(state: torch.Tensor | None) -> bytes:
    return b"" if state is None else state.numpy().tobytes()


def _as_state(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def lend(
    ask: Callable[[Ambient], tuple[T, Generators]], device_type: str, *, all_generators: bool, may_draw: bool
) -> tuple[T, bool]:
    """Calls `ask` with the caller's settings and generators, and takes on the states that it returns.

    Returns the result, and whether the worker drew random numbers.
    """
    with seeds.LentState(may_draw=may_draw) as generator:
        lent = _as_bytes(generator.state), _other_generators() if all_generators else b""
        result, (state, others) = ask((device_type, settings(), lent))
        generator.end_at(_as_state(state) if state else None)
    if others:
        _set_other_generators(others)
    return result, bool(state)


def run_in(caller: Ambient, device: torch.device, function: Callable[[], T]) -> tuple[T, Generators]:
    """Runs `function` with the caller's settings and generators. Also returns their new states."""
    device_type, wanted, (state, others) = caller
    with under(wanted, keeps_generators=bool(others)), _torch.computing_on(device, device_type):
        if others:
            _set_other_generators(others)
        result, after = seeds.run_from(_as_state(state), function)
        others_after = others and _other_generators()
        return result, (_as_bytes(after), b"" if others_after == others else others_after)


@contextlib.contextmanager
def under(wanted: bytes, *, keeps_generators: bool) -> Iterator[None]:
    """Imposes a caller's `settings()`. With `keeps_generators`, Python's and NumPy's end as they began."""
    own = _other_generators() if keeps_generators else None
    try:
        with _process.under(wanted, may_wait=True):
            yield
    finally:
        if own is not None:
            _set_other_generators(own)


def extend_to_backward(caller: Ambient, nodes: Callable[[], set[Any]]) -> None:
    """Imposes the caller's settings on backward kernels and a checkpoint's recomputation too."""

    def enter(_grads: Any) -> None:
        stack = contextlib.ExitStack()  # After an error it is dropped, which also leaves it.
        stack.enter_context(_process.under(caller[1], may_wait=False))
        _torch.after_backward_pass(stack.close)

    if caller[1] != _process.own_settings:
        for each in nodes():
            each.register_prehook(enter)


class _Process:
    """torch's settings are the whole process's, so callers whose settings differ take turns."""

    def __init__(self) -> None:
        self.own_settings = self._imposed = b""
        self._in_use: list[bytes] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def under(self, wanted: bytes, *, may_wait: bool) -> Iterator[None]:
        with self._changed:
            if may_wait:
                self._changed.wait_for(lambda: all(each == wanted for each in self._in_use))
            if not self._in_use:
                self.own_settings = self._imposed = settings()
            self._in_use.append(wanted)
        try:
            self._update()
            yield
        finally:
            with self._changed:
                self._in_use.remove(wanted)
                self._update()
                self._changed.notify_all()

    def _update(self) -> None:
        with self._changed:
            if (wanted := (self._in_use or [self.own_settings])[-1]) != self._imposed:
                self._imposed = wanted
                impose(wanted)


_process = _Process()
