"""Requests that run code: on a thread, as a task, or first one and then the other."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import time
import types
from collections.abc import Callable, Hashable
from typing import Any

from aiorpc import codec
from aiorpc.codec import failures
from aiorpc.codec.failures import Failed
from aiorpc.concurrency import modes
from aiorpc.concurrency.future import Future, add_listener, end_of, ignore_failure, resolve
from aiorpc.concurrency.jobs import FutureJob, off_the_loop
from aiorpc.concurrency.modes import GRAD, NO_GRAD, Modes, call_inside
from aiorpc.concurrency.task_modes import WithModes
from aiorpc.errors import NotFound, Overloaded, RpcError, SerializationError, Unauthorized, without_frames
from aiorpc.protocol.message import NOTHING, Message
from aiorpc.protocol.owned import OwnedValue
from aiorpc.runtime import hooks, logs, ordering
from aiorpc.runtime.catalog import Exposed, is_async
from aiorpc.runtime.gates import Gate
from aiorpc.runtime.guarding import Guard, Raised
from aiorpc.runtime.incoming import NO_SCOPE, NO_SUBJECT, IncomingRequest
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.runtime.ordering import ObjectLock
from aiorpc.runtime.outgoing import Fetch
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb

_GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)

Bound = tuple[Callable[..., Any], Any, dict[str, Any]]  # A function, its arguments and its keywords.


@dataclasses.dataclass(slots=True)
class Outcome:
    message: Message = NOTHING
    kept: object = None  # What the caller gets a remote ref to.
    reply: dict[str, Any] | None = None  # Further fields of the reply.
    value: Any = None  # The result, if it stays here.
    allows_grad: bool = True  # Whether gradients may flow back into that.


class HandlerRequest(IncomingRequest):
    """Runs a function or a method."""

    runs_code = True
    urgent = False
    awaits_result = True
    is_guarded = True  # Whether middleware sees it.
    target: OwnedValue | None = None
    receiver = NO_SUBJECT  # The object whose method runs; see `Request.receiver`.
    method: str | None = None
    exposed: Exposed | None = None
    is_async = False
    grad = 0
    allows_grad = True
    refs: ResolvedRefs | None = None
    code_lease: Any = None  # A `CodeLease` on the script's code that it names.
    guard: Guard | None = None
    task: asyncio.Task[Any] | None = None

    @property
    def function(self) -> str | None:
        exposed, method = self.exposed, self.method
        if exposed is None or not self.fields.name or (method is not None and method not in exposed.methods):
            return None
        return exposed.name if method in (None, "__call__") else f"{exposed.name}.{method}"

    @property
    def has_subject(self) -> bool:
        return self.subject is not NO_SUBJECT

    # On the loop.

    def prepare(self, message: IncomingMessage) -> Hashable:
        connection = self.connection
        self.grad, self.sending, self.receiving = self.fields.grad, connection.sending, connection.receiving
        if connection.code_cache is not None and self.trusted:
            if self.fields.kept:
                self.code_lease = connection.code_cache.lease(self.fields, message)
            if not self.scope.origin:  # Otherwise the result is for somebody else.
                self.sending = connection.code_cache.answering
        if self.scope is not NO_SCOPE:
            if self.scope.relayed:
                self.sending = dataclasses.replace(self.sending, reads_columns=False)
            if self.scope.restricted:
                self.sending = dataclasses.replace(self.sending, allow_code=False)
                self.receiving = dataclasses.replace(self.receiving, allow_code=False)
        self.find_subject()
        if message.refs:
            self.refs = ResolvedRefs(connection, message, Fetch, self.grad, self, self.hooks)
        if (target := self.target) is not None:
            line = self.scope.origin, target
            if not target.is_settled:
                message.wait_for(target.settled)
                return line
            if line in connection.lines.waiting or target.failure is not None:
                return line
            self.subject = target.value
        may_wait = message.waits or connection.lines.waiting
        return self.order_key() if may_wait and self.subject is not NO_SUBJECT else None

    def order_key(self) -> Hashable:
        return ordering.order_key(self.subject, self.scope.origin, self.tokens)

    def find_subject(self) -> None:
        name, number = self.fields.name, self.fields.target
        if not self.trusted and (not name or self.fields.receiver):
            raise Unauthorized("the worker runs only the names that it exposes; it does not allow code")
        if number:
            self.target, self.method = self.connection.find_value(number), name or None
            if self.fields.receiver:
                self.receiver = self.connection.find_value(self.fields.receiver).value
            return
        service = self.connection.offered_service()
        if name:
            self.exposed, self.method = service.find(name)
            if self.method is None:
                self.is_async = self.exposed.is_async
            else:
                self.subject = self.exposed.target

    def proceed(self) -> None:
        if (target := self.target) is not None:
            if target.failure is not None:
                raise Failed(target.failure)
            self.subject = target.value
            self.exposed = self.check_access(target)
        if self.exposed is not None:
            self.allows_grad = self.exposed.grad
        if self.method is not None:
            if self.receiver is NO_SUBJECT:
                self.receiver = self.subject
            self.is_async = is_async(getattr(type(self.receiver), self.method, None))
        self.dispatch()

    def check_access(self, target: OwnedValue) -> Exposed | None:
        service = self.connection.endpoint.service
        return (
            service.policy_of(self.subject)
            if self.trusted
            else service.check_method(self.subject, self.fields.name)
        )

    def dispatch(self) -> None:
        endpoint, exposed = self.connection.endpoint, self.exposed
        if hooks.middleware or endpoint.service.middleware or (exposed is not None and exposed.capacity):
            self.guard = self._make_guard()
        self.busy, executor = True, endpoint.executor
        if self.is_async or self.guard is not None:
            contextvars.Context().run(self._start_task, None)
        elif self.subject is NO_SUBJECT:
            executor.submit(self, self.connection, urgent=self.urgent)
        else:
            self.lock = ObjectLock(self.subject, executor, self, self.connection)
            self.lock.acquire(self.tokens)

    def _make_guard(self) -> Guard | None:
        connection, exposed, gate = self.connection, self.exposed, None
        is_guarded = self.is_guarded and not (exposed is not None and exposed.is_internal)
        if connection.twin is not None:
            # A caller must not reach an exposed object by handing its ref to another handler.
            self.on_behalf_of = getattr(connection.twin.sent.find(self.number), "parent", None)
            is_guarded &= self.on_behalf_of is not None and exposed is not None
        if not is_guarded:  # It still has to keep its place among the calls on its object.
            return Guard(self, (), None) if self.has_subject else None
        endpoint = connection.endpoint
        middleware = [*hooks.middleware, *endpoint.service.middleware]
        if exposed is not None and exposed.capacity:
            key = id(exposed) if exposed.kind == "function" else id(exposed.target)
            gate = endpoint.gates.get(key) or endpoint.gates.setdefault(
                key, Gate(exposed.name, exposed.capacity)
            )
            if not gate.tokens.isdisjoint(self.tokens):
                gate = None
            elif not middleware:
                gate.check_room()  # Before the cost of a task.
        return Guard(self, middleware, gate)

    def lock_tokens(self) -> list[bytes]:
        guard = self.guard
        return [guard.token, *super().lock_tokens()] if guard and guard.token else super().lock_tokens()

    def interrupt(self) -> None:
        if self.task is not None:
            self.task.cancel()
        elif self.busy:
            if self.lock is not None and self.lock.withdraw():
                self.busy = False
            elif self.connection.endpoint.executor.withdraw(self):
                self.busy = False
                self.unlock()
            else:
                self.ran = True  # A thread has just taken it.

    def _start_task(self, begun: tuple[Any, Modes] | None) -> None:
        if begun is None:
            self._enter_scope()
        self.task = self.connection.loop.start_task(self._run_as_task(begun))
        self.task.add_done_callback(self._on_task_done, context=contextvars.Context())
        if begun is not None and isinstance(coroutine := begun[0], types.CoroutineType):
            # A task that is cancelled before its first step would leave it "never awaited".
            self.task.add_done_callback(lambda _: coroutine.close())

    async def _run_as_task(self, begun: tuple[Any, Modes] | None) -> Outcome | BaseException:
        if self.replied:
            asyncio.current_task().cancel()  # type: ignore[union-attr]
        try:
            work = self._call_and_complete() if begun is None else self.complete(begun[0])
            return await WithModes(work, self.modes() if begun is None else begun[1], self.step_guards())
        except BaseException as error:
            return error

    async def _call_and_complete(self) -> Outcome:
        return await (self.complete(await self.call_on_loop()) if self.guard is None else self.guard.run())

    async def call_on_loop(self) -> Any:
        assert self.message is not None
        key = self.fields.name if self.subject is NO_SUBJECT else id(self.subject)
        is_slow = self.message.is_slow_to_read(self.receiving)
        if is_slow or key in self.connection.decoding:
            return self.call_handler(*await self._decode_in_order(key, is_slow))
        return self.call_handler(*self.decode())

    async def _decode_in_order(self, key: Hashable, is_slow: bool) -> Bound:
        """Off the loop if it is slow, but so that handlers still start in the order of their calls."""
        decoding = self.connection.decoding
        earlier, own = decoding.get(key), Future[None]()
        decoding[key] = own
        add_listener(own, lambda _: decoding.pop(key) if decoding.get(key) is own else None)
        try:
            bound = await off_the_loop(self.decode) if is_slow else self.decode()
            if earlier is not None:
                await end_of(earlier)
            return bound
        finally:
            if earlier is None:
                resolve(own)
            else:
                add_listener(earlier, lambda _: self.connection.loop.post(resolve, own))

    async def complete(self, result: Any) -> Outcome:
        outcome = self.pack(await self.awaited(result) if self.awaits_result else result, later=True)
        if outcome.message.filled is not None or self.hooks:
            await self.until_sendable(outcome.message)
        return outcome

    async def until_sendable(self, message: Message) -> None:
        if message.filled is not None:
            await message.filled
        for hook in self.hooks:
            if (check := hook.before_sending()) is not None:
                await self.awaited(check)

    async def awaited(self, result: Any) -> Any:
        try:
            while hasattr(type(result), "__await__"):
                result = await result
        except BaseException as error:
            raise self.handler_failure(error) from None
        return result

    async def run_locked(self, work: Callable[[], Any]) -> Any:
        """For a handler's coroutine: runs `work` as a plain handler would be, under the subject's lock."""
        return await self.take_turn(functools.partial(contextvars.copy_context().run, self.take_step, work))

    async def take_turn(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on a thread. It waits even if cancelled, since a thread cannot be interrupted."""
        job = FutureJob(work)
        future, executor = job.future, self.connection.endpoint.executor
        if self.subject is NO_SUBJECT:
            executor.submit(job, self.connection)
        else:
            self.lock = lock = ObjectLock(self.subject, executor, job, self.connection)
            add_listener(future, lambda _: lock.release())
            lock.acquire(self.tokens)
        ignore_failure(future)
        try:
            await end_of(future)
            return future.value()
        except asyncio.CancelledError:
            with contextlib.suppress(asyncio.CancelledError):
                await end_of(future)
            raise
        finally:
            self.lock = None
            del future, job  # An error's traceback holds this frame.

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self.task = None
        outcome = asyncio.CancelledError() if task.cancelled() else task.result()
        if self.guard is not None:
            self.guard.is_inside = False
            if not all(map(Future.done, self.guard.unfinished)):
                self.finish(outcome, is_still_busy=True)
                self._close_guard_when_idle(self.guard)
                return
            self.guard.close()
        self.finish(outcome)

    def _close_guard_when_idle(self, guard: Guard) -> None:
        if (work := next((each for each in guard.unfinished if not each.done()), None)) is not None:
            add_listener(work, lambda _: self.connection.loop.post_later(self._close_guard_when_idle, guard))
        else:
            guard.close()
            self.finish(Outcome())

    def finish(self, outcome: Outcome | BaseException, is_still_busy: bool = False) -> None:
        self.busy = is_still_busy
        if self.replied:
            if isinstance(outcome, BaseException):
                outcome.__traceback__ = None
            if not is_still_busy:
                self.retire()
        elif isinstance(outcome, BaseException):
            if self.deadline is not None and time.monotonic() >= self.deadline:
                self.time_out()  # A nested call has the same deadline, and its timer may have come first.
            else:
                self.fail(outcome)
        else:
            result_ref = self.result_ref
            self.succeed(outcome.message, outcome.kept, outcome.reply)
            if result_ref is not None:
                result_ref.grad = outcome.allows_grad
                result_ref.resolve(outcome.value)

    def retire(self) -> None:
        if self.code_lease is not None:
            self.code_lease.end()
        self.target = self.subject = self.receiver = self.refs = self.code_lease = self.guard = None
        super().retire()

    # On a handler thread.

    def run(self) -> None:
        lock = self.lock  # The loop may retire this request as soon as its outcome is posted.
        try:
            contextvars.Context().run(self._run_in_scope)
        finally:
            if lock is not None:
                lock.release()

    def refuse(self, error: Overloaded) -> None:
        loop = self.connection.loop
        loop.post_later(self.unlock)  # Not here, or a long queue of refusals would recurse.
        loop.post_later(self.finish, error)

    def unlock(self) -> None:
        lock, self.lock = self.lock, None
        if lock is not None:
            lock.release()

    def call_on_thread(self) -> tuple[Any, Modes]:
        """For a guard, which has entered the scope. Also returns the modes that the handler has left."""
        self.modes().impose()
        return self.call_handler(*self.decode()), modes.current()

    def _run_in_scope(self) -> None:
        loop = self.connection.loop
        try:
            self._enter_scope()
            self.modes().impose()
            result = self.call_handler(*self.decode())
            if self.awaits_result and (self.is_stream or hasattr(type(result), "__await__")):
                loop.post(contextvars.copy_context().run, self._start_task, (result, modes.current()))
                return
            outcome: Outcome | BaseException = self.pack(result)
            del result  # So that the caller, once it has the reply, finds nothing left here.
        except BaseException as error:
            outcome = without_frames(error) if isinstance(error, Failed | RpcError) else error
        # Waking the loop for each of many quick calls would make it fight this thread for the GIL.
        post = loop.post_unhurried if self.connection.endpoint.executor.has_backlog else loop.post
        post(self.finish, outcome)

    # On either.

    def _enter_scope(self) -> None:
        current_request.set(self)
        if self.code_lease is not None:
            self.code_lease.enter()
        for hook in self.hooks:
            hook.enter()

    def modes(self) -> Modes:
        grad, scope = self.allows_grad and self.grad != 0, self.scope
        if scope is NO_SCOPE or not (scope.autocast or scope.autocast_uncached):
            return GRAD if grad else NO_GRAD
        return Modes(grad, dict(scope.autocast), not scope.autocast_uncached)

    def decode(self) -> Bound:
        message, refs = self.message, [] if self.refs is None else self.refs.items()
        if refs and self.guard is not None and not self.trusted:
            self.connection.endpoint.service.check_passed(refs)
        assert message is not None
        self.message = self.refs = None
        if self.method is not None and not (message.size or self.hooks or self.code_lease):
            return self._bound_method(self.method), (), {}
        decoder = message.decoder(self.receiving)
        if self.code_lease is not None:
            try:
                decoder.kept, decoder.linked = self.code_lease.begin()
            except BaseException:
                self.hooks = (*self.hooks, self.code_lease)
                raise
        for hook in self.hooks:
            hook.on_arguments(self, decoder, refs)
        args, kwargs = decoder.value(refs, leaves=self.grad == pb.GRAD_MODE_UNLINKED), {}
        if args is None:
            args = ()
        elif type(args) is not tuple and type(args) is not list:
            raise SerializationError("the arguments of a call are not a tuple or a list")
        if self.fields.keywords:
            if not args or type(args[-1]) is not dict:
                raise SerializationError("the keyword arguments of a call are not a dict")
            args, kwargs = args[:-1], args[-1]
        if self.method is not None:
            return self._bound_method(self.method), args, kwargs
        if self.subject is NO_SUBJECT and self.exposed is not None:
            return self.exposed.target, args, kwargs
        if not args or not callable(args[0]):
            raise SerializationError("a call without a name has to start with a callable")
        return (
            args[0] if self.subject is NO_SUBJECT else functools.partial(args[0], self.subject),
            args[1:],
            kwargs,
        )

    def _bound_method(self, name: str) -> Callable[..., Any]:
        try:
            return getattr(self.receiver, name)
        except AttributeError:
            raise NotFound(f"a {type(self.receiver).__name__} has no method {name!r:.100}") from None
        except Exception as error:
            raise self.handler_failure(error) from None

    def call_handler(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.replied:
            raise asyncio.CancelledError
        for hook in self.hooks:
            if (guard := hook.on_start(self, args)) is not None:
                function = functools.partial(call_inside, guard, function)
        if self.connection.endpoint.device_choice is not None and not self.is_async:
            function = functools.partial(call_inside, self.on_own_device(), function)
        try:
            validators = self.exposed and self.exposed.validators
            if validators and self.fields.name and self.method in validators:
                args, kwargs = validators[self.method](args, kwargs)
            self.ran = True
            return function(*args, **kwargs)
        except BaseException as error:
            raise self.handler_failure(error) from None

    def handler_failure(self, error: BaseException) -> Exception:
        return (
            Raised(error) if self.guard is not None and self.guard.is_inside else Failed(self.describe(error))
        )

    def describe(self, error: BaseException) -> pb.Failure:
        """What a handler has raised. This logs it too."""
        connection = self.connection
        # A creation's failure is kept for every holder, whatever this caller accepts.
        with_pickle = connection.sending.allow_code or self.result_ref is not None
        name, shares_main = connection.endpoint.identity.name, connection.endpoint.shares_main
        failure = failures.of_handler(error, name, with_pickle=with_pickle, shares_main=shares_main)
        without_frames(error)  # The handler's frame may hold the future that holds this error.
        if failure.traceback and not connection.is_client and not isinstance(error, asyncio.CancelledError):
            logs.log_error(self, failure)
        return failure

    def pack(self, result: Any, later: bool = False) -> Outcome:
        """With `later`, the message's copies from devices may still be under way."""
        for hook in self.hooks:
            hook.on_return()
        if self.device_use is not None:
            self.device_use.make_lasting()
        outcome, encoded = Outcome(), None
        if self.result_ref is not None:
            outcome.value, outcome.allows_grad = result, self.allows_grad
        elif type(result) in _GENERATORS:
            raise SerializationError("the handler is a generator; call it with stream()")
        elif result is not None:
            encoded = codec.encode(result, self.sending, "result", later)
            outcome.message = to_message(encoded)
        for hook in self.hooks:
            hook.on_outcome(self, outcome, encoded)
        return outcome
