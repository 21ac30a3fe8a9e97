import contextlib

import pytest

import aiorpc
from tests.gateway.conftest import Stub, open_channel


class Served:
    """One worker, with a client and a stock gRPC caller."""

    def __init__(self, server, client, stub):
        self.server, self.client, self.stub = server, client, stub


@pytest.fixture
def service():
    return aiorpc.Service()


@pytest.fixture
async def start(service, no_leaks):
    async with contextlib.AsyncExitStack() as stack:

        async def start(client_token=None, **options):
            server = await stack.enter_async_context(aiorpc.serve(service, **options))
            client = await stack.enter_async_context(aiorpc.connect(server.address, token=client_token))
            return Served(server, client, Stub(server, await stack.enter_async_context(open_channel(server))))

        yield start
