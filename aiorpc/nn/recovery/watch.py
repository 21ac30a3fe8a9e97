"""Follows the calls that go to a `Recovery`'s workers.

Between steps, each reply says whether the call has changed state that running the steps again would not. In a
step, the calls are listed, so that none of a failed run's takes effect after the state has been restored.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from aiorpc._torch import patches
from aiorpc.concurrency.future import Future, add_listener, block_on, end_of
from aiorpc.errors import Disconnected
from aiorpc.lowlevel import Call, watch_calls, watching
from aiorpc.nn.recovery.ring import Ring
from aiorpc.rref import target_of

_LINGERING_SECONDS = 30.0


class Run:
    """One run of a step."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.calls: set[Future[Any]] = set()
        self.has_failed = False


_open: set[Watch] = set()
_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("aiorpc.recovery.run", default=None)
is_own_work: contextvars.ContextVar[bool] = contextvars.ContextVar("aiorpc.recovery.own", default=False)


class Watch:
    def __init__(self, ring: Ring, check_optimizer: Callable[[Any], None]) -> None:
        self._ring, self.check_optimizer = ring, check_optimizer
        self._gap = b""  # Empty during a step.
        self._changed: dict[bytes, bool] = {}
        self._unanswered: set[Future[Any]] = set()
        _attach()
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)

    @property
    def is_in_a_step(self) -> bool:
        return (run := _run.get()) is not None and run.watch is self and not self._gap

    def begin_gap(self) -> None:
        self._gap, self._changed = os.urandom(8), {}

    def end_gap(self) -> list[str]:
        """Returns the names of the workers whose state has changed in it."""
        for each in self._unanswered.copy():
            end_of(each).wait()
        self._gap = b""
        return [each.name for each in self._ring.workers if self._changed.get(each.id)]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        run = Run(self)
        tokens = _run.set(run), is_own_work.set(False)
        try:
            yield
        except Exception:
            run.has_failed, deadline = True, time.monotonic() + _LINGERING_SECONDS
            for each in run.calls.copy():
                if not each.done() and not block_on(end_of(each), deadline - time.monotonic()):
                    each.cancel()
            raise
        finally:
            _run.reset(tokens[0])
            is_own_work.reset(tokens[1])

    def see(self, worker_id: bytes, call: Call) -> None:
        run = _run.get()
        if run is not None and run.watch is self and run.has_failed:
            raise Disconnected("the step that this call belongs to has failed")
        if (worker := next((each for each in self._ring.workers if each.id == worker_id), None)) is None:
            return
        if not self._gap:
            if run is not None and run.watch is self and call.target is not None:
                _hold(run.calls, call.future)
            return
        reaches_a_module = call.target is not None or bool(call.message.refs)
        question = self._gap + bytes([reaches_a_module and not _is_ours(call.function)])
        watching.ask(call, worker.watcher, question, functools.partial(self._changed.__setitem__, worker_id))
        if call.kind != "stream" and call.target in list(map(target_of, worker.refs)):
            _hold(self._unanswered, call.future)


def _hold(calls: set[Future[Any]], call: Future[Any]) -> None:
    calls.add(call)
    add_listener(call, calls.discard)


def _is_ours(function: Any) -> bool:
    """Whether it writes to a weight only in ways that show without reading that. A forward is taken to."""
    if isinstance(function, str):
        return function == "__call__"
    return function is None or str(getattr(function, "__module__", "")).startswith("aiorpc.")


@functools.cache
def _attach() -> None:
    watch_calls(_open.__len__, _see)
    patches.check_steps(_check_optimizer)


def _see(worker_id: bytes, call: Call) -> None:
    for each in () if is_own_work.get() else _open.copy():
        each.see(worker_id, call)


def _check_optimizer(optimizer: Any, *_: Any) -> None:
    if (run := _run.get()) is not None and run.watch.is_in_a_step:
        run.watch.check_optimizer(optimizer)
