"""Invocations that run code: on a thread, as a task, or first one and then the other."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import time
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiorpc import codec
from aiorpc.autograd import deposits, plain, sharing, stash
from aiorpc.autograd.gradients import ambient_context
from aiorpc.autograd.graph import Graph, Inputs
from aiorpc.autograd.passes import mirrored
from aiorpc.autograd.tape import Token, refusal
from aiorpc.codec import Options, failures
from aiorpc.codec.failures import Failed
from aiorpc.codec.specs import DTYPES
from aiorpc.errors import NotFound, Overloaded, RpcError, SerializationError, Unauthorized, without_frames
from aiorpc.future import Future
from aiorpc.jobs import off_the_loop
from aiorpc.modes import AUTOCAST_DEVICES, Modes, WithModes
from aiorpc.profiler.spans import DEQUEUED, RAN, active_recorder
from aiorpc.refs import Entry
from aiorpc.runtime import actors
from aiorpc.runtime.actors import Turn
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.catalog import Exposed, is_async
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.message import NOTHING, Handle, Message
from aiorpc.runtime.resolving import Resolved
from aiorpc.runtime.scope import running_invocation
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

NO_SUBJECT: Any = object()

_RECORD, _UNLINKED = pb.GRAD_MODE_RECORD, pb.GRAD_MODE_UNLINKED
_GRAD, _NO_GRAD = Modes(True), Modes(False)
_GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)

Bound = tuple[Callable[..., Any], Any, dict[str, Any]]  # A function, its arguments and its keywords.


class Outcome(NamedTuple):
    message: Message = NOTHING
    kept: object = None
    value: Any = None  # For the entry, if the result stays here.


class Execution(Invocation):
    """Runs a function or a method."""

    __slots__ = (
        "exposed",
        "grad",
        "inputs",
        "is_async",
        "method",
        "refused",
        "resolved",
        "subject",
        "target",
        "task",
    )

    urgent = False

    def __init__(self, connection: Connection, number: int, request: pb.Request, arrival: Arrival) -> None:
        super().__init__(connection, number, request, arrival)
        self.target: Entry | None = None
        self.subject = NO_SUBJECT  # The object whose method runs.
        self.method: str | None = None
        self.exposed: Exposed | None = None
        self.is_async = False
        self.grad: int = request.grad
        self.refused = False
        self.inputs: Inputs | None = None
        self.resolved: Resolved | None = None
        self.task: asyncio.Task[Any] | None = None

    @property
    def sending(self) -> Options:
        return (
            self.connection.without_code(self.connection.sending)
            if self.scope.restricted
            else self.connection.sending
        )

    @property
    def receiving(self) -> Options:
        connection = self.connection
        return (
            connection.without_code(connection.receiving) if self.scope.restricted else connection.receiving
        )

    # On the loop.

    def prepare(self, arrival: Arrival) -> Hashable:
        self.find_subject()
        if arrival.refs:
            recorder = None if self.stopwatch is None else self.stopwatch.recorder
            self.resolved = Resolved(self.connection, arrival, self.grad, self, recorder)
        target = self.target
        if target is not None:
            line = self.scope.origin, target
            if not target.settled.done():
                arrival.wait_for(target.settled)
                return line
            if line in self.connection.lines or target.failure is not None:
                return line
            self.subject = target.value
        if self.subject is NO_SUBJECT:
            return None
        # A method's nested calls keep their own order, but must not queue behind those that wait for it.
        reenters = self.turns and actors.may_reenter(self.subject, self.turns)
        return self.scope.origin, id(self.subject), self.turns[-1] if reenters else None

    def find_subject(self) -> None:
        connection, request = self.connection, self.request
        name = request.name
        if not name and not self.trusted:
            raise Unauthorized("the worker runs only the names that it exposes; it does not allow code")
        if request.target:
            self.target = connection.find_entry(request.target)
            self.method = name or None
            return
        service = connection.offered_service()
        if name:
            self.exposed, self.method = service._find(name)
            if self.method is None:
                self.is_async = self.exposed.is_async
            else:
                self.subject = self.exposed.target

    def proceed(self) -> None:
        target = self.target
        if target is not None:
            if target.failure is not None:
                raise Failed(target.failure)
            self.subject = target.value
            self.check_access(target)
        if self.method is not None:
            self.is_async = is_async(getattr(type(self.subject), self.method, None))
        self.dispatch()

    def check_access(self, target: Entry) -> None:
        service = self.connection.endpoint.service
        if self.trusted:
            self.exposed = service._policy_of(self.subject)
        else:
            self.exposed = service._check_method(self.subject, self.request.name)

    def dispatch(self) -> None:
        self.busy = True
        executor = self.connection.endpoint.executor
        if self.is_async:
            contextvars.Context().run(self._start_task, None)
        elif self.subject is NO_SUBJECT:
            executor.submit(self, self.connection, urgent=self.urgent)
        else:
            self.turn = Turn(self.subject, executor, self, self.connection)
            self.turn.enter(self.turns)

    def interrupt(self) -> None:
        if self.task is not None:
            self.task.cancel()
        elif self.busy:
            if self.turn is not None and self.turn.withdraw():
                self.busy = False
            elif self.connection.endpoint.executor.withdraw(self):
                self.busy = False
                self._leave_turn()
            else:
                self.ran = True  # A thread has just taken it.

    def _start_task(self, begun: tuple[Any, Modes] | None) -> None:
        if begun is None:
            self._enter_scope()
        self.task = self.connection.home.start_task(self._run_as_task(begun))
        self.task.add_done_callback(self._on_task_done, context=contextvars.Context())
        if begun is not None and isinstance(coroutine := begun[0], types.CoroutineType):
            # A task that is cancelled before its first step would leave it "never awaited".
            self.task.add_done_callback(lambda _: coroutine.close())

    async def _run_as_task(self, begun: tuple[Any, Modes] | None) -> Outcome | BaseException:
        if self.replied:
            asyncio.current_task().cancel()  # type: ignore[union-attr]
        try:
            work = self._call_and_complete() if begun is None else self.complete(begun[0])
            modes = self.modes() if begun is None else begun[1]
            watched = work if self.stopwatch is None else self.stopwatch.watching(work, modes)
            if self.records and stash.may_interrupt(NO_SUBJECT):
                return await WithModes(watched, modes, stash.boxing)
            return await WithModes(watched, modes)
        except BaseException as error:
            return error

    async def _call_and_complete(self) -> Outcome:
        assert self.arrival is not None
        key = self.request.name if self.subject is NO_SUBJECT else id(self.subject)
        is_slow = self.arrival.is_slow_to_read(self.receiving)
        if is_slow or key in self.connection.decoding:
            return await self.complete(self.call_handler(await self._decode_in_order(key, is_slow)))
        return await self.complete(self.call_handler())

    async def _decode_in_order(self, key: Hashable, is_slow: bool) -> Bound:
        """Off the loop if it is slow, but so that handlers still start in the order of their calls."""
        decoding = self.connection.decoding
        earlier, own = decoding.get(key), Future[None]()
        decoding[key] = own
        own._listen(lambda _: decoding.pop(key) if decoding.get(key) is own else None)
        try:
            bound = await off_the_loop(self._decode) if is_slow else self._decode()
            if earlier is not None:
                await earlier._ended()
            return bound
        finally:
            if earlier is None:
                own._succeed(None)
            else:
                earlier._listen(lambda _: self.connection.home.post(own._succeed, None))

    async def complete(self, result: Any) -> Outcome:
        outcome = self.pack(await self.awaited(result), later=True)
        if outcome.message.filled is not None:
            await outcome.message.filled
        return outcome

    async def awaited(self, result: Any) -> Any:
        try:
            while hasattr(type(result), "__await__"):
                result = await result
        except BaseException as error:
            raise self.handler_failure(error) from None
        return result

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self.task = None
        self._finish(asyncio.CancelledError() if task.cancelled() else task.result())

    def _finish(self, outcome: Outcome | BaseException) -> None:
        self.busy = False
        if self.replied:
            if isinstance(outcome, BaseException):
                outcome.__traceback__ = None
            self.retire()
        elif isinstance(outcome, BaseException):
            if self.deadline is not None and time.monotonic() >= self.deadline:
                self._time_out()  # A nested call has the same deadline, and its timer may have come first.
            else:
                self.fail(outcome)
        elif self.entry is None:
            self._reply(outcome)
        else:
            entry = self.entry
            entry.grad = self.refused or self.exposed is None or self.exposed.grad
            self.succeed(NOTHING, outcome.kept)
            entry.resolve(outcome.value)

    def _reply(self, outcome: Outcome) -> None:
        graph = outcome.kept
        if self.refused:
            self.succeed(outcome.message, graph, grad_refused=True)
        elif isinstance(graph, Graph) and graph.has_parameters:
            self.succeed(outcome.message, graph, parameters_linked=True)
        else:
            self.succeed(outcome.message, graph)

    def retire(self) -> None:
        if self.draws is not None:
            self.draws.close()
        self.target = self.subject = self.inputs = self.resolved = None
        super().retire()

    # On a handler thread.

    def run(self) -> None:
        turn = self.turn  # The loop may retire this invocation as soon as its outcome is posted.
        try:
            contextvars.Context().run(self._run_in_scope)
        finally:
            if turn is not None:
                turn.leave()

    def refuse(self, error: Overloaded) -> None:
        home = self.connection.home
        home.post_later(self._leave_turn)  # Not here, or a long queue of refusals would recurse.
        home.post_later(self._finish, error)

    def _leave_turn(self) -> None:
        turn, self.turn = self.turn, None
        if turn is not None:
            turn.leave()

    def _run_in_scope(self) -> None:
        home = self.connection.home
        try:
            self._enter_scope()
            self.modes().impose()
            result = self.call_handler()
            if self.continues_on_loop(result):
                home.post(contextvars.copy_context().run, self._start_task, (result, Modes.current()))
                return
            outcome: Outcome | BaseException = self.pack(result)
            del result  # So that the caller, once it has the reply, finds nothing left here.
        except BaseException as error:
            outcome = without_frames(error) if isinstance(error, Failed | RpcError) else error
        home.post(self._finish, outcome)

    def continues_on_loop(self, result: Any) -> bool:
        return hasattr(type(result), "__await__")

    # On either.

    def _enter_scope(self) -> None:
        running_invocation.set(self)
        if self.stopwatch is not None:
            self.stopwatch.mark(DEQUEUED)
            active_recorder.set(self.stopwatch.recorder)
        if context := self.scope.context:
            ambient_context.set(context)

    def modes(self) -> Modes:
        grad = bool(self.grad) and (self.exposed is None or self.exposed.grad)
        scope = self.scope
        if not scope.autocast and not scope.autocast_uncached:
            return _GRAD if grad else _NO_GRAD
        wanted = scope.autocast.items()
        autocast = {
            kind: DTYPES[name] for kind, name in wanted if kind in AUTOCAST_DEVICES and name in DTYPES
        }
        return Modes(grad, autocast, not scope.autocast_uncached)

    def call_handler(self, bound: Bound | None = None) -> Any:
        function, args, kwargs = bound or self._decode()
        if self.replied:
            raise asyncio.CancelledError
        if self.draws is not None:
            self.draws.open(args)
        if self.records and stash.may_interrupt(self.subject):
            with stash.boxing():
                return self.run_handler(function, args, kwargs)
        return self.run_handler(function, args, kwargs)

    def run_handler(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.ran = True
        try:
            if self.stopwatch is not None:
                return self.stopwatch.run(functools.partial(function, *args, **kwargs), on_loop=self.is_async)
            return function(*args, **kwargs)
        except BaseException as error:
            raise self.handler_failure(error) from None

    def handler_failure(self, error: BaseException) -> Failed:
        connection = self.connection
        # A creation's failure is kept for every holder, whatever this caller accepts.
        with_pickle = connection.sending.allow_code or self.entry is not None
        name, shares_main = connection.endpoint.identity.name, connection.endpoint.shares_main
        failure = failures.of_handler(error, name, with_pickle=with_pickle, shares_main=shares_main)
        without_frames(error)  # The handler's frame may hold the future that holds this error.
        return Failed(failure)

    def _decode(self) -> Bound:
        arrival, resolved, exposed = self.arrival, self.resolved, self.exposed
        assert arrival is not None
        self.arrival = self.resolved = None
        args = arrival.lone_tensor()
        if args is None:
            args = self._read(arrival, resolved)
        if args is None:
            args = ()
        elif type(args) is not tuple and type(args) is not list:
            raise SerializationError("the arguments of a call are not a tuple or a list")
        kwargs = {}
        if self.request.keywords:
            if not args or type(args[-1]) is not dict:
                raise SerializationError("the keyword arguments of a call are not a dict")
            args, kwargs = args[:-1], args[-1]
        if self.method is not None:
            return self._bound_method(self.method), args, kwargs
        if self.request.name:
            assert exposed is not None
            return exposed.target, args, kwargs
        if not args or not callable(args[0]):
            raise SerializationError("a call without a name has to start with a callable")
        return (
            args[0] if self.subject is NO_SUBJECT else functools.partial(args[0], self.subject),
            args[1:],
            kwargs,
        )

    def _read(self, arrival: Arrival, resolved: Resolved | None) -> Any:
        exposed = self.exposed
        items = resolved.items() if resolved is not None else ()
        decoder = arrival.decoder(self.receiving)
        if self.grad == _RECORD:
            if exposed is None or exposed.grad:
                self.inputs = Inputs(decoder) if decoder.table.marked else None
            elif decoder.table.marked or items:
                rows = decoder.differentiable_rows(module_parameters=True)
                self.refused = bool(rows) or deposits.requires_grad(items)
        return decoder.value(items, leaves=self.grad == _UNLINKED)

    def _bound_method(self, name: str) -> Callable[..., Any]:
        try:
            return getattr(self.subject, name)
        except AttributeError:
            raise NotFound(f"a {type(self.subject).__name__} has no method {name!r:.100}") from None
        except Exception as error:
            raise self.handler_failure(error) from None

    @property
    def records(self) -> bool:
        return self.grad == _RECORD and (self.exposed is None or self.exposed.grad)

    def pack(self, result: Any, later: bool = False) -> Outcome:
        """With `later`, the message's copies from devices may still be under way."""
        if self.draws is not None:
            self.draws.close()
        if self.stopwatch is not None:
            self.stopwatch.mark(RAN)
        if self.entry is not None:
            return self._store(self.entry, result)
        if result is None:
            return Outcome()
        if type(result) in _GENERATORS:
            raise SerializationError("the handler is a generator; call it with stream()")
        encoded = codec.encode(result, self.sending, "result", later)
        message = Message.of(encoded)
        if not self.records:
            return Outcome(message)
        outputs = encoded.differentiable(module_parameters=False)
        if encoded.refs:
            message.refs = passed = list(message.refs)
            for index, handle in enumerate(encoded.refs):
                tied = handle._token or self._cut_object_of(handle)
                if tied and not handle._by_value and (token := tied.tensor()) is not None:
                    passed[index] = passed[index]._replace(token=True)
                    outputs.append(token)
        parameters = [each if self.links(each) else None for each in encoded.module_parameters()]
        if not outputs and all(each is None for each in parameters):
            return Outcome(message)
        return Outcome(message, self._graph(outputs, b"", parameters))

    def links(self, parameter: Any) -> bool:
        """Whether the gradients of a module that is returned come back, as those of a fetched one do.

        A parameter server that hands its model out, and is then sent gradients, must not get them twice.
        """
        return parameter in mirrored

    def _cut_object_of(self, handle: Handle) -> Token | None:
        """An object that the handler put behind an `RRef` becomes a result only now."""
        entry = handle._use()
        if not sharing.any_is_marked() or not isinstance(entry, Entry) or not entry.is_given:
            return None
        entry.value, token = deposits.cut(entry.id, entry.value, self.inputs, is_result=True)
        return None if token is None else Token(entry.id, tensor=token)

    def _graph(self, outputs: list[Any], ref_id: bytes, parameters: Sequence[Any] = ()) -> Graph:
        connection, target = self.connection, self.target
        plain.watch_passes()
        # A caller of the first revision does not say how deep its call is.
        is_callback = self.depth > 0 or connection.is_client or (target is not None and target.is_given)
        return Graph(self.inputs, outputs, ref_id, parameters, is_callback=is_callback)

    def _store(self, entry: Entry, result: Any) -> Outcome:
        if self.refused:
            return Outcome(value=deposits.refuse(result, refusal(self.request.name)))
        if not self.records:
            return Outcome(value=result)
        value, token = deposits.cut(entry.id, result, self.inputs, is_result=True)
        return Outcome(NOTHING, None if token is None else self._graph([token], entry.id), value)
