"""A request from the other side, from its envelope to its one reply."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from aiorpc.autograd import randomness
from aiorpc.codec import failures
from aiorpc.codec.failures import Failed
from aiorpc.errors import DeadlineExceeded, RpcError, without_frames
from aiorpc.future import Future
from aiorpc.loops import Alarm
from aiorpc.profiler.spans import ARRIVED, Stopwatch
from aiorpc.refs import Entry
from aiorpc.runtime.actors import Turn
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.message import NOTHING, Message, owned
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

logger = logging.getLogger("aiorpc")

_MAX_TURNS = 1024
_MAX_DEPTH = 1 << 20
_NO_SCOPE = pb.Scope()


class Invocation:
    """A subclass says what to wait for in `prepare`, and acts in `proceed` when that is all there."""

    __slots__ = (
        "_children",
        "_timer",
        "aborted",
        "arrival",
        "began",
        "busy",
        "connection",
        "deadline",
        "depth",
        "draws",
        "entry",
        "line",
        "number",
        "ran",
        "ready",
        "replied",
        "request",
        "scope",
        "size",
        "stopwatch",
        "turn",
        "turns",
    )

    def __init__(self, connection: Connection, number: int, request: pb.Request, arrival: Arrival) -> None:
        self.connection = connection
        self.number = number
        self.request = request
        self.scope = request.scope if request.HasField("scope") else _NO_SCOPE
        self.arrival: Arrival | None = arrival
        self.size = arrival.size
        self.entry: Entry | None = None  # Where the result goes, if it stays here.
        self.deadline: float | None = None
        self.depth = min(self.scope.depth, _MAX_DEPTH)
        self.draws: randomness.Region | None = None  # If the caller is inside a checkpoint.
        self.turns: list[bytes] = []
        self.turn: Turn | None = None
        self.line: Hashable = None
        self._children: set[Future[Any]] = set()
        self.aborted: BaseException | None = None
        self.began = time.monotonic()
        self.stopwatch: Stopwatch | None = None
        self.ready = False
        self.busy = False  # A thread or a task has it, and will hand it back.
        self.ran = False
        self.replied = False
        self._timer: Alarm | None = None

    def prepare(self, arrival: Arrival) -> Hashable:
        """Runs at once. Returns the key of the line that the request keeps its order in, if any."""
        return None

    def proceed(self) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Stops the work as far as it can."""

    def reserve_hold(self) -> None:
        """Comes first, so that later requests find the hold even if this one is refused."""
        connection = self.connection
        entry = owned.create(self.request.ref_id, Future(connection.home))
        entry.endpoint = connection.endpoint
        connection.route.keep_ref(self.request.hold, entry)
        self.entry = entry

    def start(self) -> None:
        arrival = self.arrival
        assert arrival is not None
        if arrival.defect is not None:
            raise arrival.defect
        if self.scope is not _NO_SCOPE:
            self._read_scope()
        key = self.prepare(arrival)
        if key is not None and (arrival.waits or key in self.connection.lines):
            self.connection.lines.join(key, self)
        arrival.when_ready(self._on_ready)

    def _read_scope(self) -> None:
        self.turns = self.scope.turns[:_MAX_TURNS]
        if self.scope.trace:
            self._start_stopwatch()
        if self.scope.HasField("draws"):
            self.draws = self._find_draws()
        timeout = self.scope.timeout
        if self.scope.HasField("timeout") and timeout < 1e9:
            if timeout <= 0:
                raise DeadlineExceeded("the call timed out before it began")
            self.deadline = time.monotonic() + timeout
            self._timer = Alarm(self.connection.home, self.deadline, self._time_out)

    def _find_draws(self) -> randomness.Region:
        route, log = self.connection.route, randomness.Log()
        if number := self.scope.record_draws:
            route.check_peer_number(number)
            route.keep_graph(number, log)
            return randomness.Recording(log)
        kept = route.graphs.get(self.scope.replay_draws)
        return randomness.Replay(kept if isinstance(kept, randomness.Log) else log)

    def _start_stopwatch(self) -> None:
        shares_operators = self.trusted or self.connection.endpoint.profile_operators
        wants_operators = self.scope.trace == pb.TRACE_LEVEL_OPERATORS
        level = pb.TRACE_LEVEL_OPERATORS if wants_operators and shares_operators else pb.TRACE_LEVEL_CALLS
        stopwatch = self.stopwatch = Stopwatch(level)
        assert self.arrival is not None
        for chunks in self.arrival.waits:
            chunks._listen(lambda _: stopwatch.mark(ARRIVED))

    @property
    def trusted(self) -> bool:
        return self.connection.allow_code and not self.scope.restricted

    def _time_out(self) -> None:
        self.abort(DeadlineExceeded(f"the call timed out on {self.connection.endpoint.identity.name}"))

    def _on_ready(self, error: BaseException | None) -> None:
        if error is not None:
            self.fail(error)
            return
        self.ready = True
        if self.line is None:
            self.take_off()
        else:
            self.connection.lines.advance(self.line)

    def take_off(self) -> None:
        try:
            self.proceed()
        except Exception as error:
            self.fail(error)

    def abort(self, error: BaseException) -> None:
        """The result is no longer wanted. Answers at once, and passes the news on to nested calls."""
        if self.replied:
            return
        self.aborted = error
        self.interrupt()
        for child in list(self._children):
            self._abort_child(child)
        self.fail(error)

    def _abort_child(self, child: Future[Any]) -> None:
        child._ignore_failure()
        if isinstance(self.aborted, DeadlineExceeded):
            child._fail(DeadlineExceeded("the enclosing call timed out", maybe_ran=True))
        else:
            child.cancel()

    def succeed(self, message: Message = NOTHING, kept: object = None, **reply: Any) -> None:
        """Replies, with these further fields. The other side gets a hold on `kept`."""
        if self.replied:
            return
        connection = self.connection
        try:
            if kept is not None and not connection.closed:
                connection.route.keep_graph(self.number, kept)
                reply["held"] = True
            # Nobody waits for a creation's reply unless it has a graph.
            lazily = self.entry is not None and kept is None
            if self.stopwatch is not None:
                reply["trace"], lazily = self.stopwatch.finish(), False
            connection.answer({"id": self.number, "reply": reply}, message, lazily)
        except RpcError as error:
            connection.route.graphs.pop(self.number, None)
            self.fail(error)
        else:
            self._end(None)

    def fail(self, error: BaseException) -> None:
        if self.replied:
            return
        if not isinstance(error, RpcError | Failed | asyncio.CancelledError):
            logger.error("internal error while handling a request", exc_info=error)
        failure = failures.of_runtime(error, maybe_ran=self.ran)
        without_frames(error)
        entry, arrival = self.entry, None if self.busy else self.arrival
        reply = {"failure": failure, "trace": self.stopwatch.finish() if self.stopwatch else None}
        self.connection.answer({"id": self.number, "reply": reply}, NOTHING, False)
        self._end(failure.kind)
        # Last, because settling a future may run posted work, and so this invocation's own outcome.
        if entry is not None:
            entry.fail(failure)
        if arrival is not None:
            arrival.abandon()

    def _end(self, failure_kind: int | None) -> None:
        self.replied = True
        if (on_answered := self.connection.endpoint.on_answered) is not None:
            on_answered(self, failure_kind, time.monotonic() - self.began)
        if self._timer is not None:
            self._timer.cancel()
        if self.line is not None:
            self.connection.lines.leave(self)
        self.connection.invocations.on_replied(self)
        if not self.busy:
            self.retire()

    def retire(self) -> None:
        """Lets go of everything, since a task that the handler started may keep this object for long."""
        self.arrival = self.entry = self.turn = self.draws = None
        self.connection.endpoint.on_retired(self)

    # For the calls that the handler makes, on any thread.

    @property
    def is_live_parent(self) -> bool:
        """Work that outlasts a handler which ended by itself is on its own."""
        return not self.replied or self.aborted is not None

    def chain_of_turns(self) -> list[bytes]:
        turn = self.turn
        return self.turns if turn is None or turn.over else [*self.turns, turn.token]

    def adopt(self, child: Future[Any]) -> None:
        self._children.add(child)
        if self.aborted is not None:
            self._abort_child(child)

    def disown(self, child: Future[Any]) -> None:
        self._children.discard(child)
