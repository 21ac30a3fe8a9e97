"""Keeps one spawned worker running. Each of its processes has the same address, so nobody has to be told."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import socket
import sys
import threading
from collections.abc import Iterator

from aiorpc.cluster import child
from aiorpc.cluster.launch import Launcher, Process, Role
from aiorpc.concurrency.future import Future, add_listener, end_of, reject, resolve
from aiorpc.concurrency.loops import Loop
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, without_frames
from aiorpc.runtime.dialer import Dialer
from aiorpc.scripting.sending import give_up_state

logger = logging.getLogger("aiorpc")

_RESTART_PATIENCE = child.GRACE + 3


class Supervisor:
    """Watches one worker's process, and replaces it. Any thread may use it, apart from its coroutines."""

    dialer: Dialer

    def __init__(self, loop: Loop, launcher: Launcher, role: Role, process: Process, restarts: int) -> None:
        self.process = process
        self._loop, self._launcher, self._role = loop, launcher, role
        self._restarts_left = restarts
        self._peers: dict[str, str] = {}
        self._lock = threading.Lock()
        self._outcome = self._next_outcome()  # Of the latest start: None, or why there is no process.
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def _next_outcome(self) -> Future[BaseException | None]:
        return Future(self._loop)

    def watch(self) -> None:
        self.process.watch(self._on_exit)

    async def introduce(self, peers: dict[str, str]) -> None:
        self._peers = peers
        self._role.options["listen"] = peers[self.process.name]
        await self.process.introduce(peers)
        resolve(self._outcome)

    async def running(self) -> Future[str]:
        """Waits while a process is starting. Returns its fate."""
        outcome = self._outcome
        await end_of(outcome)
        if (error := outcome.value()) is not None:
            raise Disconnected(str(error))
        return self.process.fate

    def restart(self) -> Future[None]:
        restarted: Future[None] = Future(self._loop)
        with self._lock:
            if self._closed:
                reject(restarted, Disconnected("the workers are closed"))
            elif self._outcome.done():  # Otherwise a new process is on its way.
                self._begin_replacing(attempts=1)
            give_up_state(self.dialer.endpoint, self.dialer.address)
            outcome = self._outcome
        add_listener(
            outcome, lambda done: reject(restarted, error) if (error := done.value()) else resolve(restarted)
        )
        return restarted

    def _on_exit(self, process: Process, fate: str) -> None:
        with self._lock:
            if self._closed or process is not self.process or not self._outcome.done():
                return
            if self._restarts_left:
                logger.warning("%s; starting it again", fate)
                self._begin_replacing(attempts=0)
            elif self._outcome.value() is None:
                resolve(outcome := self._next_outcome(), Disconnected(fate))
                self._outcome = outcome
                self.dialer.start_afresh()

    def _begin_replacing(self, attempts: int) -> None:
        """Starts replacing the process. The first `attempts` are free, and further ones use up restarts."""
        self._outcome = self._next_outcome()
        self.dialer.start_afresh()
        self._loop.post_later(self._start_task, self._outcome, attempts)

    def _start_task(self, outcome: Future[BaseException | None], attempts: int) -> None:
        if not self._closed and not self._loop.raw.is_closed():
            self._task = contextvars.Context().run(self._loop.start_task, self._replace(outcome, attempts))

    async def _replace(self, outcome: Future[BaseException | None], attempts: int) -> None:
        while True:
            self._restarts_left -= not attempts
            try:
                await self._start_successor()
            except Exception as error:
                self.process.dismiss()
                if attempts or not self._restarts_left:
                    resolve(outcome, without_frames(error))
                    return
            else:
                resolve(outcome)
                if self.process.fate.done():  # It has died in between.
                    self._on_exit(self.process, self.process.fate.value())
                return

    async def _start_successor(self) -> None:
        self.process.dismiss()
        await self.process.ended(_RESTART_PATIENCE)
        with _holding_port(Address.parse(self._role.options["listen"])):
            self.process = Process.start(self._launcher, self._role)
            self.watch()
            await self.process.receive()
        await self.process.introduce(self._peers)

    async def close(self) -> None:
        with self._lock:
            self._closed = True
        resolve(self._outcome, Disconnected("the workers are closed"))
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def end_process(self) -> None:
        self.process.dismiss()
        is_silent = hasattr(self, "dialer") and self.dialer.has_lost(self.process.fate)
        await self.process.ended(is_silent=is_silent)


@contextlib.contextmanager
def _holding_port(address: Address) -> Iterator[None]:
    """Reserves a port, which the kernel could otherwise hand to any socket that asks for a free one."""
    with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as holder:
        if address.port and sys.platform == "linux":  # Elsewhere, it would keep the worker out too.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):  # The worker says so, if it cannot have the port either.
                holder.bind((address.host, address.port))
        yield
