"""One server or client: its identity, its settings, and what its connections share."""

from __future__ import annotations

import asyncio
import contextvars
import os
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc import jobs, loops
from aiorpc.autograd import randomness
from aiorpc.autograd.graph import live_graphs
from aiorpc.errors import Disconnected
from aiorpc.executor import Executor
from aiorpc.limits import Limits
from aiorpc.refs import Entry, Hold
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.message import Handle, owned
from aiorpc.transport.lanes import Traffic, check_lanes
from aiorpc.transport.link import MemoryLink
from aiorpc.v1 import exchange_pb2 as pb

REVISION = 1  # See `Identity.revision`.

_CANCEL_SECONDS = 1.0


def process_name() -> str:
    return f"{socket.gethostname()}/{os.getpid()}"


class Endpoint:
    def __init__(
        self,
        home: loops.LoopQueue,
        handle_type: type[Handle],
        *,
        allow_code: bool,
        limits: Limits | None = None,
        lanes: Iterable[str] | None = None,
        service: Catalog | None = None,
        executor: Executor | None = None,
    ) -> None:
        if limits is not None and not isinstance(limits, Limits):
            raise TypeError(f"limits is an aiorpc.Limits, not {type(limits).__name__}")
        randomness.watch_checkpoints()  # Now, since the first call may be made inside one.
        self.home = home
        self.handle_type = handle_type
        self.allow_code = bool(allow_code)
        self.limits = limits or Limits()
        self.lanes = check_lanes(lanes)
        self.service = service or Catalog()
        self.executor = executor or jobs.shared_executor()
        self.identity = pb.Identity(id=os.urandom(16), name=process_name(), revision=REVISION)
        self.traffic = Traffic()
        self.connections: set[Connection] = set()
        self.active: set[Invocation] = set()  # Unanswered, or still running after an early answer.
        self.dialers: dict[str, Dialer] = {}
        self.peers: dict[str, Any] = {}  # A client for each dialer, under the same name.
        self.profile_operators = False  # Whether callers that may not run code get operator detail.
        self.on_answered: Callable[[Invocation, int | None, float], None] | None = None  # For metrics.
        self.shares_main = self.keeps_strides = False  # See `codec.Options`.
        self.draining = False
        self.closed = False
        self._idle: asyncio.Event | None = None
        self._loopback: Connection | None = None
        self._loopback_tasks: list[asyncio.Task[None]] = []
        self._lock = threading.Lock()

    def find_peer(self, identity: pb.Identity) -> Dialer | None:
        named = self.dialers.get(identity.name)
        if named is not None and named.leads_to(identity):
            return named
        return next((dialer for dialer in self.dialers.values() if dialer.leads_to(identity)), None)

    def hold_on_own(self, entry: Entry) -> Hold:
        """Calls on this process's own values take the same path as any other, over a link in memory."""
        with self._lock:
            near = self._loopback
            is_new = near is None or near.closed
            if near is None or is_new:
                near = self._loopback = self._make_loopback()
        if is_new:
            self.home.post(contextvars.Context().run, self._run_loopback, near)
        assert near.twin is not None
        hold = near.route.new_hold(entry.id)
        near.twin.route.refs[hold.number] = entry
        return hold

    def _make_loopback(self) -> Connection:
        near, far = (
            Connection(self, is_client=is_client, label="this process", allow_code=True, lanes=("grpc",))
            for is_client in (True, False)
        )
        near.twin, far.twin = far, near
        return near

    def _run_loopback(self, near: Connection) -> None:
        assert near.twin is not None
        for connection, link in zip((near, near.twin), MemoryLink.pair(), strict=True):
            if self.closed or self.home.loop.is_closed():
                connection.close(Disconnected("the endpoint is closed"))
            else:
                self._loopback_tasks.append(self.home.start_task(connection.run(link)))

    def on_retired(self, invocation: Invocation) -> None:
        self.active.discard(invocation)
        if self._idle is not None and not self.active:
            self._idle.set()

    async def wait_until_idle(self, seconds: float | None) -> None:
        """Waits until no request is being handled, for `seconds` at most."""
        if self.active:
            if self._idle is None or self._idle.is_set():
                self._idle = asyncio.Event()
            waiting = asyncio.ensure_future(self._idle.wait())
            try:
                await asyncio.wait([waiting], timeout=seconds)
            finally:
                waiting.cancel()

    async def close(self, reason: str) -> None:
        self.closed = self.draining = True
        for invocation in list(self.active):
            invocation.abort(Disconnected(reason))
        for connection in list(self.connections):
            connection.close(Disconnected(reason))
        await asyncio.gather(*(dialer.close() for dialer in list(self.dialers.values())))
        if self._loopback_tasks:
            await asyncio.wait(self._loopback_tasks)
        await self.wait_until_idle(_CANCEL_SECONDS)

    def stats(self) -> dict[str, Any]:
        lanes = self.traffic.by_lane()
        return {
            "name": self.identity.name,
            "pid": os.getpid(),
            "draining": self.draining,
            "connections": sum(not each.is_client and each.twin is None for each in list(self.connections)),
            "calls_in_flight": len(self.active),
            "calls_queued": self.executor.queued,
            "threads": self.executor.threads,
            "rrefs": len(owned),
            "graphs": len(live_graphs),
            "bytes_received": sum(lane["bytes_received"] for lane in lanes.values()),
            "bytes_sent": sum(lane["bytes_sent"] for lane in lanes.values()),
            "lanes": lanes,
        }
