"""The `Call` and `Stream` methods.

The gateway is one more client of its worker, over a stream in memory. So its calls meet the same policy,
limits, batches and actors as any other, and neither side of that stream allows code.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from aiorpc.config import Shared, check_seconds
from aiorpc.errors import Disconnected, Overloaded, SerializationError
from aiorpc.gateway import statuses, values
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import CallOptions
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.transport import grpc_server
from aiorpc.transport.grpc_setup import grpc
from aiorpc.transport.streams import MemoryStream

C = TypeVar("C", bound=Call)

_LANES = ("grpc",)


class Gateway:
    def __init__(self, worker: Endpoint, token: str | None) -> None:
        self.in_flight = 0
        self.idle = asyncio.Event()
        self._bytes_in_flight = 0
        self._worker = worker
        self._token = token
        self._client = Endpoint(
            worker.loop, worker.ref_type, Shared(token="", limits=worker.limits, lanes=_LANES)
        )
        self._latest: Connection | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def methods(self) -> dict[str, Any]:
        """To gRPC the one request is a stream, so that it is not read before the token has been checked."""
        return {
            "Call": grpc.stream_unary_rpc_method_handler(self._call),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    async def close(self) -> None:
        """Comes after the worker's own close, which has answered every call and said goodbye."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self._client.close(f"worker {self._worker.identity.name} has shut down")
        await asyncio.gather(*self._tasks)

    async def _call(self, _requests: object, context: Any) -> bytes:
        async with self._admitted(context) as request:
            result = await _start(Call(self._connection(), {}), request, context).future
            return values.response(result, tensors_as_numbers=request.tensors_as_numbers)

    async def _stream(self, _requests: object, context: Any) -> None:
        async with self._admitted(context) as request:
            items: Stream[Any] = Stream(_start(StreamCall(self._connection(), {}), request, context))
            stream = grpc_server.ServerStream(context)
            with items:
                async for item in items:
                    await stream.write(values.response(item, tensors_as_numbers=request.tensors_as_numbers))

    @contextlib.asynccontextmanager
    async def _admitted(self, context: Any) -> AsyncIterator[values.Request]:
        """Reads the request, counts it against the limits, and turns an error into a status."""
        await grpc_server.authenticate(context, self._token)
        limits, size = self._worker.limits, 0
        self.in_flight += 1
        self.idle.clear()
        try:
            self._refuse_if_draining()
            if self.in_flight > limits.max_calls_in_flight:
                raise Overloaded(f"too many calls (max_calls_in_flight={limits.max_calls_in_flight})")
            data = await context.read()
            if data is grpc.aio.EOF:
                raise SerializationError("the call has no request")
            size = len(data)
            self._bytes_in_flight += size
            if self._bytes_in_flight > max(limits.max_buffered_bytes, size):
                raise Overloaded(f"too many bytes in flight (max_buffered_bytes={limits.max_buffered_bytes})")
            self._refuse_if_draining()
            request = values.Request(data)
            del data
            yield request
        except Exception as error:
            if not context.done():
                await statuses.abort(context, error)
        finally:
            self.in_flight -= 1
            self._bytes_in_flight -= size
            if not self.in_flight:
                self.idle.set()

    def _refuse_if_draining(self) -> None:
        if self._worker.draining:
            raise Disconnected(f"worker {self._worker.identity.name} is shutting down")

    def _connection(self) -> Connection:
        if self._latest is None or self._latest.closed:
            near = Connection(self._client, is_client=True, label=self._worker.identity.name)
            far = Connection(
                self._worker, is_client=False, label="the gateway", allow_code=False, lanes=_LANES
            )
            self._latest = near
            self._tasks = [task for task in self._tasks if not task.done()]
            for connection, stream in zip((near, far), MemoryStream.pair(), strict=True):
                self._tasks.append(contextvars.Context().run(near.loop.start_task, connection.run(stream)))
        return self._latest


def _start(call: C, request: values.Request, context: Any) -> C:
    options = CallOptions(timeout=check_seconds("timeout", context.time_remaining()), grad=False)
    call.invoke(request.name, request.args, request.kwargs, options)
    request.args, request.kwargs = (), {}  # The call has its own snapshot.
    return call
