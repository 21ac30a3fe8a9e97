"""`profile()`."""

from __future__ import annotations

import contextvars
import json
import os
import time
import warnings
from pathlib import Path

from aiorpc.concurrency.future import Future, end_of
from aiorpc.profiler import reports
from aiorpc.profiler.events import Event, build
from aiorpc.profiler.spans import Recorder, active_recorder
from aiorpc.v1 import exchange_pb2 as pb

_MAX_CALLS = 1_000_000


class Profile:
    """Records the requests that this task or thread makes inside its block, and those that they cause."""

    def __init__(self, *, operators: bool = False) -> None:
        self._level = pb.TRACE_LEVEL_OPERATORS if operators else pb.TRACE_LEVEL_CALLS
        self._recorder: Recorder | None = None
        self._entered: contextvars.Token[Recorder | None] | None = None
        self._origin = 0

    def __enter__(self) -> Profile:
        if self._recorder is not None:
            raise RuntimeError("a profile can be entered only once")
        self._origin = time.monotonic_ns()
        self._recorder = Recorder(self._level, _MAX_CALLS, active_recorder.get())
        self._entered = active_recorder.set(self._recorder)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for creation in self._stop(wait=kind is None):
            creation.wait()

    async def __aenter__(self) -> Profile:
        return self.__enter__()

    async def __aexit__(self, kind: object, *_: object) -> None:
        for creation in self._stop(wait=kind is None):
            await creation

    def _stop(self, *, wait: bool) -> list[Future[None]]:
        """Returns the ends of the `remote()` calls, for which the user has no future of their own."""
        assert self._recorder is not None and self._entered is not None
        active_recorder.reset(self._entered)
        self._recorder.open = False
        creations = [span.future for span in self._recorder.spans if wait and span.kind == "remote"]
        return [end_of(creation) for creation in creations if creation is not None]

    def events(self) -> list[Event]:
        """Every request so far, in order of its start. One that has been awaited is complete."""
        if self._recorder is None:
            raise RuntimeError("the profile has not begun; use it in a `with` or `async with` block")
        found, dropped = build([span.record() for span in list(self._recorder.spans)], self._origin)
        if dropped := dropped + self._recorder.dropped:
            warnings.warn(f"the profile is full, and lacks {dropped} calls", stacklevel=2)
        return found

    def table(self) -> str:
        """Totals for each function, caller and callee, the slowest first."""
        return reports.table(self.events())

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for Perfetto or chrome://tracing."""
        Path(path).write_text(json.dumps(reports.chrome_trace(self.events())), encoding="utf-8")


def profile(*, operators: bool = False) -> Profile:
    """A profile, for `with` or `async with`. `operators` adds the torch operators that handlers run.

    A process has room for one `torch.profiler` session. So a second handler at the same time, an `async def`
    and a generator are timed in the dispatcher, which shows `aten::addmm` without the `aten::linear` around
    it. A request on a relayed ref shows the relay as its callee, and all its time as `wire`.
    """
    return Profile(operators=operators)
