"""A request that this side sends, from its arguments to its outcome."""

from __future__ import annotations

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from aiorpc import codec
from aiorpc.codec import Encoded, failures
from aiorpc.codec.definitions import goes_by_value
from aiorpc.codec.failures import Failed
from aiorpc.concurrency import device_streams, loops, modes
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    drop_frames,
    failure_of,
    has_failed,
    ignore_failure,
    listeners_of,
    reject,
    resolve,
)
from aiorpc.concurrency.jobs import off_the_loop
from aiorpc.concurrency.loops import FORKED, Alarm
from aiorpc.concurrency.modes import Modes
from aiorpc.config import MAX_NAME_LENGTH
from aiorpc.errors import (
    ALLOW_CODE,
    DeadlineExceeded,
    Disconnected,
    NotFound,
    RefLost,
    RpcError,
    Unauthorized,
    without_frames,
)
from aiorpc.protocol.handoff import Ask
from aiorpc.protocol.refs import RemoteRef
from aiorpc.protocol.sent import Request
from aiorpc.runtime import delays, hooks
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handles import Handle
from aiorpc.runtime.hooks import CallHook
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.runtime.scope import CallOptions, Parent, current_request
from aiorpc.v1 import exchange_pb2 as pb

_RECORD, _UNLINKED = pb.GRAD_MODE_RECORD, pb.GRAD_MODE_UNLINKED


