"""Blocking work as futures, and the threads of a process that has no server to run it on."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.future import Future, reject, resolve
from aiorpc.concurrency.modes import GRAD
from aiorpc.config import DEFAULT_THREADS
from aiorpc.errors import Overloaded
from aiorpc.limits import Limits
from aiorpc.utils.forking import on_fork

T = TypeVar("T")


class FutureJob(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self.future: Future[T] = Future()

    def run(self) -> None:
        work, self._work = self._work, None
        if work is None or self.future.done():
            return
        try:
            result = work()
        except BaseException as error:
            reject(self.future, error)
        else:
            del work  # Whoever sees the result must find the inputs let go of.
            resolve(self.future, result)
        finally:
            del self

    def refuse(self, error: Overloaded) -> None:
        reject(self.future, error)


_executors: dict[str, Executor] = {}


def shared_executor(name: str = "aiorpc-local") -> Executor:
    executor = _executors.get(name)
    return executor or _executors.setdefault(name, Executor(DEFAULT_THREADS, Limits().max_threads, name))


def off_the_loop(work: Callable[[], T]) -> Future[T]:
    """For the runtime's own slow work. It has its own threads, since handlers may be waiting for it."""
    return in_thread(work, "aiorpc-codec")


def in_thread(work: Callable[[], T], executor: str = "aiorpc-local") -> Future[T]:
    """Runs `work` on a shared thread, with the caller's context variables and torch's default modes."""
    job = FutureJob(functools.partial(contextvars.copy_context().run, _in_default_modes, work))
    future = job.future
    shared_executor(executor).submit(job)
    return future


def _in_default_modes(work: Callable[[], T]) -> T:
    GRAD.impose()
    return work()


on_fork(after_in_child=_executors.clear)
