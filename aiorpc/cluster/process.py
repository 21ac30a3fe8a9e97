"""For processes that do nothing but serve: finding the service, and leaving cleanly."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import importlib
import inspect
import logging
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, run_on
from aiorpc.server import Server, endpoint_of
from aiorpc.serving.service import Service

logger = logging.getLogger("aiorpc")

_STRAY_SECONDS = 2.0
_UNWINDING_SECONDS = 5.0
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)

_sleepers: list[Sleeper] = []


class BadSpec(ValueError):
    pass


def load_service(spec: str, while_making: Callable[[], Any] = contextlib.nullcontext) -> Service:
    """Imports `module:attr`, looking in the current folder too, or `path/to/file.py:attr`.

    If that is a function, it is called for the service, inside the context manager `while_making()`.
    """
    module_name, colon, attribute = spec.rpartition(":")
    if not (module_name and colon and attribute):
        raise BadSpec(f"a service is named as MODULE:ATTR, such as app:service, not {spec!r}")
    folders = [os.getcwd()]
    if module_name.endswith(".py") or os.sep in module_name:
        folder, module_name = os.path.split(os.path.abspath(module_name.removesuffix(".py")))
        folders.append(folder)
    for folder in folders:
        if sys.path[:1] != [folder]:
            sys.path.insert(0, folder)
    module = importlib.import_module(module_name)
    service: Any = functools.reduce(getattr, attribute.split("."), module)
    if _is_factory(service):
        with while_making():
            service = service()
            if inspect.iscoroutine(service):  # On the loop that will serve it.
                service = run_on(loops.background(), lambda: service).wait()
        if not isinstance(service, Service):
            raise TypeError(f"{spec} returned a {type(service).__name__}, not an aiorpc.Service")
    if not isinstance(service, Service):
        raise TypeError(f"{spec} is a {type(service).__name__}, not an aiorpc.Service")
    return service


def _is_factory(candidate: Any) -> bool:
    if not (inspect.isroutine(candidate) or isinstance(candidate, functools.partial)):
        return False
    try:
        inspect.signature(candidate).bind()
    except (TypeError, ValueError):
        return False
    return True


class Sleeper:
    """Lets the main thread sleep until `future` is done or a signal has come, on whichever thread."""

    def __init__(self, future: Future[Any]) -> None:
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        _sleepers.append(
            self
        )  # Were its sockets closed, a signal would write to a file with the same number.
        add_listener(future, lambda _: self._waker.send(b"\0"))

    def sleep(self, seconds: float | None, *others: Any) -> bool:
        """Returns whether one of the `others` has become readable."""
        # If this thread took a crash that `kill` sends, the loop would go on answering while the stacks are
        # printed. Linux now picks the next oldest thread, which is the loop's unless an import started one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CRASH_SIGNALS)
        try:
            ready = multiprocessing.connection.wait([self._woken, *others], seconds)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._woken in ready:
            ready.remove(self._woken)
            self._woken.recv(4096)
        return bool(ready)


def prepare_to_exit(server: Server) -> None:
    """After the server has closed, keeps what its handlers left running from holding up the exit."""
    if endpoint_of(server).active:
        _exit_now()  # A handler that is still inside torch when the interpreter is torn down would abort it.
    if _strays():
        timer = threading.Timer(_STRAY_SECONDS, _leave_strays)
        timer.daemon = True
        timer.start()


def exit_after_cancelled_start() -> None:
    """Lifespans get a moment to unwind. One that blocks the loop may still be inside torch after that."""

    async def unwound() -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    with contextlib.suppress(TimeoutError):
        run_on(loops.background(), unwound).wait(_UNWINDING_SECONDS)
    _exit_now()


def _strays() -> list[Any]:
    """The threads and processes that Python waits for at exit."""
    running: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
    return [each for each in running if not each.daemon and each is not threading.main_thread()]


def _leave_strays() -> None:
    if strays := _strays():
        logger.warning("exiting without waiting for %s", ", ".join(each.name for each in strays))
        for process in multiprocessing.active_children():
            process.kill()
        if multiprocessing.parent_process() is None:  # A forked worker has only its parent's exit handlers.
            atexit._run_exitfuncs()
        _exit_now()


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
