"""Pins the wire, for clients that are already out there: `python -m tests.languages.recording`.

It writes an image of the schema and the frames of one session. Record again only to add to them, and only
while test_wire.py passes.
"""

import asyncio
import base64
import contextlib
import gzip
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import aiorpc
from aiorpc.transport.grpc_client import ClientStream
from tests.languages.conftest import run

IMAGE = Path(__file__).parent / "recorded/schema.binpb"
SESSION = Path(__file__).parent / "recorded/session.json.gz"

MATRIX = torch.arange(6.0).reshape(2, 3)
VALUES = {
    "plain": [None, True, False, -7, 2**70, 1.5, 2j, "naïve", b"\0", (1,), {2}, frozenset([3]), {4: []}],
    "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
    "dense": [
        MATRIX.clone(),
        MATRIX.clone().T,
        MATRIX.bfloat16(),
        MATRIX > 2,
        torch.tensor(1),
        torch.ones(0),
    ],
    "overlapping": [MATRIX, MATRIX[1]],
    "sparse": [torch.eye(2).to_sparse()],
    "numpy": [np.arange(3, dtype="<i2"), np.float32(0.5)],
    "chunked": [torch.arange(100_000, dtype=torch.int32) % 7, b"x" * 300_000],
}


class Counter:
    total = 0

    def add(self, n):
        self.total += n
        return self.total


def make_service(received):
    """`received` gets the values that the worker decodes."""

    def echo(name, *, value):
        received[name] = value
        return value

    def count(n):
        yield from range(n)

    async def forever():
        await asyncio.Event().wait()

    service = aiorpc.Service()
    for target in (echo, count, forever, Counter):
        service.expose(target)
    service.expose(lambda: int("x"), name="fail")
    service.expose(lambda x: x.square().sum(), name="energy", grad=True)
    return service


async def session(client):
    for name, value in VALUES.items():
        await client.call("echo", name, value=value)
    for name in ("fail", "missing"):
        with contextlib.suppress(ValueError, aiorpc.NotFound):
            await client.call(name)
    assert [item async for item in client.with_options(timeout=1000).stream("count", 20)] == list(range(20))
    client.call("forever").cancel()
    counter, total = client.remote("Counter"), client.remote("echo", "kept", value=[3])
    await counter.call("add", 2)
    await client.call("echo", "by value", value=total.by_value())
    await total.to_here()
    await aiorpc.backward(await client.call("energy", torch.tensor([1.0, 2.0], requires_grad=True)))
    counter.release()
    total.release()
    await asyncio.sleep(0.1)  # Releases leave in a batch, a moment later.


async def record():
    frames = []
    read, write = ClientStream.read, ClientStream.write

    async def noting_read(link):
        if frame := await read(link):
            frames.append(["worker", base64.b64encode(frame).decode()])
        return frame

    async def noting_write(link, frame):
        frames.append(["client", base64.b64encode(frame).decode()])
        await write(link, frame)

    with (
        mock.patch.multiple(ClientStream, read=noting_read, write=noting_write),
        # The recording must not depend on the machine that made it.
        mock.patch("aiorpc.runtime.endpoint.process_name", lambda: "client"),
        mock.patch("traceback.format_exception", lambda *_: ["(traceback)"]),
    ):
        async with (
            aiorpc.serve(make_service({}), name="worker") as server,
            aiorpc.connect(server.address, lanes=["grpc"]) as client,
        ):
            await session(client)
            return list(frames)


def load_session():
    """Pairs of the sender and a frame."""
    return [
        (sender, base64.b64decode(text)) for sender, text in json.loads(gzip.decompress(SESSION.read_bytes()))
    ]


if __name__ == "__main__":
    SESSION.write_bytes(gzip.compress(json.dumps(asyncio.run(record())).encode(), mtime=0))
    run("buf", "build", "--exclude-source-info", "--output", IMAGE)
