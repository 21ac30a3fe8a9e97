import asyncio

import pytest
import torch

import aiorpc
from tests.cli.daemon import daemon
from tests.languages.conftest import EXAMPLES, ROOT, require, require_programs, run
from tests.support import TOKEN

NODE = EXAMPLES / "node"


@pytest.fixture(scope="module", autouse=True)
def node():
    require_programs("node")
    require((NODE / "node_modules/@grpc/grpc-js").exists(), "@grpc/grpc-js")


def test_the_tour_uses_chunks_pipelining_refs_cancellation_and_gradients(tour):
    assert run("node", "tour.js", tour, cwd=NODE).splitlines() == [
        "chunks: 64 MiB of shape [4096,4096], all doubled: true",
        f"pipelining: 1000 results add up to {sum(range(1000))}",
        "ref: totals 11,13; the worker held 1 and now holds 0",
        "cancel: CANCELLED",
        "stream: 3,2,1",
        "gradient: of 14 is 2,4,6",
    ]


def test_a_wrong_token_is_reported(tour):
    assert "the token is wrong" in run("node", "tour.js", tour, cwd=NODE, token="wrong", status=1)


async def test_the_client_keeps_to_the_rest_of_the_protocol():
    def endless():
        while True:
            yield torch.ones(100_000)

    async def forever():
        await asyncio.Event().wait()

    def layouts():
        matrix = torch.arange(6.0).reshape(2, 3)
        return [torch.ones(1, dtype=torch.int8), matrix.T, matrix[1], torch.ones(1).expand(3), matrix[:0]]

    service = aiorpc.Service()
    for function in (endless, forever, layouts):
        service.expose(function)
    service.expose(lambda value: value, name="echo")
    service.expose(lambda: 1 / 0, name="fail")
    service.expose(lambda value: [aiorpc.RRef(value), aiorpc.RRef(value).by_value()], name="wrap")
    service.expose(lambda ref: ref.local_value(), name="unwrap")
    service.expose(lambda a, b: (a * b, a + b), name="both", grad=True)
    async with aiorpc.serve(service, token=TOKEN) as server:
        await asyncio.to_thread(run, "node", ROOT / "tests/languages/client.test.mjs", server.address)


@pytest.mark.heavy
def test_distilgpt2_streams_the_same_text_to_node_and_to_python():
    prompt = "The best way to learn a language is"
    with daemon("generate_worker:service", cwd=EXAMPLES, AIORPC_TOKEN=TOKEN) as worker:
        printed = run("node", "generate.js", worker.address, prompt, "8", cwd=NODE)
        with aiorpc.connect(worker.address, token=TOKEN) as client:
            pieces = list(client.stream("generate", prompt, 8))
    assert len(pieces) == 8
    assert printed == f"{prompt}{''.join(pieces)}\n"
