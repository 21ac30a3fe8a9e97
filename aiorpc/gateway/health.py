"""`grpc.health.v1`. It needs no token, since probes cannot send one."""

from __future__ import annotations

import asyncio
from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from aiorpc.transport.grpc_setup import SERVICE

LIVENESS = "liveness"
READINESS = ("", SERVICE, "readiness")


class Health(health.aio.HealthServicer):
    def __init__(self) -> None:
        super().__init__()
        self._stopping = asyncio.Event()

    async def start(self, server: Any) -> None:
        for name in (LIVENESS, *READINESS):
            await self.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def drain(self) -> None:
        for name in READINESS:
            await self.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    def stop(self) -> None:
        """Ends the watches, which would otherwise hold up the server's stop."""
        self._stopping.set()

    async def Watch(self, request: Any, context: Any) -> None:
        writer = _WholeWrites(context)
        watch = asyncio.create_task(super().Watch(request, writer))
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([watch, stopping], return_when=asyncio.FIRST_COMPLETED)
            async with writer.lock:
                pass
        finally:
            watch.cancel()
            stopping.cancel()
            await asyncio.gather(watch, stopping, return_exceptions=True)


class _WholeWrites:
    """Lets the last status get out before its watch ends."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.lock = asyncio.Lock()

    async def write(self, response: Any) -> None:
        async with self.lock:
            await self._context.write(response)
