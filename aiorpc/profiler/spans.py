"""The profiler's hooks, attached on import: a `Span` at the caller and a `Stopwatch` at the callee."""

from __future__ import annotations

import contextlib
import contextvars
from time import monotonic_ns
from typing import Any, NamedTuple

from aiorpc.codec import encode_plain
from aiorpc.concurrency.future import Future, add_listener, failure_of
from aiorpc.lazy import imported, module
from aiorpc.runtime import hooks, sections
from aiorpc.runtime.hooks import CallHook, HandlerHook
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.outgoing import Call
from aiorpc.v1 import exchange_pb2 as pb

torch_profiler = module("aiorpc._torch.profiler")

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


def on_call(call: Call) -> None:
    recorder, is_profiling = active_recorder.get(), imported("torch") and torch_profiler.is_profiling()
    if (recorder is not None or is_profiling) and Span not in map(type, call.hooks):
        span = Span(call, recorder, with_range=bool(is_profiling))
        call.hooks = (*call.hooks, span)
        if span.recorder is not None:
            call.scope["trace"] = span.recorder.level
        # Ahead of the caller's own listeners, so the record is closed before anyone is woken.
        add_listener(call.future, span.close)


class Span(CallHook):
    def __init__(self, call: Call, recorder: Recorder | None, *, with_range: bool) -> None:
        self.kind, self.function = (
            "fetch" if call.function is None and call.kind != "post" else call.kind,
            call.name,
        )
        self.caller, self.callee = call.connection.endpoint.identity.name, call.connection.refs.peer
        self.future: Future[Any] | None = call.future
        self.start, self.encoded = call.began, monotonic_ns()
        self.received = self.end = self.bytes_received = 0
        self.bytes_sent = call.message.size
        self.remote_times: list[int] = []
        self.details = b""
        self._outcome = "unfinished"
        self._end_range = torch_profiler.open_range(f"{self.kind} {self.function}") if with_range else None
        self.recorder = recorder if recorder is not None and recorder.add(self) else None

    def enter(self) -> None:
        active_recorder.set(self.recorder)

    def on_reply(self, reply: pb.Reply, size: int) -> None:
        self.received = monotonic_ns()
        self.bytes_received += size
        self.remote_times, self.details = reply.trace.times[:5], reply.trace.details

    def on_item(self, size: int) -> None:
        self.bytes_received += size

    def on_complete(self) -> None:
        self.received = monotonic_ns()

    def close(self, future: Future[Any]) -> None:
        if not self.end:
            error = failure_of(future)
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
            self.close(future)
        end = self.end or monotonic_ns()
        times = (self.start, self.encoded, self.received or end, end)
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


def _on_scope(request: IncomingRequest) -> None:
    if level := request.scope.trace:
        shares_operators = request.trusted or request.connection.endpoint.profile_operators
        stopwatch = Stopwatch(with_operators=shares_operators and level == pb.TRACE_LEVEL_OPERATORS)
        request.hooks = (*request.hooks, stopwatch)
        for chunks in request.message.waits if request.message else ():
            add_listener(chunks, stopwatch.on_arrival)


class Stopwatch(HandlerHook):
    def __init__(self, *, with_operators: bool) -> None:
        self.recorder = Recorder(
            pb.TRACE_LEVEL_OPERATORS if with_operators else pb.TRACE_LEVEL_CALLS, _MAX_NESTED_CALLS
        )
        self._with_operators = with_operators
        self._arrived, self._dequeued, self._decoded, self._ran = monotonic_ns(), 0, 0, 0
        self._operators: list[tuple[str, int, int]] = []
        self._sections: list[tuple[str, str, int, int]] = []

    def on_arrival(self, _: object) -> None:
        self._arrived = monotonic_ns()

    def enter(self) -> None:
        self._dequeued = monotonic_ns()
        active_recorder.set(self.recorder)
        sections.timed.set(self._sections)

    def around_steps(self, request: Any) -> Any:
        return self._step if self._with_operators else None

    def _step(self) -> contextlib.AbstractContextManager[Any]:
        """A step is too brief to start a profiler for."""
        has_room = len(self._operators) < _MAX_OPERATORS
        return torch_profiler.DispatchTimer(self._operators) if has_room else contextlib.nullcontext()

    def on_start(self, request: Any, args: Any) -> Any:
        self._decoded = monotonic_ns()
        return (
            torch_profiler.operators_into(self._operators)
            if self._with_operators and not request.is_async
            else None
        )

    def on_return(self) -> None:
        self._ran = monotonic_ns()

    def on_reply(self, reply: dict[str, Any]) -> None:
        now, recorder = monotonic_ns(), self.recorder
        recorder.open = False
        dequeued = self._dequeued or self._ran or now
        times = [self._arrived, dequeued, self._decoded or dequeued, self._ran or now, now]
        trace: dict[str, Any] = reply.setdefault("trace", {"times": times})
        if recorder.spans or self._operators or self._sections:
            records = [tuple(span.record()) for span in list(recorder.spans)]
            longest = sorted(self._operators, key=lambda operator: operator[1] - operator[2])[:_MAX_OPERATORS]
            bare = [(*record[:-1], b"") for record in records]
            for details in ((records, longest), (records, []), (bare, []), ([], [])):
                dropped = recorder.dropped + len(records) - len(details[0])
                trace["details"] = encode_plain((*details, dropped, *self._sections))
                if len(trace["details"]) <= _MAX_DETAILS_BYTES:
                    break


hooks.on_call.append((active_recorder.get, on_call))
hooks.on_scope.append(_on_scope)
