"""A real worker, sent what a stock gRPC client can send: calls, Open Inference requests and metadata.

An input is the number of a method, a metadata key, its value, and the requests.
"""

import contextlib
import re
from typing import Literal

import torch

import aiorpc
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import call_pb2, inference_pb2
from tests.fuzzing.frames import logged_errors
from tests.fuzzing.mutations import mutate_bytes, mutate_list, mutate_serialized
from tests.support import PATIENCE, TOKEN, eventually

_CALLS = ["Call", "Stream", "CallWithInput", "StreamWithInput"]
_METHODS = [(f"/aiorpc.v1.Worker/{name}", call_pb2.CallRequest) for name in _CALLS]
_METHODS += [("/inference.GRPCInferenceService/ModelInfer", inference_pb2.InferenceRequest)] * 3
_METHODS += [("/inference.GRPCInferenceService/ModelMetadata", inference_pb2.InferenceModelName)]
_KEYS = [b"x-request-id", b"authorization", b"traceparent", b"baggage", b"tenant", b"aiorpc-session-bin"]

service = aiorpc.Service()


@service.expose
async def echo(x=None, *rest):
    return dict(aiorpc.current().metadata) if hasattr(x, "__aiter__") and [_ async for _ in x] else x


@service.expose
async def count(x):
    yield aiorpc.current().request_id


@service.expose(validate=True)
async def square(x: list[str], k: int = 1, mode: Literal["a", "b"] = "a") -> tuple[torch.Tensor, list[str]]:
    return torch.ones(len(x)), x


def seeds():
    tensors = [{"shape": [2], "floats": [1, 2]}, {"dtype": "int16", "shape": [1, 2], "data": b"abcd"}]
    values = [{"integer": 1}, {"text": "a"}, *({"tensor": each} for each in tensors)]
    values += [{"list": {"items": values[:]}}, {"dict": {"entries": {"a": values[0]}}}]
    found = [(0, {"name": "echo", "args": [each], "tensors_as_numbers": True}) for each in values]
    found += [(1, {"name": "count", "kwargs": {"x": values[0]}})]
    found += [
        (2, {"name": "echo"}, {"args": values[2:3]}, {}),
        (3, {"name": "count"}, {"args": values[:1]}, {}),
    ]
    numbers = {"name": "x", "datatype": "INT8", "shape": [2]}
    texts = {"name": "x", "datatype": "BYTES", "shape": [1, 1]}
    found += [
        (4, {"model_name": "echo", "inputs": [numbers | {"contents": {"int_contents": [1, 2]}}], "id": "i"}),
        (4, {"model_name": "echo", "inputs": [numbers], "raw_input_contents": [b"ab"]}),
        (4, {"model_name": "echo", "inputs": [texts | {"contents": {"bytes_contents": [b"a"]}}]}),
        (4, {"model_name": "square", "inputs": [texts], "raw_input_contents": [b"\1\0\0\0a"],
             "parameters": {"k": {"int64_param": 2}}, "outputs": [{"name": "output_1"}]}),
        (7, {"name": "square", "version": "1"}),
    ]  # fmt: skip
    return [
        [bytes([at]), _KEYS[0], b"id", *(_METHODS[at][1](**each).SerializeToString() for each in requests)]
        for at, *requests in found
    ]


def _taken_apart(parts):
    method, key, value, *requests = [*parts, *[b""] * (4 - len(parts))]
    return (method + b"\0")[0] % len(_METHODS), key, value, requests


def mutate(random, parts):
    at, key, value, requests = _taken_apart(parts)
    if random.random() < 0.1:
        key, value = random.choice(_KEYS), mutate_bytes(random, value)
        value = value[:8] * 3000 if random.random() < 0.3 else value
    else:
        mutate_list(random, requests, lambda each: mutate_serialized(random, each, _METHODS[at][1]))
    return [bytes([at]), key, value, *requests]


@contextlib.asynccontextmanager
async def checker():
    async with (
        aiorpc.serve(service, token=TOKEN, open_inference=True) as server,
        grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        async def check(parts):
            """Returns the status."""
            at, key, value, requests = _taken_apart(parts)
            key = (key if key in _KEYS else _KEYS[-2]).decode()
            value = value if key.endswith("-bin") else re.sub(rb"[^ -~]", b"?", value).decode()
            metadata = [("authorization", f"Bearer {TOKEN}"), (key, value)]
            with logged_errors() as errors:
                call = channel.stream_stream(_METHODS[at][0])(
                    iter(requests), metadata=metadata, timeout=PATIENCE
                )
                with contextlib.suppress(grpc.aio.AioRpcError):
                    async for _ in call:
                        pass
                code, trailers = await call.code(), dict(await call.trailing_metadata())
                await eventually(lambda: not server._endpoint.active, "the end of the call")
            assert not errors, errors[0]
            assert code.name != "DEADLINE_EXCEEDED", "the call hung"
            assert code.name != "UNKNOWN" or "aiorpc-error" in trailers, await call.details()
            return code.name

        yield check
