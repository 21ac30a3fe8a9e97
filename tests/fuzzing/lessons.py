"""A worker that allows code, fed the frames of a script's code, of a pipeline's posts and of `inspect()`.

The pickles stay whole, though they may move: a damaged one is Python's to read, and may run anything.
"""

import gc

import torch

import aiorpc
from aiorpc.lowlevel import Mailbox, Post
from aiorpc.rref import target_of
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


async def _posts(client):
    mailbox = client.remote(Mailbox)
    for value in torch.ones(2), [aiorpc.RRef(1)]:
        await Post.to(target_of(mailbox), "step", b"head", value, is_awaited=True)
    await client.inspect()
    await mailbox.call("close", "step")


async def seeds():
    found = [(await frames.record(each, ("grpc",), allow_code=True))[0] for each in (_script, _posts)]
    _pickles.update(each.payload for sent in found for each in frames.envelopes_of(sent))
    return [[b"\0\0", *sent] for sent in found]


async def check(parts, is_sound=False):
    header, kept = b"\0\0", []
    for data in parts[1:]:
        envelopes = frames.envelopes_of([data])
        for each in envelopes:
            each.ClearField("buffers")
            each.payload = each.payload if each.payload in _pickles else b""
        kept.append(pb.Frame(envelopes=envelopes).SerializeToString())
    return await frames.check([header, *kept], allow_code=True, is_sound=is_sound)
