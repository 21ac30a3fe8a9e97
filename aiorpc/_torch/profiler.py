"""The private names of torch's profiler that aiorpc uses."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode

from aiorpc._torch import patches
from aiorpc.lazy import environment_defaults

# An operator's name, start and end, in nanoseconds on the monotonic clock.
RawOperator = tuple[str, int, int]

RANGE_PREFIX = "aiorpc::"

is_on_for_thread: Callable[[], bool] = torch.autograd._profiler_enabled


def is_profiling() -> bool:
    """Whether `torch.profiler` is recording this thread."""
    return profiler._is_profiler_enabled and is_on_for_thread()


_open_ranges: set[torch.futures.Future[None]] = set()
_ranges_lock = threading.RLock()


def open_range(name: str) -> Callable[[], None]:
    """Starts a range in `torch.profiler`. Any thread may call the result to end it."""
    end: torch.futures.Future[None] = torch.futures.Future()
    with _ranges_lock:
        patches.profiler_stop_wrapper(_end_ranges_and_disable)()
        with profiler.record_function(RANGE_PREFIX + name) as record:
            record._call_end_callbacks_on_future(end)
        _open_ranges.add(end)
    return lambda: _end_range(end)


def _end_range(end: torch.futures.Future[None]) -> None:
    with _ranges_lock:
        if end in _open_ranges:
            _open_ranges.remove(end)
            end.set_result(None)


def _end_ranges_and_disable(disable: Callable[[], Any]) -> Any:
    # A range that ends after its profiler writes to freed memory, and torch has no hook before the stop.
    for end in list(_open_ranges):
        _end_range(end)
    with _ranges_lock:
        return disable()


_session_lock = threading.Lock()


@contextlib.contextmanager
def operators_into(found: list[RawOperator]) -> Iterator[None]:
    """Records this thread's operators. A process can have one `torch.profiler` session; others are timed
    in the dispatcher, which sees fewer levels of nesting."""
    if profiler._is_profiler_enabled or not _session_lock.acquire(blocking=False):
        with DispatchTimer(found):
            yield
        return
    session = profiler.profile(use_kineto=True)
    try:
        with contextlib.ExitStack() as stack:
            with environment_defaults({"KINETO_LOG_LEVEL": "6"}):  # Otherwise it logs every start and stop.
                stack.enter_context(session)
            yield
    finally:
        _session_lock.release()
        shift = time.monotonic_ns() - time.time_ns()
        found += [
            (event.name(), event.start_ns() + shift, event.end_ns() + shift)
            for event in (session.kineto_results.events() if session.kineto_results else ())
            if not event.name().startswith(RANGE_PREFIX)
        ]


class DispatchTimer(TorchDispatchMode):
    def __init__(self, found: list[RawOperator]) -> None:
        super().__init__()
        self._found = found

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.monotonic_ns()
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._found.append((func.name().partition(".")[0], start, time.monotonic_ns()))
