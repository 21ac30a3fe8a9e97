import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from aiorpc.transport.grpc_setup import grpc
from tests.gateway.conftest import failure, request
from tests.gateway.test_calls import Gate
from tests.support import TOKEN

Health = health_pb2.HealthCheckResponse
AUTHORIZED = (("authorization", f"Bearer {TOKEN}"),)


@pytest.mark.parametrize("service", ["", "aiorpc.v1.Worker"])
async def test_health_needs_no_token_and_turns_while_draining(serving, service):
    stub = await serving({"token": TOKEN}, gate=(gate := Gate()))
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
