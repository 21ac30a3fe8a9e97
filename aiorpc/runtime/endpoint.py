"""One server or client: its identity, its settings, and what its connections share."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import itertools
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from aiorpc.concurrency import jobs, loops
from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.future import Future
from aiorpc.config import LANES, Shared, check_lanes
from aiorpc.errors import Disconnected
from aiorpc.limits import Limits
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.protocol.releases import REVISION
from aiorpc.runtime import devices, hooks, mail, operations
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.gates import Gate
from aiorpc.runtime.generators import StreamRequest
from aiorpc.runtime.handlers import HandlerRequest
from aiorpc.runtime.handles import Ref
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.relay import Relaying, is_relayed
from aiorpc.transport.interfaces import Meter
from aiorpc.transport.stream_transport import MemoryStream
from aiorpc.v1 import exchange_pb2 as pb

_CANCEL_SECONDS = 1.0

_MAKING_A_REF: dict[int, type[IncomingRequest]] = {
    pb.OPERATION_UNSPECIFIED: HandlerRequest,
    pb.OPERATION_LOOKUP: operations.Lookup,
    pb.OPERATION_ACQUIRE: operations.Acquisition,
}
_OPERATIONS: dict[int, type[IncomingRequest]] = {
    **_MAKING_A_REF,
    pb.OPERATION_STREAM: StreamRequest,
    pb.OPERATION_FETCH: operations.Fetching,
    pb.OPERATION_CONFIRM: operations.Confirmation,
    pb.OPERATION_AWAIT: operations.Awaiting,
    pb.OPERATION_STATS: operations.Report,
    pb.OPERATION_DESCRIBE: operations.Report,
    pb.OPERATION_POST: mail.Delivering,
}
_NEVER_RELAYED = (
    *(pb.OPERATION_LOOKUP, pb.OPERATION_ACQUIRE),
    *(pb.OPERATION_STATS, pb.OPERATION_DESCRIBE, pb.OPERATION_INSPECT),
)


def process_name() -> str:
    return f"{socket.gethostname()}/{os.getpid()}"


class Endpoint:
    def __init__(
        self,
        loop: loops.Loop,
        ref_type: type[Ref],
        options: Shared,
        *,
        service: Catalog | None = None,
        executor: Executor | None = None,
    ) -> None:
        hooks.load()
        self.loop = loop
        self.ref_type = ref_type
        self.options = options
        self.allow_code = bool(options.allow_code)
        self.limits = options.limits or Limits()
        self.lanes = check_lanes(options.lanes)
        self.service = service or Catalog()
        self.executor = executor or jobs.shared_executor()
        self.identity = pb.Identity(id=os.urandom(16), name=process_name(), revision=REVISION)
        self.meters = {lane: Meter() for lane in LANES}
        self.connections: set[Connection] = set()
        self.active: set[Any] = set()  # Unanswered, or still running after an early answer.
        self.dialers: dict[str, Dialer] = {}
        self.peers: dict[str, Any] = {}  # A client for each dialer, under the same name.
        self.profile_operators = False  # Whether callers that may not run code get operator detail.
        self.on_answered: list[Callable[[Any, int | None, float], None]] = []  # For metrics and logs.
        self.tracebacks = True  # Whether callers get them.
        self.gates: dict[int, Gate] = {}  # By the id of what is exposed.
        self.shares_main = self.keeps_strides = False  # See `codec.Options`.
        self.device_choice: devices.Choice | None = None
        self.on_broken_device: Callable[[str], None] | None = None
        self.draining = False
        self.refusal = "is shutting down"  # What callers are told while it drains.
        self.closed = False
        self.idle_watchers: list[Future[None]] = []
        self._loopback: Connection | None = None
        self._loopback_tasks: list[asyncio.Task[None]] = []
        self._lock = threading.Lock()

    def accept(self, connection: Connection, envelope: pb.Envelope, request: pb.Request) -> IncomingRequest:
        operation = request.operation
        if request.target and operation not in _NEVER_RELAYED and is_relayed(connection, request):
            kind: Any = Relaying
        elif request.hold:
            kind = _MAKING_A_REF.get(operation, operations.Unknown)
        else:
            kind = _OPERATIONS.get(operation) or hooks.operations.get(operation, operations.Unknown)
        return kind(connection, envelope, request)

    def add_bundle(self, connection: Connection, envelope: pb.Envelope) -> None:
        if connection.allow_code:
            if connection.code_cache is None:
                connection.code_cache = hooks.make_code_cache(connection, envelope.lesson.sender)
            connection.code_cache.add(envelope)
        else:  # The request that follows is refused.
            IncomingMessage(connection, envelope).abandon()

    def connection_to(self, owner: pb.Identity) -> Callable[[], Connection] | None:
        for dialer in itertools.chain([self.dialers.get(owner.name)], self.dialers.values()):
            if dialer is not None and dialer.leads_to(owner):
                return dialer.connection
        return None

    def ref_to_own(self, value: OwnedValue) -> RemoteRef:
        """Calls on this process's own values take the same path as any other, over a stream in memory."""
        with self._lock:
            near = self._loopback
            is_new = near is None or near.closed
            if near is None or is_new:
                near = self._loopback = self._make_loopback()
        if is_new:
            self.loop.post(contextvars.Context().run, self._run_loopback, near)
        assert near.twin is not None
        ref = near.refs.new_ref(value.id)
        near.twin.refs.values[ref.number] = value
        return ref

    def _make_loopback(self) -> Connection:
        near, far = (
            Connection(self, is_client=is_client, label="this process", allow_code=True, lanes=("grpc",))
            for is_client in (True, False)
        )
        near.twin, far.twin = far, near
        return near

    def _run_loopback(self, near: Connection) -> None:
        assert near.twin is not None
        for connection, stream in zip((near, near.twin), MemoryStream.pair(), strict=True):
            if self.closed or self.loop.raw.is_closed():
                connection.close(Disconnected("the endpoint is closed"))
            else:
                self._loopback_tasks.append(self.loop.start_task(connection.run(stream)))

    async def wait_until_idle(self, seconds: float | None) -> None:
        """Waits until no request is being handled, for `seconds` at most."""
        if self.active:
            self.idle_watchers.append(idle := Future[None]())
            await asyncio.wait([idle], timeout=seconds)  # type: ignore[type-var]

    async def close(self, reason: str) -> None:
        await hooks.prepare_to_close(list(self.connections))
        self.closed = self.draining = True
        for request in list(self.active):
            request.abort(Disconnected(reason))
        for connection in list(self.connections):
            connection.close(Disconnected(reason))
        await asyncio.gather(*(dialer.close() for dialer in list(self.dialers.values())))
        if self._loopback_tasks:
            await asyncio.wait(self._loopback_tasks)
        await self.wait_until_idle(_CANCEL_SECONDS)
        if not self.active:
            # A tensor that the service has kept may lead here, along edges that the collector cannot see.
            self.service = Catalog()

    def stats(self) -> dict[str, Any]:
        lanes = {lane: dataclasses.asdict(meter) for lane, meter in self.meters.items()}
        return {
            "name": self.identity.name,
            "pid": os.getpid(),
            "draining": self.draining,
            "connections": sum(
                not each.is_client and each.twin is None and not each.link.switchboard.is_cut
                for each in list(self.connections)
            ),
            "calls_in_flight": len(self.active),
            "calls_queued": self.executor.queued,
            "threads": self.executor.threads,
            "rrefs": len(owned),
            **{name: count() for name, count in hooks.counters.items()},
            "bytes_received": sum(lane["bytes_received"] for lane in lanes.values()),
            "bytes_sent": sum(lane["bytes_sent"] for lane in lanes.values()),
            "lanes": lanes,
        }
