"""A request from the other side, from its envelope to its one reply."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

from aiorpc.codec import failures
from aiorpc.codec.failures import Failed
from aiorpc.concurrency import modes
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve
from aiorpc.concurrency.loops import Alarm
from aiorpc.errors import DeadlineExceeded, Disconnected, LimitExceeded, RpcError, without_frames
from aiorpc.protocol import releases
from aiorpc.protocol.message import NOTHING, Message
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.runtime import devices, hooks, metadata
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.ordering import ObjectLock
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_MAX_TOKENS = 1024
_MAX_DEPTH = 1 << 20
NO_SCOPE = pb.Scope()
NO_SUBJECT: Any = object()


class IncomingRequest:
    """A subclass says what to wait for in `prepare`, and acts in `proceed` when that is all there."""

    runs_code = is_stream = False
    scope = NO_SCOPE
    subject = NO_SUBJECT  # The object whose lock it takes.
    result_ref: OwnedValue | None = None  # Where the result goes, if it stays here.
    deadline: float | None = None
    depth = 0
    hooks: Sequence[HandlerHook] = ()
    tokens: Sequence[bytes] = ()  # Of the locks that its callers hold.
    lock: ObjectLock | None = None
    line: Hashable = None  # That it is waiting in.
    on_behalf_of: Any = None  # The request whose handler has made it, within this worker.
    members: Sequence[Any] = ()  # If it is a batch.
    device_use: devices.Use | None = None
    _request_id = ""
    aborted: BaseException | None = None
    busy = False  # A thread or a task has it, and will hand it back.
    ready = ran = replied = False
    _children: set[Future[Any]] | None = None
    _timer: Alarm | None = None

    def __init__(self, connection: Connection, envelope: pb.Envelope, fields: pb.Request) -> None:
        self.began = time.monotonic()
        self.connection = connection
        self.number = envelope.id
        self.fields = fields
        self.message: IncomingMessage | None = IncomingMessage(connection, envelope)
        self.size = self.message.size
        self.trusted = connection.allow_code
        if fields.HasField("scope"):
            self.scope = scope = fields.scope
            self.depth, self.tokens = min(scope.depth, _MAX_DEPTH), scope.turns[:_MAX_TOKENS]
            self.trusted = connection.allow_code and not scope.restricted

    @property
    def metadata(self) -> Mapping[str, str]:
        inherited = {} if self.on_behalf_of is None else self.on_behalf_of.metadata
        return MappingProxyType({**inherited, **self.scope.metadata})

    @property
    def caller(self) -> str | None:
        return self.connection.caller if self.on_behalf_of is None else self.on_behalf_of.caller

    @property
    def request_id(self) -> str:
        if not self._request_id:
            given = self.scope.metadata.get(metadata.REQUEST_ID) or self.scope.request_id
            made = metadata.as_request_id(given) if given else os.urandom(8).hex()
            return vars(self).setdefault("_request_id", made)  # In one step, since threads may race.
        return self._request_id

    @property
    def function(self) -> str | None:
        return None

    def step_guards(self) -> list[Callable[[], Any]]:
        """Make what surrounds each stretch of the user's code."""
        guards = hooks.step_guards(self)
        return guards if self.connection.endpoint.device_choice is None else [*guards, self.on_own_device]

    def on_own_device(self) -> AbstractContextManager[None]:
        if self.device_use is None:
            self.device_use = devices.Use(self.connection.endpoint.device_choice, self.subject)
        return self.device_use.step()

    def take_step(self, work: Callable[[], Any]) -> Any:
        """Runs such a stretch on a thread."""
        return modes.guarded(self.step_guards(), work)()

    def prepare(self, message: IncomingMessage) -> Hashable:
        """Runs at once. Returns the key of the line that the request keeps its order in, if any."""
        return None

    def proceed(self) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Stops the work as far as it can."""

    def on_credit(self, items: int) -> None: ...

    def reserve_ref(self) -> None:
        """Comes first, so that later requests find the ref even if this one is refused."""
        connection = self.connection
        result_ref = owned.create(self.fields.ref_id, Future(connection.loop))
        result_ref.endpoint = connection.endpoint
        connection.refs.keep_ref(self.fields.hold, result_ref)
        self.result_ref = result_ref

    def start(self, refusal: RpcError | None) -> None:
        connection, message = self.connection, self.message
        assert message is not None
        connection.endpoint.active.add(self)
        try:
            if self.fields.hold:
                self.reserve_ref()
            if (refusal := refusal or message.defect) is not None:
                raise refusal
            if (revision := connection.refs.peer.revision) != releases.REVISION:
                releases.check_incoming(self.fields, revision, allows_code=self.trusted)
            if self.scope is not NO_SCOPE and self.scope.metadata and not metadata.fits(self.scope.metadata):
                raise LimitExceeded(metadata.BOUNDS)
            for attach in hooks.on_request if self.scope is NO_SCOPE else hooks.on_scope + hooks.on_request:
                attach(self)
            if self.scope is not NO_SCOPE and self.scope.HasField("timeout"):
                self._start_timer(self.scope.timeout)
            key = self.prepare(message)
            if key is not None and (message.waits or key in connection.lines.waiting):
                connection.lines.join(key, self)
            elif not message.waits:
                self.ready = True
                self.proceed()
                return
            message.when_ready(self._on_ready)
        except Exception as error:
            self.fail(error)

    def _start_timer(self, timeout: float) -> None:
        if timeout <= 0:
            raise DeadlineExceeded("the call timed out before it began")
        if timeout < 1e9:
            self.deadline = time.monotonic() + timeout
            self._timer = Alarm(self.connection.loop, self.deadline, self.time_out)

    def time_out(self) -> None:
        self.abort(DeadlineExceeded(f"the call timed out on {self.connection.endpoint.identity.name}"))

    def _on_ready(self, error: BaseException | None) -> None:
        if error is not None:
            self.fail(self.aborted or error)  # An abort cancels what the message waits for.
            return
        self.ready = True
        if self.line is None:
            self.go()
        else:
            self.connection.lines.advance(self.line)

    def go(self) -> None:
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
        self.tell_to_stop(error)
        self.fail(error)

    def tell_to_stop(self, error: BaseException) -> None:
        self.aborted = error
        for child in list(self._children or ()):
            self._abort_child(child)

    def on_session_end(self, reason: str) -> None:
        if self.result_ref is not None and self.ready and self.result_ref.is_shared:
            # It runs on, since another holder may still want the value.
            failure = failures.of_runtime(Disconnected(reason), maybe_ran=True)
            self.connection.received.reply(self, {"failure": failure})
        else:
            self.abort(Disconnected(reason))

    def succeed(
        self,
        message: Message = NOTHING,
        kept: object = None,
        reply: dict[str, Any] | None = None,
        *,
        lazily: bool = False,
    ) -> None:
        """Replies, with these further fields. The other side gets a remote ref to `kept`."""
        if self.replied:
            return
        connection, reply = self.connection, reply or {}
        try:
            if kept is not None and not connection.closed:
                connection.refs.keep_graph(self.number, kept)
                reply["held"] = True
            for hook in self.hooks:
                hook.on_reply(reply)
            # Nobody waits for a creation's reply unless it says something.
            connection.received.reply(
                self, reply, message, lazily or (self.result_ref is not None and not reply)
            )
        except RpcError as error:
            connection.refs.graphs.pop(self.number, None)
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
        result_ref, message = self.result_ref, None if self.busy else self.message
        reply = {
            "failure": failure if self.connection.endpoint.tracebacks else failures.without_traceback(failure)
        }
        for hook in self.hooks:
            hook.on_reply(reply)
        self.connection.received.reply(self, reply)
        self._end(failure.kind)
        self.check_device(failure)
        # Last, because settling a future may run posted work, and so this request's own outcome.
        if result_ref is not None:
            result_ref.fail(failure)
        if message is not None:
            message.abandon()

    def check_device(self, failure: pb.Failure) -> None:
        endpoint = self.connection.endpoint
        is_own = self.ran and failure.worker in ("", endpoint.identity.name)
        if is_own and endpoint.on_broken_device is not None and devices.shows_breakage(failure):
            endpoint.on_broken_device(failure.message.partition("\n")[0][:200])

    def _end(self, failure_kind: int | None) -> None:
        self.replied = True
        for on_answered in self.connection.endpoint.on_answered:
            on_answered(self, failure_kind, time.monotonic() - self.began)
        if self._timer is not None:
            self._timer.cancel()
        if self.line is not None:
            self.connection.lines.leave(self)
        if not self.busy:
            self.retire()

    def retire(self) -> None:
        """Lets go of everything, since a task that the handler started may keep this object for long."""
        for hook in self.hooks:
            hook.close()
        self.message = self.result_ref = self.lock = None
        self.hooks = ()
        endpoint = self.connection.endpoint
        endpoint.active.discard(self)
        while endpoint.idle_watchers and not endpoint.active:
            resolve(endpoint.idle_watchers.pop())

    # For the calls that the handler makes, on any thread.

    def lock_tokens(self) -> list[bytes]:
        lock = self.lock
        return [*self.tokens] if lock is None or lock.over else [*self.tokens, lock.token]

    def adopt(self, child: Future[Any]) -> None:
        children = vars(self).setdefault("_children", set())  # In one step, since threads may race.
        children.add(child)
        add_listener(child, children.discard)
        if self.aborted is not None:
            self._abort_child(child)

    def _abort_child(self, child: Future[Any]) -> None:
        ignore_failure(child)
        if isinstance(self.aborted, DeadlineExceeded):
            reject(child, DeadlineExceeded("the enclosing call timed out", maybe_ran=True))
        else:
            child.cancel()
