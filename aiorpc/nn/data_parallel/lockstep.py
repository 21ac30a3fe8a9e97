"""Calls that go to all the replicas of a group, in one order, and that end together if one of them fails."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiorpc import autograd
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, failed, ignore_failure, loop_of, run_on
from aiorpc.errors import Disconnected, RefLost
from aiorpc.lowlevel import loop_of_ref
from aiorpc.nn.data_parallel import replica
from aiorpc.order import fence, operations
from aiorpc.rref import RRef

T = TypeVar("T")

_CAUSE_SECONDS = 2.0
_POLL_SECONDS = 1.0
# Longer than a connection takes by default to notice a silent peer.
_ABORT_SECONDS = 10.0


class Lockstep:
    def __init__(self, names: list[str], replicas: list[RRef[Any]], modules: list[RRef[Any]]) -> None:
        self.names = names
        self.replicas = [ref.with_options(grad=False) for ref in replicas]
        self._modules = [ref.with_options(grad=False) for ref in modules]
        self.loop = loop_of_ref(replicas[0])
        self.extent = operations.Extent(modules)
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._generation = 1
        self._loss: str | None = None

    def perform(
        self,
        task: str,
        arguments: Sequence[Sequence[Any]],
        finish: Callable[[list[Any]], T],
        kind: operations.Kind | None = None,
    ) -> Future[T]:
        """Starts a method of every `Replica`, each with its arguments. `finish` gets their results.

        With a `kind`, it is an operation in program order.
        """
        if kind is not None:
            return fence.start(
                kind, self.extent, lambda: self.perform(task, arguments, finish), lock=self._lock
            )
        if self._loss is not None:
            return failed(Disconnected(self._loss))
        # Collectives pair up by their order, so calls from two threads must not interleave.
        with self._lock:
            generation, number = self._generation, next(self._numbers)
            calls = [
                module.call(replica.perform, ref, generation, number, task, args)
                for module, ref, args in zip(self._modules, self.replicas, arguments, strict=True)
            ]

        async def supervise() -> T:
            failure = await self._wait(calls, number)
            if failure is None:
                return finish([call.value()[0] for call in calls])
            try:
                raise await self._abort(calls, generation, failure)
            finally:
                # The traceback holds this frame, and a cycle would keep the replicas in memory.
                del failure
                calls.clear()

        def on_end(future: Future[T]) -> None:
            # At once, and not in the task, so that the caller's next call belongs to the next generation.
            if future.cancelled():
                fence.run_after((), lambda: self._break_up(calls, generation))

        future = run_on(connection_loop(calls[0]), supervise)
        add_listener(future, on_end)
        return future

    async def _wait(self, calls: list[Future[Any]], number: int) -> BaseException | None:
        """Returns as soon as there is a failure."""
        pending: set[Any] = set(calls)
        failure = None
        while pending and failure is None:
            done, pending = await asyncio.wait(pending, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
            if pending and any(map(_was_stopped, done)):
                await asyncio.wait(pending, timeout=_CAUSE_SECONDS)
            failure = first_failure(calls, self.names)
            if failure is None and not done:
                failure = await self._find_stranded(calls, number)
        return failure

    async def _find_stranded(self, calls: list[Future[Any]], number: int) -> RuntimeError | None:
        """A replica that has started more collectives than one that has returned will wait for ever."""
        returned = [rank for rank, call in enumerate(calls) if call.done() and call.exception() is None]
        if not returned:
            return None
        fewest, gone = min((calls[rank].value()[1], rank) for rank in returned)
        asked = [ref.call("is_stranded", number, fewest) for ref in self.replicas]
        for rank, answer in enumerate(await asyncio.gather(*asked, return_exceptions=True)):
            if answer is True:
                return RuntimeError(
                    f"replica {gone} on {self.names[gone]} has returned, while replica {rank} on "
                    f"{self.names[rank]} waits for it in a collective. All replicas must run the same number "
                    "of steps, through the same synchronized layers."
                )
        return None

    def _break_up(self, calls: list[Future[Any]], generation: int) -> list[Future[None]]:
        with self._lock:
            self._generation = max(self._generation, generation + 1)
        aborts = [ref.with_options(timeout=_ABORT_SECONDS).call("abort", generation) for ref in self.replicas]
        for future in (*calls, *aborts):
            ignore_failure(future)
        for call in calls:
            call.cancel()
        return aborts

    async def _abort(self, calls: list[Future[Any]], generation: int, first: BaseException) -> BaseException:
        """Returns the error to report. The others notice a death too, and may say so before we see it."""
        aborts = self._break_up(calls, generation)
        for rank, error in enumerate(await asyncio.gather(*aborts, return_exceptions=True)):
            if isinstance(error, Disconnected | RefLost):
                self._loss = f"replica {rank} on {self.names[rank]} is lost: {error}"
                return Disconnected(self._loss, maybe_ran=True)
        return first


def _was_stopped(call: Any) -> bool:
    """A replica whose pass fails stops the others', and their replies may overtake its own."""
    return call.done() and str(call.exception()) == autograd.STOPPED


def first_failure(calls: Sequence[Future[Any]], names: list[str]) -> BaseException | None:
    """Among the calls that are done. The error keeps its type, and its message gains the replica."""
    for rank, call in sorted(enumerate(calls), key=lambda pair: _was_stopped(pair[1])):
        if call.done() and (error := call.exception()) is not None:
            if len(error.args) <= 1 and all(isinstance(each, str) for each in error.args):
                error.args = (": ".join([f"replica {rank} on {names[rank]}", *error.args]),)
            return error
    return None


def connection_loop(call: Future[Any]) -> loops.Loop:
    """The connection's loop. The caller's own may be about to block on the result."""
    return loop_of(call) or loops.nearest()
