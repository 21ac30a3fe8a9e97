"""Running concurrent calls of one function as one call."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from aiorpc import trees
from aiorpc.concurrency import modes
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve
from aiorpc.concurrency.jobs import FutureJob
from aiorpc.concurrency.modes import Modes
from aiorpc.concurrency.task_modes import WithModes
from aiorpc.config import check_seconds
from aiorpc.lazy import is_tensor
from aiorpc.runtime import hooks
from aiorpc.runtime.connection import Host
from aiorpc.runtime.handlers import HandlerRequest
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb


@dataclasses.dataclass(frozen=True)
class Batch:
    """For `Service.expose(batch=)`: the function gets a list for each parameter, and returns a list.

    One batch runs at a time, and the calls that arrive meanwhile make up the next.

    A parameter that a caller leaves out has its default in the list. Callers that differ in autocast go in
    separate batches. The batch is cancelled once all its callers have left, and has the latest of their
    deadlines. A bound method does not wait for its object's other calls. The function must not wait for a
    call to itself.
    """

    max_size: int = 32
    """The most calls in one batch."""
    max_wait: float = 0.0
    """Seconds that a call waits for its batch to fill, even if the function is idle."""

    def __post_init__(self) -> None:
        if type(self.max_size) is not int:
            raise TypeError(f"Batch.max_size must be an int: {self.max_size!r}")
        if self.max_size < 1:
            raise ValueError(f"Batch.max_size must be positive: {self.max_size!r}")
        if check_seconds("Batch.max_wait", self.max_wait) is None:
            raise ValueError(f"Batch.max_wait must be a finite number of seconds: {self.max_wait!r}")


class Batched:
    """What a worker runs in place of a batched function: it takes one caller's arguments."""

    def __init__(self, name: str, function: Callable[..., Any], batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise TypeError(f"batch= takes an aiorpc.Batch, not {type(batch).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(f"{name!r} is a generator, which cannot be batched")
        self.name = name
        self.function = function
        self.batch = batch
        self.__signature__ = _callers_signature(name, function)
        self.__doc__ = function.__doc__
        # Servers that share a service have their own loops and threads.
        self._queues: weakref.WeakKeyDictionary[Host, _Queue] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return Batched, (self.name, self.function, self.batch)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        request = current_request.get()
        assert isinstance(request, HandlerRequest)
        endpoint = request.connection.endpoint
        if endpoint not in self._queues:
            self._queues[endpoint] = _Queue()
        return await self._queues[endpoint].add(_Caller(request, bound.arguments), self)

    def bind(self, callers: Sequence[_Caller]) -> Callable[[], Any]:
        columns = {name: [each.arguments[name] for each in callers] for name in callers[0].arguments}
        bound = inspect.BoundArguments(self.__signature__, columns)
        return functools.partial(self.function, *bound.args, **bound.kwargs)

    def split(self, results: Any, size: int) -> Sequence[Any]:
        if (is_tensor(results) or isinstance(results, np.ndarray)) and results.ndim:
            results = list(results)
        if not isinstance(results, list | tuple):
            raise TypeError(
                f"{self.name!r} is batched, so it must return a list with a result for each call, "
                f"not a {type(results).__name__}"
            )
        if len(results) != size:
            raise ValueError(f"{self.name!r} returned {len(results)} results for a batch of {size} calls")
        return results


class _Caller:
    __slots__ = ("arguments", "arrived", "future", "is_replay", "modes", "request")

    def __init__(self, request: HandlerRequest, arguments: dict[str, Any]) -> None:
        self.request = request
        self.arguments = arguments
        self.modes = modes.current()
        self.is_replay = request.scope.HasField("replay_draws")
        self.arrived = time.monotonic()
        self.future: Future[Any] = Future()
        ignore_failure(self.future)


class _Queue:
    """The calls that wait for one function on one worker. The limits on calls in flight bound it."""

    def __init__(self) -> None:
        self._waiting: dict[Future[Any], _Caller] = {}
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    def add(self, caller: _Caller, batched: Batched) -> Future[Any]:
        caller.request.ran = False  # Until a batch takes it, it can safely be retried elsewhere.
        self._waiting[caller.future] = caller
        add_listener(caller.future, self._remove)
        if len(self._waiting) >= batched.batch.max_size:
            self._changed.set()
        if self._task is None:
            loop = caller.request.connection.loop
            self._task = contextvars.Context().run(loop.start_task, self._serve(batched))
        return caller.future

    def _remove(self, future: Future[Any]) -> None:
        if self._waiting.pop(future, None) is not None and not self._waiting:
            self._changed.set()

    async def _serve(self, batched: Batched) -> None:
        try:
            while self._waiting:
                await self._fill(batched.batch)
                if callers := self._take(batched.batch.max_size):
                    await _BatchRequest(callers).execute(batched)
                del callers
                # The callers take their snapshots first: the next batch may reuse the results' memory.
                await asyncio.sleep(0)
        finally:
            self._task = None

    async def _fill(self, batch: Batch) -> None:
        while 0 < len(self._waiting) < batch.max_size:
            left = next(iter(self._waiting.values())).arrived + batch.max_wait - time.monotonic()
            if left <= 0:
                return
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(left, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def _take(self, size: int) -> list[_Caller]:
        """The oldest call, and the next ones that ask for the same autocast."""
        wanted = (each for each in self._waiting.values() if each.request.aborted is None)
        first = next(wanted, None)
        if first is None:
            return []
        alike = (each for each in wanted if (each.modes, each.is_replay) == (first.modes, first.is_replay))
        callers = [first, *itertools.islice(alike, size - 1)]
        for caller in callers:
            del self._waiting[caller.future]
            caller.request.ran = True
        return callers


class _BatchRequest(IncomingRequest):
    """One batch, as `current()` and nested calls see it: it is wanted as long as any of its callers waits."""

    runs_code = True

    def __init__(self, callers: list[_Caller]) -> None:
        connection = callers[0].request.connection
        # The first batch had other members, so its random numbers cannot be had again: the log is empty.
        fields = pb.Request(scope={"replay_draws": 0} if callers[0].is_replay else None)
        super().__init__(connection, pb.Envelope(), fields)
        deadlines = [each.request.deadline for each in callers if each.request.deadline is not None]
        self.deadline = max(deadlines) if len(deadlines) == len(callers) else None
        self.depth = max(each.request.depth for each in callers)
        self.members = [each.request for each in callers]
        self._callers = callers
        self._left = 0
        self._work: asyncio.Task[None] | None = None
        for caller in callers:
            add_listener(caller.future, self._on_caller_done)

    @property
    def metadata(self) -> Mapping[str, str]:
        first, *others = (each.metadata for each in self.members)
        shared = {
            key: value for key, value in first.items() if all(each.get(key) == value for each in others)
        }
        return MappingProxyType(shared)

    @property
    def caller(self) -> str | None:
        callers = {each.caller for each in self.members}
        return callers.pop() if len(callers) == 1 else None

    @property
    def request_id(self) -> str:
        return self.members[0].request_id

    @property
    def function(self) -> str | None:
        return self.members[0].function

    async def execute(self, batched: Batched) -> None:
        self._work = self.connection.loop.start_task(self._answer(batched))
        await asyncio.wait([self._work])
        self.replied = True
        self._callers, self._work = [], None

    async def _answer(self, batched: Batched) -> None:
        current_request.set(self)
        for attach in hooks.on_scope + hooks.on_request:
            attach(self)
        for hook in self.hooks:
            hook.on_start(self, ())
        try:
            results = batched.split(await self._call(batched), len(self._callers))
        except BaseException as error:
            results = [error] * len(self._callers)
        self.replied = True
        for hook in self.hooks:
            hook.close()
        for caller, result in zip(self._callers, results, strict=True):
            if isinstance(result, BaseException):
                reject(caller.future, result)
            elif caller.request.guard is not None and caller.request.guard.has_middleware:
                resolve(caller.future, _copied(result))  # It may hold that until the next batch has run.
            else:
                resolve(caller.future, result)
        del results, result, caller  # An error's traceback holds this frame.

    async def _call(self, batched: Batched) -> Any:
        work, inherited = batched.bind(self._callers), self._callers[0].modes
        guards = self.step_guards()
        if inspect.iscoroutinefunction(batched.function):
            return await WithModes(work(), inherited, guards)
        self.busy = True  # A thread cannot be interrupted, and the next batch must not overlap it.
        result = await self._on_thread(lambda: self.take_step(work), inherited)
        self.busy = False
        return await WithModes(result, inherited, guards) if inspect.isawaitable(result) else result

    def _on_thread(self, work: Callable[[], Any], inherited: Modes) -> Future[Any]:
        def run() -> Any:
            if self.aborted is not None:
                raise asyncio.CancelledError
            inherited.impose()
            return work()

        job = FutureJob(functools.partial(contextvars.copy_context().run, run))
        self.connection.endpoint.executor.submit(job)
        return job.future

    def _on_caller_done(self, _: Future[Any]) -> None:
        self._left += 1
        if self._left == len(self._callers) and not self.replied:
            self.abort(self._callers[-1].request.aborted or asyncio.CancelledError())

    def interrupt(self) -> None:
        if self._work is not None and not self.busy:
            self._work.cancel()

    def fail(self, error: BaseException) -> None:
        """Does nothing, as all the callers have gone."""


def _copied(value: Any) -> Any:
    """Copies a result, since the function may reuse its containers and buffers for the next batch."""

    def copy_of(leaf: Any) -> Any:
        return (
            leaf.clone()
            if is_tensor(leaf)
            else leaf.copy()
            if type(leaf) in (np.ndarray, set, bytearray)
            else leaf
        )

    return trees.replace(value, copy_of, copy_all=True)


def _callers_signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in fixed]
    if not parameters or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        raise ValueError(f"{name!r} is batched, so it needs named parameters, without *args or **kwargs")
    # The annotations describe a batch, and would mislead a caller.
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
