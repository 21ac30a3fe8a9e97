import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

import aiorpc
from aiorpc.transport.grpc_setup import grpc
from tests.gateway.conftest import failure, request
from tests.gateway.test_calls import Gate
from tests.support import TOKEN, eventually

Health = health_pb2.HealthCheckResponse
AUTHORIZED = (("authorization", f"Bearer {TOKEN}"),)


@pytest.mark.parametrize("service", ["", "aiorpc.v1.Worker", "inference.GRPCInferenceService"])
async def test_health_needs_no_token_and_turns_while_draining(serving, service):
    stub = await serving({"token": TOKEN, "open_inference": True}, gate=(gate := Gate()))
    health, question = (
        health_pb2_grpc.HealthStub(stub.channel),
        health_pb2.HealthCheckRequest(service=service),
    )
    assert (await health.Check(question)).status == Health.SERVING
    running = stub.Call(request("gate.wait"), metadata=AUTHORIZED)
    await gate.entered.wait()
    stub.server.close()
    assert (await health.Check(question)).status == Health.NOT_SERVING
    gate.opened.set()
    await running


async def test_a_watch_hears_of_even_the_quickest_stop_and_then_ends(serving):
    stub = await serving()
    watch = health_pb2_grpc.HealthStub(stub.channel).Watch(health_pb2.HealthCheckRequest())
    assert (await watch.read()).status == Health.SERVING
    await stub.server.close(0)
    assert (await watch.read()).status == Health.NOT_SERVING
    assert await watch.read() is grpc.aio.EOF
    assert await watch.code() == grpc.StatusCode.OK


async def test_watches_are_bounded_and_one_that_leaves_does_not_deafen_another(serving):
    stub = await serving({"limits": aiorpc.Limits(max_connections=2)})
    health = health_pb2_grpc.HealthStub(stub.channel)
    leaving, staying = [health.Watch(health_pb2.HealthCheckRequest()) for _ in range(2)]
    assert [(await each.read()).status for each in (leaving, staying)] == [Health.SERVING] * 2
    assert await health.Watch(health_pb2.HealthCheckRequest()).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    leaving.cancel()
    await eventually(lambda: len(stub.server._health._watches) == 1)
    await stub.server.close(0)
    assert (await staying.read()).status == Health.NOT_SERVING
    assert await staying.read() is grpc.aio.EOF


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
async def test_reflection_describes_the_worker_to_those_with_the_token(serving, version):
    stub = await serving({"token": TOKEN})
    reflect = stub.channel.unary_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol="aiorpc.v1.Worker")
    assert (await failure(reflect(question).read())).code() == grpc.StatusCode.UNAUTHENTICATED
    (answer,) = [each async for each in reflect(question, metadata=AUTHORIZED)]
    file = FileDescriptorProto.FromString(answer.file_descriptor_response.file_descriptor_proto[0])
    assert [method.name for method in file.service[0].method] == [
        "Exchange",
        "Call",
        "Stream",
        "CallWithInput",
        "StreamWithInput",
    ]
