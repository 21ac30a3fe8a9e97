"""A worker that allows code, fed the frames by which a script's code is sent, named and released.

The pickles stay whole, though they may move: a damaged one is Python's to read, and may run anything.
"""

import gc

import torch

import aiorpc
from aiorpc.v1 import exchange_pb2 as pb
from tests.fuzzing import frames

mutate = frames.mutate

_pickles = set()


async def _script(client):
    weight, history = torch.ones(2, requires_grad=True), []

    class Scale:
        def apply(self, x):
            history.append(len(x))
            return x * weight

    scale = client.remote(Scale)
    result = await scale.call("apply", torch.ones(2))
    history.append(0)
    await aiorpc.backward(await client.call(lambda x: Scale().apply(x), result), torch.ones(2))
    for number in range(2):
        await client.call(lambda data=[number]: data)
        gc.collect()


async def seeds():
    sent, _ = await frames.record(_script, ("grpc",), allow_code=True)
    _pickles.update(each.payload for each in frames.envelopes_of(sent))
    return [[b"\0\0", *sent]]


async def check(parts):
    header, kept = b"\0\0", []
    for data in parts[1:]:
        envelopes = frames.envelopes_of([data])
        for each in envelopes:
            each.ClearField("buffers")
            each.payload = each.payload if each.payload in _pickles else b""
        kept.append(pb.Frame(envelopes=envelopes).SerializeToString())
    return await frames.check([header, *kept], allow_code=True)
