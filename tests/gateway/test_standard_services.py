import asyncio

import pytest
import torch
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


async def test_reflection_lists_and_describes_every_service(serving):
    stub = await serving({"open_inference": True})
    reflect = stub.channel.unary_stream(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    listed = await reflect(reflection_pb2.ServerReflectionRequest(list_services="")).read()
    names = {each.name for each in listed.list_services_response.service}
    assert len(names) == 5 and "inference.GRPCInferenceService" in names
    for name in names:
        answer = await reflect(reflection_pb2.ServerReflectionRequest(file_containing_symbol=name)).read()
        file = FileDescriptorProto.FromString(answer.file_descriptor_response.file_descriptor_proto[0])
        assert name in [f"{file.package}.{each.name}" for each in file.service]


async def test_metadata_within_the_limit_is_never_refused(serving):
    stub = await serving(count=lambda: len(aiorpc.current().metadata))
    metadata = [(f"k{n:03}", "v" * 124) for n in range(64)]
    for _ in range(50):
        assert (await stub.Call(request("count"), metadata=metadata)).result.integer == 64


def break_the_device():
    raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def repeat():
    raise RuntimeError("CUDA error: device-side assert triggered")


async def test_words_about_a_device_take_no_worker_out(serving):
    stub = await serving(repeat=repeat, one=lambda: 1)
    await failure(stub.result("repeat"))
    assert (await stub.result("one")).integer == 1


async def test_a_drain_admits_no_call_that_its_end_would_cut(serving):
    async def work():
        admitted.append(None)
        await asyncio.sleep(0.3)

    stub, calls, admitted = await serving(work=work), [], []
    closed = None
    while closed is None or not closed.done():
        calls.append(stub.Call(request("work")))
        await asyncio.sleep(0.05)
        closed = closed or (stub.server.close(2) if len(calls) == 10 else None)
    codes = [(await each.code()).name for each in calls]
    assert 10 <= len(admitted) == codes.count("OK") < len(codes)
    assert set(codes) <= {"OK", "UNAVAILABLE", "CANCELLED"}  # gRPC cancels one that comes just as it stops.


async def test_a_call_that_a_drain_has_no_time_for_is_marked_as_not_having_run(serving):
    begun, released = asyncio.Event(), asyncio.Event()

    async def hold():
        begun.set()
        await released.wait()

    stub = await serving(work=lambda: None, hold=hold)
    holding = stub.Call(request("hold"))
    await begun.wait()
    await asyncio.sleep(1.5)  # Calls are now known to take half of the grace.
    closed = stub.server.close(3)
    await eventually(lambda: not stub.server._gateway.takes_calls)
    refusal = await failure(stub.result("work"))
    released.set()
    await asyncio.gather(holding, closed)
    assert refusal.code() == grpc.StatusCode.UNAVAILABLE
    assert dict(refusal.trailing_metadata())["aiorpc-maybe-ran"] == "false"


@pytest.mark.skipif(not hasattr(torch, "AcceleratorError"), reason="needs a newer torch, or a GPU")
async def test_a_worker_whose_device_is_broken_says_so_and_the_one_that_called_it_does_not(
    serving, logged_errors
):
    broken = await serving(use=break_the_device, one=lambda: 1)
    front = await serving(
        {"peers": {"far": broken.server.address}},
        use=lambda: aiorpc.current().peers["far"].call("use").wait(),
    )
    assert "device-side assert" in (await failure(front.result("use"))).details()
    for stub, status in ((front, Health.SERVING), (broken, Health.NOT_SERVING)):
        for name in ("", "liveness"):
            question = health_pb2.HealthCheckRequest(service=name)
            assert (await health_pb2_grpc.HealthStub(stub.channel).Check(question)).status == status
    assert (await failure(broken.result("one"))).code() == grpc.StatusCode.UNAVAILABLE
    async with aiorpc.connect(broken.server.address) as client:
        with pytest.raises(aiorpc.Disconnected, match="device is broken") as raised:
            await client.call("one")
    assert not raised.value.maybe_ran and "has to be restarted" in logged_errors.pop()
