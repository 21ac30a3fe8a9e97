"""`grpc.health.v1`. It needs no token, since probes cannot send one."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc

from aiorpc.transport.grpc_setup import SERVICE, grpc

LIVENESS = "liveness"
READINESS = ("", SERVICE, "readiness")

_Response = health_pb2.HealthCheckResponse


class Health(health_pb2_grpc.HealthServicer):
    """The health service. gRPC's own stops telling the watchers of a name once one of them has left."""

    def __init__(self, max_watches: int) -> None:
        self._max_watches = max_watches
        self._statuses: dict[str, Any] = {}
        self._watches: set[asyncio.Event] = set()
        self._is_stopping = False

    def start(self, server: Any, other_services: Sequence[str]) -> None:
        self._statuses = dict.fromkeys([LIVENESS, *READINESS, *other_services], _Response.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    def drain(self, *, is_alive: bool = True) -> None:
        kept = {LIVENESS: self._statuses[LIVENESS]} if is_alive else {}
        self._statuses = dict.fromkeys(self._statuses, _Response.NOT_SERVING) | kept
        self._wake()

    def stop(self) -> None:
        """Ends the watches, which would otherwise hold up the server's stop."""
        self._is_stopping = True
        self._wake()

    def _wake(self) -> None:
        for changed in self._watches:
            changed.set()

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in self._statuses:
            await context.abort(grpc.StatusCode.NOT_FOUND, "")
        return _Response(status=self._statuses[request.service])

    async def Watch(self, request: Any, context: Any) -> None:
        if len(self._watches) >= self._max_watches:
            message = f"there are too many watches (max_connections={self._max_watches})"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._watches.add(changed := asyncio.Event())
        try:
            told = None
            while True:
                changed.clear()
                if told != (status := self._statuses.get(request.service, _Response.SERVICE_UNKNOWN)):
                    await context.write(_Response(status=(told := status)))
                elif self._is_stopping:
                    return
                else:
                    await changed.wait()
        finally:
            self._watches.discard(changed)
