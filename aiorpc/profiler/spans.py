"""What the runtime notes while a profile is on: a `Span` at the caller, a `Stopwatch` at the callee."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from time import monotonic_ns
from typing import Any, NamedTuple, TypeVar

from aiorpc.codec import encode_plain
from aiorpc.future import Future
from aiorpc.modes import Modes, WithModes
from aiorpc.profiler import _torch
from aiorpc.v1 import exchange_pb2 as pb

T = TypeVar("T")

# Details ride in the reply's envelope, so a handler's share of a profile is bounded.
_MAX_NESTED_CALLS = 5_000
_MAX_OPERATORS = 20_000
_MAX_DETAILS_BYTES = 2 << 20


class Recorder:
    """Collects the spans of one profile, or of one handler."""

    __slots__ = ("capacity", "dropped", "level", "open", "outer", "spans")

    def __init__(self, level: int, capacity: int, outer: Recorder | None = None) -> None:
        self.open: bool = True
        self.level: int = max(level, outer.level) if outer is not None and outer.open else level
        self.capacity = capacity
        self.outer = outer
        self.spans: list[Span] = []
        self.dropped = 0

    def add(self, span: Span) -> bool:
        """Returns whether anyone wants the span."""
        wanted = self.open and len(self.spans) < self.capacity
        if wanted:
            self.spans.append(span)
        elif self.open:
            self.dropped += 1
        return (self.outer is not None and self.outer.add(span)) or wanted


active_recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar(
    "aiorpc.recorder", default=None
)


class Record(NamedTuple):
    """A span as it travels. `times` are on the caller's clock and `remote_times` on the callee's."""

    kind: str
    function: str
    caller: str
    callee: str
    outcome: str
    bytes_sent: int
    bytes_received: int
    times: tuple[int, int, int, int]
    """The call was made, its arguments were encoded, its reply was all there, and it ended."""
    remote_times: list[int]
    details: bytes


class Span:
    __slots__ = (
        "_end_range",
        "_outcome",
        "bytes_received",
        "bytes_sent",
        "callee",
        "caller",
        "details",
        "encoded",
        "end",
        "function",
        "future",
        "kind",
        "level",
        "received",
        "recorder",
        "remote_times",
        "start",
    )

    def __init__(
        self, kind: str, function: str, caller: str, callee: pb.Identity, future: Future[Any]
    ) -> None:
        self.kind, self.function, self.caller, self.callee = kind, function, caller, callee
        self.future: Future[Any] | None = future
        self.recorder: Recorder | None = None
        self.level = 0
        self.start = monotonic_ns()
        self.encoded = self.received = self.end = 0
        self.bytes_sent = self.bytes_received = 0
        self.remote_times: list[int] = []
        self.details = b""
        self._outcome = "unfinished"
        self._end_range: Callable[[], None] | None = None

    def begin(self, recorder: Recorder | None) -> None:
        assert self.future is not None
        if _torch.is_profiling():
            self._end_range = _torch.open_range(f"{self.kind} {self.function}")
        if recorder is not None and recorder.add(self):
            self.recorder, self.level = recorder, recorder.level
        # The first listener, so the record is closed before anyone is woken.
        self.future._listen(self._close)

    def on_encoded(self, size: int) -> None:
        self.encoded, self.bytes_sent = monotonic_ns(), size

    def on_complete(self) -> None:
        """The reply's large buffers, which follow it, are there too."""
        self.received = monotonic_ns()

    def on_reply(self, trace: pb.Trace, size: int) -> None:
        self.received = monotonic_ns()
        self.bytes_received += size
        self.remote_times, self.details = trace.times[:5], trace.details

    def _close(self, future: Future[Any]) -> None:
        if not self.end:
            error = future._outcome if future._has_failed() else None
            self._outcome = (
                "cancelled" if future.cancelled() else "ok" if error is None else type(error).__name__
            )
            self.end = monotonic_ns()
        self.future = self.recorder = None
        if self._end_range is not None:
            self._end_range()

    def record(self) -> Record:
        future = self.future
        if future is not None and future.done():  # Another thread is about to close it.
            self._close(future)
        end = self.end or monotonic_ns()
        times = (self.start, self.encoded or end, self.received or end, end)
        return Record(
            self.kind,
            self.function,
            self.caller,
            self.callee.name,
            self._outcome,
            self.bytes_sent,
            self.bytes_received,
            times,
            self.remote_times,
            self.details,
        )


ARRIVED, DEQUEUED, DECODED, RAN, ENCODED = range(5)


class Stopwatch:
    __slots__ = ("_operators", "_times", "recorder")

    def __init__(self, level: int) -> None:
        self.recorder = Recorder(level, _MAX_NESTED_CALLS)
        self._times = [monotonic_ns(), 0, 0, 0, 0]
        self._operators: list[_torch.RawOperator] = []

    def mark(self, moment: int) -> None:
        self._times[moment] = monotonic_ns()

    def run(self, handler: Callable[[], T], *, on_loop: bool) -> T:
        self._times[DECODED] = monotonic_ns()
        if on_loop or self.recorder.level != pb.TRACE_LEVEL_OPERATORS:
            return handler()
        with _torch.operators_into(self._operators):
            return handler()

    def step(self) -> contextlib.AbstractContextManager[Any]:
        """Around one step of a generator or a coroutine; too brief to start a profiler for."""
        if self.recorder.level == pb.TRACE_LEVEL_OPERATORS and len(self._operators) < _MAX_OPERATORS:
            return _torch.DispatchTimer(self._operators)
        return contextlib.nullcontext()

    def watching(self, awaitable: Awaitable[T], modes: Modes) -> Awaitable[T]:
        if self.recorder.level != pb.TRACE_LEVEL_OPERATORS:
            return awaitable
        return WithModes(awaitable, modes, self.step)

    def finish(self) -> dict[str, Any]:
        """The reply's `Trace`."""
        now, recorder = monotonic_ns(), self.recorder
        recorder.open = False
        arrived, dequeued, decoded, ran, _ = self._times
        dequeued = dequeued or ran or now
        trace: dict[str, Any] = {"times": [arrived, dequeued, decoded or dequeued, ran or now, now]}
        if recorder.spans or self._operators:
            records = [tuple(span.record()) for span in list(recorder.spans)]
            longest = sorted(self._operators, key=lambda operator: operator[1] - operator[2])[:_MAX_OPERATORS]
            bare = [(*record[:-1], b"") for record in records]
            for details in ((records, longest), (records, []), (bare, []), ([], [])):
                trace["details"] = encode_plain((*details, recorder.dropped + len(records) - len(details[0])))
                if len(trace["details"]) <= _MAX_DETAILS_BYTES:
                    break
        return trace
