"""The `Call` and `Stream` methods.

The gateway is one more client of its worker, over a stream in memory. So its calls meet the same policy,
limits, batches and actors as any other, and neither side of that stream allows code.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from aiorpc.concurrency.future import Future
from aiorpc.config import Shared, check_seconds
from aiorpc.config.tokens import Table, Tokens
from aiorpc.errors import Disconnected, Overloaded, Rejected, SerializationError
from aiorpc.gateway import statuses, values
from aiorpc.runtime import metadata
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.inputs import streamed
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import CallOptions
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.transport import grpc_server
from aiorpc.transport.grpc_setup import grpc
from aiorpc.transport.stream_transport import MemoryStream

C = TypeVar("C", bound=Call)

_LANES = ("grpc",)


class _Call(Call):
    kind = ""  # It only forwards a stock client's call, so no hook takes part in it.


class _StreamCall(StreamCall):
    kind = ""


class Admission:
    """One RPC that has shown its credentials and been read."""

    def __init__(self, connect: Callable[[], Connection], context: Any, data: bytes) -> None:
        self.metadata = metadata.of_grpc(context.invocation_metadata())
        self._connect, self._context, self._data = connect, context, data

    def take_request(self) -> bytes:
        data, self._data = self._data, b""
        return data

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        return self._start(_Call, name, args, kwargs).future

    def stream(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream[Any]:
        return Stream(self._start(_StreamCall, name, args, kwargs))

    def _start(self, kind: type[C], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> C:
        call, timeout = kind(self._connect(), {}), check_seconds("timeout", self._context.time_remaining())
        call.scope["origin"] = call.number  # Stock callers have no order, and so need not wait in one line.
        call.invoke(name, args, kwargs, CallOptions(timeout=timeout, grad=False, metadata=self.metadata))
        return call


class Gateway:
    def __init__(self, worker: Endpoint, tokens: Tokens) -> None:
        self.in_flight = 0
        self.takes_calls = True  # It outlasts the start of a drain.
        self.last_call = -math.inf
        self.idle = asyncio.Event()
        self._bytes_in_flight = 0
        self._worker = worker
        self._tokens = tokens
        self._client = Endpoint(
            worker.loop, worker.ref_type, Shared(token="", limits=worker.limits, lanes=_LANES)
        )
        self._connections: dict[str | None, Connection] = {}  # For each caller's name.
        self._callers: dict[Any, grpc_server.Caller] = {}  # By the task of each RPC under way.
        self._tasks: list[asyncio.Task[None]] = []

    def methods(self) -> dict[str, Any]:
        """The gRPC handlers. Each takes its request as a stream, so that it can check the token first."""
        return {
            "Call": grpc.stream_unary_rpc_method_handler(self._call),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
            "CallWithInput": grpc.stream_unary_rpc_method_handler(self._call_with_input),
            "StreamWithInput": grpc.stream_stream_rpc_method_handler(self._stream_with_input),
        }

    def drop_revoked(self, table: Table) -> None:
        for task in [task for task, caller in self._callers.items() if not caller.is_in(table)]:
            del self._callers[task]
            task.cancel()

    async def close(self) -> None:
        """Closes the gateway's connections. The worker has answered every call and said goodbye by now."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self._client.close(f"worker {self._worker.identity.name} has shut down")
        await asyncio.gather(*self._tasks)

    async def _call(self, _requests: object, context: Any, has_input: bool = False) -> bytes:
        async with self.admitted(context) as admission:
            request = values.Request(admission.take_request())
            result = await admission.call(request.name, *_take_arguments(request, context, has_input))
            return values.response(result, tensors_as_numbers=request.tensors_as_numbers)

    async def _stream(self, _requests: object, context: Any, has_input: bool = False) -> None:
        async with self.admitted(context) as admission:
            request, stream = values.Request(admission.take_request()), grpc_server.ServerStream(context)
            with admission.stream(request.name, *_take_arguments(request, context, has_input)) as items:
                async for item in items:
                    await stream.write(values.response(item, tensors_as_numbers=request.tensors_as_numbers))

    async def _call_with_input(self, requests: object, context: Any) -> bytes:
        return await self._call(requests, context, has_input=True)

    async def _stream_with_input(self, requests: object, context: Any) -> None:
        await self._stream(requests, context, has_input=True)

    @contextlib.asynccontextmanager
    async def admitted(self, context: Any, *, while_draining: bool = False) -> AsyncIterator[Admission]:
        """Reads the request, counts it against the limits, and turns an error into a status."""
        caller = await grpc_server.authenticate(context, self._tokens)
        limits, size = self._worker.limits, 0
        self._callers[task := asyncio.current_task()] = caller
        self.in_flight += 1
        self.idle.clear()
        try:
            self._refuse_if_draining(while_draining)
            if self.in_flight > limits.max_calls_in_flight:
                raise Overloaded(f"too many calls (max_calls_in_flight={limits.max_calls_in_flight})")
            data = await context.read()
            if data is grpc.aio.EOF:
                raise SerializationError("the call has no request")
            size = len(data)
            self._bytes_in_flight += size
            if self._bytes_in_flight > max(limits.max_buffered_bytes, size):
                raise Overloaded(f"too many bytes in flight (max_buffered_bytes={limits.max_buffered_bytes})")
            self._refuse_if_draining(while_draining)
            admission = Admission(functools.partial(self._connection, caller.name), context, data)
            del data
            yield admission
        except asyncio.CancelledError:
            if task in self._callers:
                raise
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is no longer valid")
        except Exception as error:
            if not context.done():
                await statuses.abort(context, error)
        finally:
            self._callers.pop(task, None)
            self.in_flight -= 1
            self._bytes_in_flight -= size
            if not self.in_flight:
                self.idle.set()

    def _refuse_if_draining(self, is_exempt: bool) -> None:
        if is_exempt:
            return
        if not self.takes_calls:
            raise Disconnected(f"worker {self._worker.identity.name} {self._worker.refusal}")
        self.last_call = time.monotonic()

    def _connection(self, caller: str | None) -> Connection:
        if (near := self._connections.get(caller)) is None or near.closed:
            near = Connection(self._client, is_client=True, label=self._worker.identity.name)
            far = Connection(
                self._worker, is_client=False, label="the gateway", allow_code=False, lanes=_LANES
            )
            self._connections[caller], far.caller, far.is_gateway = near, caller, True
            self._tasks = [task for task in self._tasks if not task.done()]
            for connection, stream in zip((near, far), MemoryStream.pair(), strict=True):
                self._tasks.append(contextvars.Context().run(near.loop.start_task, connection.run(stream)))
        return near


def _take_arguments(request: values.Request, context: Any, has_input: bool) -> tuple[Any, dict[str, Any]]:
    """Moves the arguments out of the request, so that they are freed once the call has its snapshot."""
    args, kwargs, request.args, request.kwargs = request.args, request.kwargs, (), {}
    return (streamed(_further_items(context)), *args) if has_input else args, kwargs


async def _further_items(context: Any) -> AsyncIterator[Any]:
    """Yields a streamed input up to its end mark. To gRPC, a cancelled input looks complete."""
    while (data := await context.read()) is not grpc.aio.EOF:
        if not (args := values.Request(data).args):
            return
        if len(args) > 1:
            raise Rejected(f"each further request has one item as its args, not {len(args)}")
        yield args[0]
    raise Rejected("the input has ended without its last request, which has no args", maybe_ran=True)
