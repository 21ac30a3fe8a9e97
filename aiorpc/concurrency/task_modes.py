"""Gives each task its own grad mode, inference mode and autocast, which torch keeps for each thread.

A loop's task factory swaps them in and out around every step of a task. A task that is older than the factory
has no such help, so aiorpc's futures also put its modes aside while it waits for them.
"""

from __future__ import annotations

import asyncio
import dis
import functools
import inspect
import types
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from aiorpc.concurrency import modes
from aiorpc.concurrency.modes import GRAD, NO_GRAD, Modes
from aiorpc.lazy import imported, torch_private

T = TypeVar("T")


class TaskModes(NamedTuple):
    """The modes that travel with a call, and the rest of what a `with` block of torch's changes."""

    modes: Modes
    inference: bool = False
    autocast_depth: int = 0  # torch drops its cached casts of weights when this gets back to 0.

    def install(self) -> TaskModes:
        """Makes these the thread's, and returns the ones that it had."""
        previous = current()
        if previous != self and read_flags is not _read_once_imported:
            if previous.inference is not self.inference:
                torch_private.set_inference_mode(self.inference)
            if previous.autocast_depth != self.autocast_depth:
                torch_private.set_autocast_depth(self.autocast_depth)
            was_casting = bool(previous.modes.autocast or previous.autocast_depth)
            torch_private.set_modes(*self.modes, was_casting=was_casting)
        return previous


DEFAULT = TaskModes(GRAD)
DEFAULT_FLAGS: tuple[int, ...] = (True, False, 1, 0, True, False, False, False)  # See `read_mode_flags`.
_USUAL = {DEFAULT_FLAGS: DEFAULT, (False, *DEFAULT_FLAGS[1:]): TaskModes(NO_GRAD)}


def _read_once_imported() -> tuple[int, ...]:
    global read_flags
    # While another thread imports torch, asking it anything would block the loop until that is over.
    if (module := imported("torch")) is None or getattr(module.__spec__, "_initializing", False):
        return DEFAULT_FLAGS
    read_flags = torch_private.read_mode_flags
    return read_flags()


read_flags: Callable[[], tuple[int, ...]] = _read_once_imported


def current() -> TaskModes:
    flags = read_flags()
    return _USUAL.get(flags) or TaskModes(modes.current(), bool(flags[1]), flags[3])


def inherited() -> TaskModes:
    """Returns the modes for a child task: those of its creator, outside of any block."""
    own = current()
    return own._replace(autocast_depth=0) if own.autocast_depth else own


class WithModes(Coroutine[Any, Any, T]):
    """Awaits something under modes of its own, which the other tasks on the loop never see."""

    __slots__ = ("_guards", "_own", "_steps")

    def __init__(
        self, awaitable: Awaitable[T], own: Modes | TaskModes, guards: Sequence[Callable[[], Any]] = ()
    ) -> None:
        """Each step runs inside the context managers that `guards` make."""
        self._steps: Any = awaitable if isinstance(awaitable, Coroutine) else awaitable.__await__()
        self._own = own if isinstance(own, TaskModes) else DEFAULT if own is GRAD else TaskModes(own)
        self._guards = guards

    def __getattr__(self, name: str) -> Any:
        """Debuggers and a task's `repr` ask for the coroutine's name and frame."""
        return getattr(self._steps, name)

    def __await__(self) -> Any:
        return self

    __iter__ = __await__

    def send(self, value: Any = None, resume: Callable[[Any], Any] | None = None) -> Any:
        outer = DEFAULT if self._own is DEFAULT and read_flags() == DEFAULT_FLAGS else self._own.install()
        try:
            resume = resume or self._steps.send
            return (modes.guarded(self._guards, resume) if self._guards else resume)(value)
        finally:
            self._own = DEFAULT if outer is DEFAULT and read_flags() == DEFAULT_FLAGS else outer.install()
            del self, value, resume  # An error's traceback holds this frame.

    __next__ = send

    def throw(self, kind: Any, error: Any = None, traceback: Any = None) -> Any:
        try:
            return self.send(kind if error is None else error, self._steps.throw)
        finally:
            del self, kind, error, traceback

    def close(self) -> None:
        outer = self._own.install()
        try:
            self._steps.close()
        finally:
            outer.install()


class _Guest(WithModes[T]):
    """A task on somebody else's loop. What it switches for good stays so, as a notebook's cell expects."""

    __slots__ = ("_first",)

    def __init__(self, coro: Awaitable[T], own: TaskModes) -> None:
        super().__init__(coro, own)
        self._first = own

    def send(self, value: Any = None, resume: Callable[[Any], Any] | None = None) -> Any:
        try:
            return WithModes.send(self, value, resume)
        except BaseException:  # It has ended.
            if self._own != self._first:
                self._own.install()
            raise
        finally:
            del self, value, resume

    __next__ = send


class TaskFactory:
    """Starts each task with the modes of its creator, through the loop's earlier factory if it had one."""

    def __init__(self, earlier: Any, wrapper: type[WithModes[Any]]) -> None:
        self._earlier, self._wrapper = earlier, wrapper

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Future[Any]:
        if type(coro) is not WithModes and isinstance(coro, Coroutine):
            coro = self._wrapper(coro, inherited())
        if self._earlier is None:
            return asyncio.Task(coro, loop=loop, **options)
        return self._earlier(loop, coro, **options)


def adopt(loop: asyncio.AbstractEventLoop, *, is_ours: bool = False) -> None:
    """Gives modes of their own to the tasks that the loop starts from now on."""
    if type(earlier := loop.get_task_factory()) is not TaskFactory:
        loop.set_task_factory(TaskFactory(earlier, WithModes if is_ours else _Guest))


def set_aside() -> TaskModes | None:
    """Takes the modes of a task that is about to wait off the thread, and returns them.

    Returns None if the task's wrapper will do that, or if they cannot be from a block of this task's.
    """
    frame, may_be_in_block = inspect.currentframe(), False
    while frame is not None:
        if (code := frame.f_code) is WithModes.send.__code__:
            return None
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            may_be_in_block = may_be_in_block or _has_with_block(code)
        frame = frame.f_back
    return DEFAULT.install() if may_be_in_block else None


@functools.lru_cache(1024)
def _has_with_block(code: types.CodeType) -> bool:
    return any("WITH_EXCEPT" in each.opname for each in dis.get_instructions(code))
