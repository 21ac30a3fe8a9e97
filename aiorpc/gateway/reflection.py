"""Server reflection, behind the token."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from aiorpc.config.tokens import Tokens
from aiorpc.gateway import inference
from aiorpc.transport import grpc_server
from aiorpc.transport.grpc_setup import SERVICE, grpc
from aiorpc.v1 import inference_pb2, worker_pb2

# gRPC's package has only v1alpha. v1 has the same messages, and newer tools ask for it first.
_NAMES = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")

_REFLECTING = {
    "ServerReflectionInfo": (reflection_pb2.ServerReflectionRequest, reflection_pb2.ServerReflectionResponse)
}
_INFERRING = {
    "ServerLive": (empty_pb2.Empty, inference_pb2.InferenceVerdict),
    "ServerReady": (empty_pb2.Empty, inference_pb2.InferenceVerdict),
    "ModelReady": (inference_pb2.InferenceModelName, inference_pb2.InferenceVerdict),
    "ServerMetadata": (empty_pb2.Empty, inference_pb2.InferenceServer),
    "ModelMetadata": (inference_pb2.InferenceModelName, inference_pb2.InferenceModel),
    "ModelInfer": (inference_pb2.InferenceRequest, inference_pb2.InferenceResponse),
}


@functools.cache
def _pool() -> Any:
    """One of its own, since a client in this process may define the same services in the default one."""
    pool = descriptor_pool.DescriptorPool()

    def add(file: Any) -> None:
        for each in file.dependencies:
            add(each)
        pool.AddSerializedFile(file.serialized_pb)

    for module in (worker_pb2, health_pb2, reflection_pb2, inference_pb2, empty_pb2):
        add(module.DESCRIPTOR)
    pool.Add(_describe(_NAMES[1], _REFLECTING, streams=True))
    pool.Add(_describe(inference.SERVICE, _INFERRING, streams=False))
    return pool


def _describe(service: str, methods: dict[str, Any], *, streams: bool) -> Any:
    package, _, name = service.rpartition(".")
    files = {kind.DESCRIPTOR.file.name for pair in methods.values() for kind in pair}
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{service}.proto", package=package, syntax="proto3", dependency=sorted(files)
    )
    described = file.service.add(name=name)
    for method, pair in methods.items():
        given, returned = (f".{kind.DESCRIPTOR.full_name}" for kind in pair)
        described.method.add(
            name=method,
            input_type=given,
            output_type=returned,
            client_streaming=streams,
            server_streaming=streams,
        )
    return file


def add_reflection(server: Any, tokens: Tokens, *, with_inference: bool) -> None:
    names = [SERVICE, health.SERVICE_NAME, *_NAMES, *[inference.SERVICE] * with_inference]

    async def reflect(requests: AsyncIterator[bytes], context: Any) -> None:
        await grpc_server.authenticate(context, tokens)
        parsed = (reflection_pb2.ServerReflectionRequest.FromString(data) async for data in requests)
        servicer = reflection.aio.ReflectionServicer(names, _pool())
        try:
            async for response in servicer.ServerReflectionInfo(parsed, context):
                await context.write(response.SerializeToString())
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is not a reflection request")

    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(reflect)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods) for name in _NAMES])
