"""Server reflection, behind the token."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from aiorpc.config.tokens import Tokens
from aiorpc.transport import grpc_server
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import worker_pb2

# gRPC's package has only v1alpha. v1 has the same messages, and newer tools ask for it first.
_NAMES = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")


def add_reflection(server: Any, tokens: Tokens) -> None:
    worker = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
    servicer = reflection.aio.ReflectionServicer([worker, health.SERVICE_NAME, reflection.SERVICE_NAME])

    async def reflect(requests: AsyncIterator[bytes], context: Any) -> None:
        await grpc_server.authenticate(context, tokens)
        parsed = (reflection_pb2.ServerReflectionRequest.FromString(data) async for data in requests)
        try:
            async for response in servicer.ServerReflectionInfo(parsed, context):
                await context.write(response.SerializeToString())
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is not a reflection request")

    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(reflect)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods) for name in _NAMES])