class Call(Request):
    """The calling thread prepares and starts it. From `send` on, it belongs to the loop."""

    kind = "call"  # As a profile names it. Empty for the runtime's own small requests.
    function: Any = None
    handle: Handle | None = None  # Of the ref that it acts on.
    encoded: Encoded | None = None  # Only while it is being started.
    grad = 0
    code: Any = None  # What its result may hold of the script.
    own_code: Any = None  # The part of that which the call itself names.
    captured: Sequence[Any] = ()  # By that code. Its reply tells which of them the callee has changed.
    may_start_afresh = False  # On the script's variables, after a lost connection.
    has_history = False  # Whether anything in it may lead into an autograd graph.
    parent: Parent | None = None
    graph: RemoteRef | None = None  # What the callee has kept for it.
    reach: pb.Reach | None = None  # Of that graph.
    keeps: object = None  # Its release must not overtake the request.
    receiver: RemoteRef | None = None  # Nor must this one's; see `Request.receiver`.
    hooks: Sequence[CallHook] = ()
    streams: device_streams.Streams = ()  # The caller's.
    _handed_over: device_streams.Streams = ()
    timeout: float | None = None
    timer: Alarm | None = None
    delay: delays.Delay | None = None  # What it has to wait for before it is sent.
    was_delayed = False
    _among: dict[int, Call] | None = None  # The unanswered methods of its target.
    _incoming: IncomingMessage | None = None  # While its parts are awaited.

    def __init__(
        self, connection: Connection, fields: dict[str, Any], target: RemoteRef | None = None
    ) -> None:
        if connection.loop.forked:
            raise RuntimeError(FORKED)
        self.began = time.monotonic_ns()
        self.connection = connection
        self.fields = fields
        self.number = connection.refs.next_number()
        self.future: Future[Any] = Future(connection.loop)
        self.sending = connection.sending
        if target is not None:
            self.target, fields["target"] = target, target.number
            if target.owner is not None:  # It is relayed, to an owner of any release.
                self.sending = dataclasses.replace(self.sending, reads_columns=False)

    # On the calling thread.

    def invoke(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: CallOptions,
        handle: Handle | None = None,
    ) -> Future[Any]:
        """Takes the snapshot of the arguments, and starts. With `fn` None, there are none."""
        self.function, self.handle, inherited = fn, handle, modes.current()
        if inherited.grad if options.grad is None else options.grad:
            self.grad = self.fields["grad"] = _UNLINKED if options.unlinked else _RECORD
        if handle is not None:
            if handle.token is not None:
                self.has_history = True
            if handle.receiver is not None:
                self.receiver, self.fields["receiver"] = handle.receiver, handle.receiver.number
        if options.metadata:
            self.attach_metadata(options)
        if self.receiver is not None and not args and not kwargs:
            self.fields["name"] = fn  # An empty payload stands for no arguments.
        elif fn is not None:
            try:
                self._encode(fn, args, kwargs)
            except RpcError as error:
                reject(self.future, without_frames(error))
        return self.start(options.timeout, inherited)

    def attach_metadata(self, options: CallOptions) -> None:
        self.scope["metadata"] = dict(options.metadata)

    def _encode(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value, target = args, self.target
        # A relay would pass the request on without the bundles.
        keeps_code = self.connection.keeps_code and (target is None or target.owner is None)
        if isinstance(fn, str):
            if not 0 < len(fn) <= 2 * MAX_NAME_LENGTH or not fn.isprintable():
                raise NotFound(f"{fn!r:.100} cannot be the name of anything")
            self.fields["name"] = fn
        elif not self.sending.allow_code:
            raise Unauthorized(
                f"cannot send {describe(fn)}: the worker does not allow code, so call a name that it exposes "
                f"({ALLOW_CODE})"
            )
        elif not keeps_code and self.connection.keeps_code and goes_by_value(fn):
            value = (hooks.guard_relayed_code(fn), *args)
        else:
            value = (fn, *args)
        if kwargs:
            self.fields["keywords"] = True
            value = (*value, kwargs)
        name, on_loop = lambda: {"fn": fn, "args": args, "kwargs": kwargs}, loops.running() is not None
        encoded = codec.encode(value, self.sending, name, on_loop, keeps_code)
        self.code = None if target is None or self.receiver else target.code
        for ref in encoded.refs:
            if getattr(ref.__handle__.place, "code", None) is not None:
                hooks.follow_code(self, ref.__handle__.place, ref.__handle__.by_value, keeps_code)
        self.message = to_message(encoded)
        if encoded.definitions or self.code is not None:
            encoded = hooks.send_code(self, encoded, value, name)
        self.encoded = encoded
        if encoded.refs or encoded.differentiable or encoded.kept_refs:
            self.has_history = True

    def on_code_sent(self, snapshot: Any, own_size: int) -> None:
        """The snapshot holds the user's objects, so only a call that may move keeps it."""

    def start(self, timeout: float | None = None, inherited: Modes | None = None) -> Future[Any]:
        """Fills in the request's scope, from this thread and the handler that it is running, and sends."""
        if timeout is not None:
            self.timeout, self.deadline = timeout, time.monotonic() + timeout
        _, autocast, caches_casts = inherited or modes.current()
        if autocast or not caches_casts:
            self.scope.update(autocast=autocast, autocast_uncached=not caches_casts)
        encoded = self.encoded
        if self.connection.twin is not None or (encoded is not None and (encoded.refs or encoded.kept_refs)):
            # Other threads of this process may work on the caller's own tensors.
            self.streams = self._handed_over = device_streams.current()
            device_streams.hand_over(self.streams)
        elif self.sending.device_map:
            self.streams = device_streams.current()
        parent = current_request.get()
        # Work that outlasts a handler which ended by itself is on its own.
        if parent is not None and (not parent.replied or parent.aborted is not None):
            self.parent = parent
            self.nest_under(parent)
            if parent.deadline is not None:
                self.deadline = min(parent.deadline, self.deadline or parent.deadline)
            if tokens := parent.lock_tokens():
                self.scope["turns"] = tokens
        try:
            for is_wanted, attach in hooks.on_call if self.kind else ():
                if is_wanted():
                    attach(self)
            if self.has_history and self.grad == _RECORD and not has_failed(self.future):
                for attach in hooks.on_history:
                    attach(self)
        except RpcError as error:
            reject(self.future, without_frames(error))
        handle, self.encoded, self.handle = self.handle, None, None
        if has_failed(self.future):
            return self.future
        if self.target is not None and self.function is not None:
            self._among = ((handle and handle.place) or self.target).calls
            self._among[self.number] = self
        return self.send()

    def confirm(self) -> Future[None]:
        """Finishes when this thread's methods on the target, up to now, stand in line at its owner."""
        query = Query(self.connection, {"operation": pb.OPERATION_CONFIRM}, self.target)
        if delayed := [each.future for each in (self._among or {}).copy().values() if each.was_delayed]:
            query.delay = delays.Delay(delayed)
        ignore_failure(query.future)
        return query.start()

    def nest_under(self, parent: Parent) -> None:
        depth = self.scope["depth"] = parent.depth + 1
        self.scope["request_id"] = parent.request_id
        self.rank += 2 * depth

    @property
    def scope(self) -> dict[str, Any]:
        return self.fields.setdefault("scope", {})

    def send(self) -> Future[Any]:
        future, loop, sent = self.future, self.connection.loop, self.connection.sent
        listeners_of(future).append(self._on_done)
        if self.parent is not None:
            self.parent.adopt(future)
        if self.message.filled is not None:
            add_listener(self.message.filled, lambda _: loop.post_later(self.connection.sent.send_backlog))
        if (self.delay or delays.unmade) and delays.take(self):
            self.was_delayed = True
            loop.post(self.start_timer)
        elif self.deadline is None:
            loop.post(sent.add, self)
        else:
            loop.post(self._send_with_timer)
        return future

    # On any thread.

    def _on_done(self, _: object) -> None:
        self.is_withdrawn = True
        if self._among is not None:
            self._among.pop(self.number, None)
        if not self.answered or self.timer is not None or self._incoming is not None:
            self.connection.loop.post(self._give_up)

    # On the loop.

    def _send_with_timer(self) -> None:
        self.connection.sent.add(self)
        self.start_timer()

    def _give_up(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        if self._incoming is not None:
            self._incoming.abandon()
        self.timer = self._incoming = None
        if not self.answered:
            self.hooks = ()
            self.connection.sent.withdraw(self)

    def start_timer(self) -> None:
        if self.deadline is not None and self.timer is None and not self.connection.loop.raw.is_closed():
            self.timer = Alarm(self.connection.loop, self.deadline, self._time_out)
            if self.future.done():
                self.timer.cancel()

    def _time_out(self) -> None:
        what = "the request" if self.function is None else f"the call of {self.name}"
        reject(
            self.future,
            DeadlineExceeded(f"{what} on {self.connection.label} timed out", maybe_ran=self.is_queued),
        )

    def note_time_left(self) -> None:
        self.scope["timeout"] = max((self.deadline or 0.0) - time.monotonic(), 0.0)

    def on_reply(self, envelope: pb.Envelope) -> None:
        reply, message = envelope.reply, IncomingMessage(self.connection, envelope)
        if self._handed_over:
            device_streams.take_back(self._handed_over)
        for hook in self.hooks:
            hook.on_reply(reply, message.size)
        if reply.held:
            self.graph = RemoteRef(self.connection.refs, self.number)
            self.reach = reply.reach if reply.HasField("reach") else None
        if reply.written and self.connection.code_sender is not None:
            self.connection.code_sender.on_written(reply.written, self.captured)
        self.captured = ()
        if reply.HasField("failure"):
            message.abandon()
            if reply.unread_lessons and self.connection.code_sender is not None:
                self.connection.code_sender.on_unread(set(reply.unread_lessons))
            self.fail(Failed(reply.failure))
        elif self.is_withdrawn:
            message.abandon()
        else:
            self.receive(message, reply)

    def receive(self, message: IncomingMessage, reply: pb.Reply) -> None:
        if not (message.size or message.refs or self.hooks or reply.held or reply.grad_refused):
            resolve(self.future)
            return
        refs = self.resolve_refs(message, self.grad) if message.refs else None
        read = functools.partial(self.read, message, refs, reply)
        is_slow = message.size > 0 and message.is_slow_to_read(self.connection.receiving)
        if message.waits or message.defect is not None:
            self.when_ready(message, read, is_slow)
        elif is_slow or self.hooks:
            self._on_ready(read, is_slow, None)
        else:
            try:
                resolve(self.future, read())
            except BaseException as error:  # Unpickling runs arbitrary code.
                self._on_ready(read, False, without_frames(error))

    def resolve_refs(self, message: IncomingMessage, grad: int) -> ResolvedRefs | None:
        if message.defect is not None:
            return None
        return ResolvedRefs(self.connection, message, Fetch, grad, self.parent, self.hooks)

    def when_ready(self, message: IncomingMessage, read: Callable[[], Any], is_slow: bool = False) -> None:
        self._incoming = message
        message.when_ready(functools.partial(self._on_ready, read, is_slow))

    def _on_ready(self, read: Callable[[], Any], is_slow: bool, error: BaseException | None) -> None:
        if error is None:
            self._incoming = None
            for hook in self.hooks:
                hook.on_complete()
            if is_slow:
                on_read = functools.partial(self.connection.loop.post, self._on_read)
                add_listener(self.on_a_thread(read), on_read)
                return
            try:
                resolve(self.future, read())
                return
            except BaseException as raised:  # Unpickling runs arbitrary code.
                error = without_frames(raised)
        if isinstance(error, RpcError):
            error.maybe_ran = True
        self.fail(error)

    def on_a_thread(self, work: Callable[[], Any]) -> Future[Any]:
        """On the caller's streams: a tensor's memory is reused in the order of the one that made it."""
        return off_the_loop(device_streams.bind(self.streams, work))

    def _on_read(self, done: Future[Any]) -> None:
        ignore_failure(done)
        drop_frames(done)
        if (error := failure_of(done)) is None:
            copy_outcome(done, self.future)
        else:
            self._on_ready(done.value, False, error)

    def fail(self, error: BaseException) -> None:
        """`Failed` carries the other side's failure."""
        if isinstance(error, Failed):
            error = self.error_for(error.failure)
        created = self.target.created if self.target is not None else None
        if isinstance(error, RefLost) and created is not None and not self.connection.closed:
            # The owner refused even to note the ref, so only we know why.
            cause = failure_of(created)
            if isinstance(cause, RpcError) and not isinstance(cause, OSError):
                error = copy.copy(cause)
        reject(self.future, error)

    def on_lost(self, reason: RpcError, maybe_ran: bool) -> None:
        if (cause := self.connection.cause) is not None:
            if not cause.done():
                add_listener(cause, lambda _: self.connection.loop.post(self.on_lost, reason, maybe_ran))
                return
            if cause.value():
                reason = type(reason)(f"{reason}: {cause.value()}")
        if self.target is not None and self.target.id:
            reason = RefLost(f"the ref's owner is out of reach: {reason}")
        if self.new_ref is not None and type(reason) in (Disconnected, RefLost):
            ignore_failure(self.future)  # Any use of the ref reports the loss.
        super().on_lost(reason, maybe_ran)

    def error_for(self, failure: pb.Failure) -> BaseException:
        return failures.to_error(failure, allow_code=self.connection.allow_code)

    # On the loop, or on a thread that works for it.

    def read(self, message: IncomingMessage, refs: ResolvedRefs | None, reply: pb.Reply | None) -> Any:
        if reply is not None and (self.graph is not None or reply.grad_refused):
            for attach in hooks.on_recorded:
                attach(self)
        elif not message.size:
            return None
        items = [] if refs is None else refs.items()
        if self.code is not None:
            for row in message.refs:
                if type(row.place) is RemoteRef and row.place.owner is None:
                    row.place.code = self.code.joined_to(row.place.code)
        for hook in self.hooks:
            if (value := hook.read(self, message, items, reply)) is not NotImplemented:
                return value
        return message.decoder(self.connection.receiving).value(items, leaves=self.grad == _UNLINKED)

    @property
    def name(self) -> str:
        function = "to_here" if self.function is None else self.function
        return function if type(function) is str else describe(function)


class Fetch(Call):
    """Gets a value that was passed `by_value`. A failure stays as it came, to be passed on."""

    kind = "fetch"

    @staticmethod
    def value(connection: Connection, what: RemoteRef | bytes, grad: int) -> Future[Any]:
        """`what` may be the value's id."""
        target, ref_id = (what, b"") if isinstance(what, RemoteRef) else (None, what)
        call = Fetch(connection, {"operation": pb.OPERATION_FETCH, "grad": grad, "ref_id": ref_id}, target)
        call.grad, call.scope["origin"] = grad, call.number
        return call.start()

    @staticmethod
    def ask(ask: Ask) -> Future[None]:
        """A step of a hand-off."""
        ref, fields = ask.hold, {"operation": ask.operation}
        if ask.operation != pb.OPERATION_ACQUIRE:
            return Call(ref.table.connection, fields, ref).send()
        call = Call(ref.table.connection, fields | {"hold": ref.number, "ref_id": ref.id})
        call.new_ref = ref
        return call.send()

    @staticmethod
    def take_turn(target: RemoteRef, timeout: float | None = None) -> Future[None]:
        """Finishes when the methods that wait for the value's lock have run."""
        return Query(target.table.connection, {}, target).invoke(
            _nothing, (), {}, CallOptions(timeout, False)
        )

    def error_for(self, failure: pb.Failure) -> BaseException:
        return Failed(failure)


class Query(Call):
    """One of the runtime's own small requests, which layers take no part in."""

    kind = ""


def _nothing(_subject: object) -> None: ...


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
