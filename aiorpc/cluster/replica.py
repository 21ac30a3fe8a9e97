"""One connection of a pool, and the effort to keep it open."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from aiorpc.concurrency.future import (
    Future,
    add_listener,
    end_of,
    has_failed,
    reject,
    remove_listener,
    resolve,
)
from aiorpc.errors import Disconnected, RpcError
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import Dialer

logger = logging.getLogger("aiorpc")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_FORGIVEN_FAILURES = 2
_SHUNNED_SECONDS = 1.0


class Replica:
    """One address of a pool. Its state changes on the loop. Any thread may read it, and add to `calls`."""

    def __init__(self, dialer: Dialer, on_change: Callable[[], None], *, is_borrowed: bool) -> None:
        """A borrowed dialer is a client's, and stays open."""
        self.is_borrowed = is_borrowed
        self.address = dialer.address
        self.connection: Connection | None = None  # The last one that opened.
        self.error: RpcError | None = None  # Why there is none now.
        self.calls: set[Future[Any]] = set()
        self.last_turn = -1
        self._failures, self._failed_at = 0, -math.inf  # Since the function that failed last has worked.
        self._failing: str | None = None
        self._dialer = dialer
        self._dialling: Connection | None = None
        self._is_retiring = False
        self._emptied: Future[None] = Future()
        self._on_change = on_change
        self._listeners: dict[Future[Any], Callable[[Any], None]] = {}
        self._dialled = self._failed_dial = -math.inf  # When the latest dial, and the last bad one, began.
        self._wanted = -math.inf
        self._pause = _FIRST_PAUSE
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_connected(self) -> bool:
        connection = self.connection
        is_restarting = connection is not None and connection.is_superseded and connection.fate is not None
        return connection is not None and not connection.closed and not is_restarting

    @property
    def is_live(self) -> bool:
        connection = self.connection
        return connection is not None and not (
            connection.closed or connection.peer_is_draining or connection.is_superseded
        )

    @property
    def load(self) -> int:
        """A replica that fails at once has no calls in flight, so its latest failures count as some."""
        is_failing = (
            self._failures > _FORGIVEN_FAILURES and time.monotonic() - self._failed_at < _SHUNNED_SECONDS
        )
        return len(self.calls) + (self._failures if is_failing else 0)

    def note_outcome(self, call: Future[Any], name: str | None) -> None:
        """A cheap function that works says nothing of another."""
        if not has_failed(call):
            self._failures *= name != self._failing
        elif not call.cancelled():
            self._failures, self._failed_at, self._failing = self._failures + 1, time.monotonic(), name

    def is_known_since(self, moment: float) -> bool:
        """Whether what is known of it is no older than `moment`."""
        return self.is_connected or self._failed_dial >= moment

    def hurry(self) -> None:
        """Cuts the pause before the next dial short, because something waits for a replica."""
        self._wanted = time.monotonic()
        if self._timer is not None and self._pause > _FIRST_PAUSE:
            self._pause = _FIRST_PAUSE
            self.dial()

    def dial(self) -> Future[None]:
        """Returns the end of the attempt."""
        self.stop()
        self._dialled = time.monotonic()
        connection, loop = self._dialer.connection(), self._dialer.endpoint.loop
        self._dialling = connection
        add_listener(connection.opened, lambda _: loop.post_later(self._on_greeting, connection))
        return end_of(connection.opened)

    async def retire(self) -> None:
        """Closes it once its calls are over. It must no longer be offered new ones."""
        self._is_retiring = True
        self._stop_listening()
        self.stop()
        while self.calls:
            self._emptied = Future()
            if self.calls:  # Looked at again, since the last may have ended on another thread.
                await self._emptied
        if not self.is_borrowed:
            await self._dialer.close()

    def abandon(self, reason: str) -> None:
        """Stops using the replica and fails its calls, because the pool is closing."""
        self._is_retiring = True
        self._stop_listening()
        self.stop()
        for call in list(self.calls) if self.is_borrowed else ():
            reject(call, Disconnected(reason, maybe_ran=True))

    def forget(self, call: Future[Any]) -> None:
        """Stops counting a call that has ended or gone elsewhere. Any thread may call it."""
        self.calls.discard(call)
        if self._is_retiring and not self.calls:
            resolve(self._emptied)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_greeting(self, connection: Connection) -> None:
        if has_failed(connection.opened):
            self._failed_dial = self._dialled
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._on_loss(connection)
            return
        self.connection, self.error, self._pause = connection, None, _FIRST_PAUSE
        self._stop_listening()
        if not self._is_retiring:
            self._listeners = {
                connection.ended: lambda _: connection.loop.post_later(self._on_loss, connection),
                connection.peer_drains: lambda _: connection.loop.post_later(self._on_drain, connection),
            }
        for future, listener in self._listeners.items():
            add_listener(future, listener)
        self._on_change()

    def _stop_listening(self) -> None:
        """A borrowed connection outlives the pool, and must not keep it alive."""
        while self._listeners:
            remove_listener(*self._listeners.popitem())

    def _on_drain(self, connection: Connection) -> None:
        if connection.is_superseded and not self._is_retiring:
            self.dial()

    def _on_loss(self, connection: Connection) -> None:
        endpoint, reason = self._dialer.endpoint, connection.reason
        if self._is_retiring or connection is not self._dialling:
            return
        if type(reason) is not type(self.error):
            # Replicas come and go, but one that refuses the pool needs somebody's attention.
            level = logging.INFO if isinstance(reason, Disconnected) else logging.WARNING
            logger.log(level, "replica %s is out of the pool: %s", self.address, reason)
        self.error = reason
        if self._wanted > self._dialled:
            self._pause = _FIRST_PAUSE
        self._timer = endpoint.loop.call_later(self._pause, self.dial)
        self._on_change()
