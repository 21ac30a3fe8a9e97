import contextlib

import pytest

import aiorpc
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import call_pb2 as pb


class Stub:
    """What protoc would generate: nothing of aiorpc's runs on this side."""

    def __init__(self, server, channel):
        self.server = server
        self.channel = channel
        codecs = pb.CallRequest.SerializeToString, pb.CallResponse.FromString
        self.Call = channel.unary_unary("/aiorpc.v1.Worker/Call", *codecs)
        self.Stream = channel.unary_stream("/aiorpc.v1.Worker/Stream", *codecs)

    async def result(self, name, *args, **fields):
        return (await self.Call(request(name, *args, **fields))).result


def open_channel(server):
    settings = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return grpc.aio.insecure_channel(server.address, settings)


def request(name, *args, **fields):
    return pb.CallRequest(name=name, args=args, **fields)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


@pytest.fixture
async def serving(no_leaks):
    """Serves the given functions and objects under their keywords, and returns a `Stub`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(options=None, **exposed):
            service = aiorpc.Service()
            for name, target in exposed.items():
                service.expose(target, name=name)
            server = await stack.enter_async_context(aiorpc.serve(service, **options or {}))
            return Stub(server, await stack.enter_async_context(open_channel(server)))

        yield start
