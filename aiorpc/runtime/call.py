"""A request that this side sends, from its arguments to its outcome."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from aiorpc import codec, loops, modes
from aiorpc.autograd import mirrors, plain, randomness
from aiorpc.autograd.gradients import ambient_context
from aiorpc.autograd.passes import recording
from aiorpc.autograd.tape import Tape, Token, outrank_finishes, refusal
from aiorpc.codec import failures
from aiorpc.codec.failures import Failed
from aiorpc.codec.specs import DTYPE_NAMES
from aiorpc.errors import (
    DeadlineExceeded,
    NotFound,
    ProtocolError,
    RefLost,
    RpcError,
    Unauthorized,
    without_frames,
)
from aiorpc.future import Future
from aiorpc.jobs import off_the_loop
from aiorpc.loops import FORKED, Alarm
from aiorpc.profiler._torch import is_profiling
from aiorpc.profiler.spans import Recorder, Span, active_recorder
from aiorpc.refs import Hold
from aiorpc.runtime import linking
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.catalog import MAX_NAME_LENGTH
from aiorpc.runtime.message import NOTHING, Message
from aiorpc.runtime.resolving import Resolved
from aiorpc.runtime.scope import CallOptions, running_invocation
from aiorpc.transport.outbox import Parcel
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection
    from aiorpc.runtime.invocation import Invocation

_RECORD, _UNLINKED = pb.GRAD_MODE_RECORD, pb.GRAD_MODE_UNLINKED


class Call:
    """The calling thread prepares and starts it. From `start` on, it belongs to the loop."""

    __slots__ = (
        "_arrival",
        "_timer",
        "_tokens",
        "answered",
        "connection",
        "deadline",
        "draws",
        "function",
        "future",
        "grad",
        "graph",
        "hold",
        "message",
        "number",
        "parcel",
        "parent",
        "rank",
        "request",
        "size",
        "span",
        "tape",
        "target",
    )

    kind = "call"
    is_barrier = False  # Whether later requests wait for its reply.

    def __init__(self, connection: Connection, request: dict[str, Any], target: Hold | None = None) -> None:
        if connection.home.forked:
            raise RuntimeError(FORKED)
        self.connection = connection
        self.request = request
        self.target = target
        self.number = connection.route.next_number()
        self.future: Future[Any] = Future(connection.home)
        self.function: Any = None
        self.message = NOTHING
        self.size = 0
        self.hold: Hold | None = None  # The one that the request makes.
        self.graph: Hold | None = None  # The one that the reply gives.
        self.grad = 0
        self.tape: Tape | None = None
        self.deadline: float | None = None
        self.parent: Invocation | None = None
        self.rank = 1  # Twice its depth, and one more unless it is a stream; see `Scope.depth`.
        self.draws: Hold | None = None
        self.parcel: Parcel | None = None
        self.answered = False
        self.span: Span | None = None
        self._tokens: Sequence[Token] = ()
        self._arrival: Arrival | None = None
        self._timer: Alarm | None = None
        if target is not None:
            request["target"] = target.number

    # On the calling thread.

    def invoke(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: CallOptions,
        token: Token | None = None,
    ) -> Future[Any]:
        """Takes the snapshot of the arguments, and starts. With `fn` None, there are none."""
        self.function = fn
        self.trace(active_recorder.get())
        if torch.is_grad_enabled() if options.grad is None else options.grad:
            self.grad = self.request["grad"] = _UNLINKED if options.unlinked else _RECORD
        try:
            encoded = None if fn is None else self._encode(fn, args, kwargs)
            if encoded is not None:
                self.message = Message.of(encoded)
            inputs = (
                encoded.differentiable(module_parameters=True) if encoded and self.grad == _RECORD else ()
            )
        except RpcError as error:
            self.future._fail(without_frames(error))
            return self.future
        if self.grad == _RECORD:
            outrank_finishes()
            if token or (encoded and encoded.refs):
                self._tokens = linking.tokens_of(token, encoded.refs if encoded else ())
            if inputs or self._tokens:
                self.tape = Tape(inputs, self._tokens)
        if fn is not None and (region := randomness.active()) is not None:
            self.follow_draws(region, describe(fn))
        self.inherit(running_invocation.get(), options.timeout)
        return self.start()

    def _encode(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> codec.Encoded:
        options, value = self.sending(), args
        if isinstance(fn, str):
            if not 0 < len(fn) <= 2 * MAX_NAME_LENGTH or not fn.isprintable():
                raise NotFound(f"{fn!r:.100} cannot be the name of anything")
            self.request["name"] = fn
        elif not options.allow_code:
            raise Unauthorized(
                f"cannot send {describe(fn)}: the worker does not allow code (allow_code), so call a name "
                "that it exposes"
            )
        else:
            value = (fn, *args)
        if kwargs:
            self.request["keywords"] = True
            value = (*value, kwargs)
        on_loop = loops.running() is not None
        return codec.encode(value, options, lambda: {"fn": fn, "args": args, "kwargs": kwargs}, on_loop)

    def follow_draws(self, region: randomness.Region, name: str) -> None:
        """Inside a checkpoint, has the handler draw the same random numbers both times."""
        route = self.connection.route
        if route.peer.id and not route.peer.revision:
            warnings.warn(
                f"{self.connection.label} runs an older aiorpc, so a random function that is called there "
                "inside a checkpoint gets other numbers in the recomputation",
                stacklevel=1,
            )
        fresh = Hold(route, route.next_number())
        self.draws = region.take_call((route, name), fresh)
        if self.draws is fresh:
            self.scope["record_draws"] = fresh.number
        else:
            self.scope["replay_draws"] = 0 if self.draws is None else self.draws.number

    def trace(self, recorder: Recorder | None) -> None:
        if recorder is None and not is_profiling():
            return
        connection, is_fetch = self.connection, self.function is None
        kind, function = ("fetch", "to_here") if is_fetch else (self.kind, describe(self.function))
        self.span = Span(
            kind, function, connection.endpoint.identity.name, connection.route.peer, self.future
        )
        self.span.begin(recorder)
        if self.span.level:
            self.scope["trace"] = self.span.level

    def sending(self) -> codec.Options:
        return self.connection.sending

    def inherit(self, parent: Invocation | None, timeout: float | None = None) -> None:
        """Fills in the request's scope, from this thread and from the handler that it is running."""
        if timeout is not None:
            self.deadline = time.monotonic() + timeout
        if autocast := modes.current_autocast():
            self.scope["autocast"] = {kind: DTYPE_NAMES[dtype] for kind, dtype in autocast.items()}
        if not torch.is_autocast_cache_enabled():
            self.scope["autocast_uncached"] = True
        if context := ambient_context.get():
            self.scope["context"] = context
        if parent is not None and parent.is_live_parent:
            self.parent = parent
            self.nest_under(parent)
            if parent.deadline is not None:
                self.deadline = min(parent.deadline, self.deadline or parent.deadline)
            if turns := parent.chain_of_turns():
                self.scope["turns"] = turns

    def nest_under(self, parent: Invocation) -> None:
        depth = self.scope["depth"] = parent.depth + 1
        self.rank += 2 * depth

    @property
    def scope(self) -> dict[str, Any]:
        return self.request.setdefault("scope", {})

    def start(self) -> Future[Any]:
        future = self.future
        if self.span is not None:
            self.span.on_encoded(self.message.size)
        future._listen(self._on_done)
        if self.parent is not None:
            self.parent.adopt(future)
        self.connection.home.post(self.connection.calls.admit, self)
        return future

    # On any thread.

    def _on_done(self, future: Future[Any]) -> None:
        if self.parent is not None:
            self.parent.disown(future)
        if not self.answered or self._timer is not None or self._arrival is not None:
            self.connection.home.post(self._give_up)

    # On the loop.

    def _give_up(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._arrival is not None:
            self._arrival.abandon()
        self._timer = self._arrival = self.tape = None
        self._tokens = ()
        if not self.answered:
            self.connection.calls.withdraw(self)

    def start_timer(self) -> None:
        if self.deadline is not None:
            self._timer = Alarm(self.connection.home, self.deadline, self._time_out)

    def _time_out(self) -> None:
        self.future._fail(DeadlineExceeded(f"{self.label} timed out", maybe_ran=self.parcel is not None))

    def to_parcel(self) -> Parcel:
        if self.deadline is not None:
            self.scope["timeout"] = max(self.deadline - time.monotonic(), 0.0)
        connection, message = self.connection, self.message
        fields = {"id": self.number, "request": self.request}
        self.parcel = message.parcel(fields, connection.route, connection.max_message_bytes)
        self.size, self.message = message.size, NOTHING
        return self.parcel

    def on_item(self, envelope: pb.Envelope) -> None:
        raise ProtocolError("an item came for a request that is not a stream")

    def on_reply(self, envelope: pb.Envelope) -> None:
        self.answered = True
        connection, reply = self.connection, envelope.reply
        arrival = Arrival(connection, envelope)
        if self.span is not None:
            self.span.on_reply(reply.trace, arrival.size)
        if reply.held:
            self.graph = Hold(connection.route, self.number)
        if reply.HasField("failure"):
            arrival.abandon()
            self.fail(Failed(reply.failure))
        elif self.future.done():
            arrival.abandon()
        else:
            self.receive(arrival, reply)

    def receive(self, arrival: Arrival, reply: pb.Reply) -> None:
        resolved = self.resolve_refs(arrival, self.grad)
        result = functools.partial(self.result_of, arrival, resolved, reply)
        self.when_ready(arrival, result, self.is_slow_to_read(arrival))

    def is_slow_to_read(self, arrival: Arrival) -> bool:
        return arrival.is_slow_to_read(self.connection.receiving)

    def resolve_refs(self, arrival: Arrival, grad: int) -> Resolved | None:
        if not arrival.refs or arrival.defect is not None:
            return None
        recorder = None if self.span is None else self.span.recorder
        return Resolved(self.connection, arrival, grad, self.parent, recorder)

    def when_ready(self, arrival: Arrival, result: Callable[[], Any], is_slow: bool = False) -> None:
        if arrival.waits or arrival.defect is not None:
            self._arrival = arrival
            arrival.when_ready(functools.partial(self._on_ready, result, is_slow))
        else:
            self._on_ready(result, is_slow, None)

    def _on_ready(self, result: Callable[[], Any], is_slow: bool, error: BaseException | None) -> None:
        if error is not None:
            self._fail_to_read(error)
            return
        self._arrival = None
        if self.span is not None:
            self.span.on_complete()
        if is_slow:
            off_the_loop(result)._listen(lambda read: self.connection.home.post(self._on_read, read))
        else:
            self._deliver(result)

    def _on_read(self, read: Future[Any]) -> None:
        self._deliver(read.value)

    def _deliver(self, result: Callable[[], Any]) -> None:
        try:
            self.future._succeed(result())
        except BaseException as error:  # Unpickling runs arbitrary code.
            self._fail_to_read(without_frames(error))

    def _fail_to_read(self, error: BaseException) -> None:
        if isinstance(error, RpcError):
            error.maybe_ran = True
        self.fail(error)

    # On the loop, or on a thread that works for it.

    def result_of(self, arrival: Arrival, resolved: Resolved | None, reply: pb.Reply | None) -> Any:
        refused = reply is not None and reply.grad_refused
        is_linked = self.graph is not None or refused
        if not is_linked:
            if not arrival.size:
                return None
            if (value := arrival.lone_tensor()) is not None:
                return value
        items = resolved.items() if resolved is not None else ()
        if resolved is not None and self._tokens:
            linking.pass_tokens_on(self._tokens, items)
        if reply is None or not is_linked:
            return arrival.decoder(self.connection.receiving).value(items, leaves=self.grad == _UNLINKED)
        with recording():
            decoder = arrival.decoder(self.connection.receiving)
            if self.grad == _RECORD:
                tape = self.tape or Tape((), ())
                if refused:
                    tape.crossing.refusal = refusal(describe(self.function))
                else:
                    tape.crossing.graph._succeed(self.remote_graph(tape))
                linking.attach_results(tape, decoder, resolved.passed if resolved else (), items)
                if reply.parameters_linked and self.graph is not None:
                    originals = linking.RemoteParameters(self.graph, self.name)
                    mirrors.link(decoder.module_parameters(), originals)
            return decoder.value(items)

    def remote_graph(self, tape: Tape) -> linking.RemoteGraph | None:
        plain.watch_passes()
        tape.crossing.runs_code = self.function is not None
        return (
            None if self.graph is None else linking.RemoteGraph(self.graph, tape.crossing.inputs, self.name)
        )

    @property
    def name(self) -> str:
        return "to_here" if self.function is None else describe(self.function)

    def fail(self, error: BaseException) -> None:
        """`Failed` carries the other side's failure."""
        if isinstance(error, Failed):
            error = self.error_for(error.failure)
        created = self.target.created if self.target is not None else None
        if isinstance(error, RefLost) and created is not None and created._has_failed():
            # The owner refused even to note the hold, so only we know why.
            cause = None if created.cancelled() else created.exception()
            if isinstance(cause, RpcError) and not isinstance(cause, OSError) and not self.connection.closed:
                error = type(cause)(*cause.args)
        self.future._fail(error)

    def error_for(self, failure: pb.Failure) -> BaseException:
        return failures.to_error(failure, allow_code=self.connection.allow_code)

    @property
    def label(self) -> str:
        what = "the request" if self.function is None else f"the call of {describe(self.function)}"
        return f"{what} on {self.connection.label}"


class Fetch(Call):
    """Gets a value that was passed `by_value`. A failure stays as it came, to be passed on."""

    __slots__ = ()

    def error_for(self, failure: pb.Failure) -> BaseException:
        return Failed(failure)


def describe(fn: Any) -> str:
    if isinstance(fn, str):
        return fn
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    if not isinstance(name, str):
        return type(fn).__qualname__
    return f"torch.{fn.__name__}" if name.startswith("_VariableFunctionsClass.") else name


def check_function(fn: Any) -> None:
    if not isinstance(fn, str) and not callable(fn):
        raise TypeError(f"expected an exposed name or a callable, not {type(fn).__name__}")
