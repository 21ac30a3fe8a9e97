"""If one of these fails, the change breaks clients that exist. See recording.py."""

import asyncio
import collections
import shutil

import numpy as np
import pytest
import torch

import aiorpc
from aiorpc.codec import Buffer, Decoder, Options
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import exchange_pb2, payload_pb2
from tests.languages.conftest import ROOT, require_programs, run
from tests.languages.recording import IMAGE, VALUES, load_session, make_service
from tests.support import PATIENCE, stat_reaches


class Heard:
    """The replies and items in a run of frames from a worker."""

    def __init__(self):
        self._envelopes = []
        self._buffers = collections.defaultdict(bytes)

    def add(self, data):
        frame = exchange_pb2.Frame.FromString(data)
        self._envelopes += [each for each in frame.envelopes if each.WhichOneof("body") in ("reply", "item")]
        self._buffers[frame.buffer] += frame.chunk

    def complete(self):
        return [
            envelope
            for envelope in self._envelopes
            if all(len(self._buffers[buffer.id]) == buffer.size for buffer in envelope.buffers)
        ]

    def counts(self):
        return collections.Counter(envelope.id for envelope in self.complete())

    def meaning(self):
        """All that a client acts on. Where the bytes of a tensor travel is left to the worker."""
        return [self._meaning_of(each) for each in sorted(self.complete(), key=lambda each: each.id)]

    def _meaning_of(self, envelope):
        parts = [self._buffers[buffer.id] for buffer in envelope.buffers]
        data = parts.pop() if envelope.payload_in_buffer else envelope.payload
        buffers = [Buffer.allocate(len(part)) for part in parts]
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.view()[:] = part
        reply, failure = envelope.reply, envelope.reply.failure
        return {
            "envelope": (envelope.id, envelope.WhichOneof("body"), reply.held, len(envelope.refs)),
            "failure": (failure.kind, failure.maybe_ran, failure.type_module, failure.type_name),
            "nodes": payload_pb2.Payload.FromString(data).nodes,
            "value": comparable(Decoder(data, buffers, Options()).value(())),
        }


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.layout, value.dtype, value.shape, value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return type(value), value


async def test_a_recorded_client_gets_the_recorded_answers():
    received, recorded, live = {}, Heard(), Heard()
    async with (
        aiorpc.serve(make_service(received)) as server,
        grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        call = channel.stream_stream("/aiorpc.v1.Worker/Exchange")()
        assert exchange_pb2.Frame.FromString(await call.read()).envelopes[0].hello.version == 1
        for sender, frame in load_session():
            if sender == "client":
                await call.write(frame)
                continue
            recorded.add(frame)
            while recorded.counts() - live.counts():
                live.add(await asyncio.wait_for(call.read(), PATIENCE))
        async with aiorpc.connect(server.address) as client:
            await stat_reaches(client, "rrefs", 0)
        call.cancel()

    assert live.meaning() == recorded.meaning()
    for name, value in VALUES.items():
        assert comparable(received[name]) == comparable(value)
        assert comparable(value) in [each["value"] for each in recorded.meaning()]


@pytest.fixture
def buf():
    require_programs("buf")


def test_the_schema_is_tidy_and_only_grows(buf):
    run("buf", "lint")
    run("buf", "breaking", "--against", IMAGE)


def test_the_image_notices_a_renumbered_field(buf, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    changed = tmp_path / "protos/aiorpc/v1/exchange.proto"
    changed.write_text(changed.read_text().replace("bytes chunk = 3;", "bytes chunk = 4;"))
    run("buf", "breaking", "--against", IMAGE, cwd=tmp_path, status=100)
