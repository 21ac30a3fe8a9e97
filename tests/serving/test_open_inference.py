"""With Triton's own client, whose schema is loaded beside ours."""

import concurrent.futures
from typing import Annotated, Literal, TypedDict

import numpy as np
import pytest
import torch

import aiorpc
from aiorpc.transport.grpc_setup import grpc

triton = pytest.importorskip("tritonclient.grpc")  # It does not install beside the oldest dependencies.
ml_dtypes = pytest.importorskip("ml_dtypes")
service_pb2, service_pb2_grpc = triton.service_pb2, triton.service_pb2_grpc
np_to_triton_dtype = pytest.importorskip("tritonclient.utils").np_to_triton_dtype

HEADERS = {"authorization": "Bearer t"}
NUMBERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
NUMBERS += ["float16", "float32", "float64"]


class Scores(TypedDict):
    scores: Annotated[torch.Tensor, "FP16", (-1, 2)]
    labels: list[str]


def classify(texts: list[str], k: int = 1, suffix: Literal["", "!"] = "") -> Scores:
    call = aiorpc.current()
    return {
        "scores": torch.ones(len(texts), k),
        "labels": [*(text + suffix for text in texts), call.caller, call.request_id],
    }


def measure(
    x: Annotated[torch.Tensor, "INT64", (-1, 3)] | None = None,
) -> tuple[float, list[int], Annotated[list[float], "FP32"], str]:
    return 0, [], [0.5], "a"


@pytest.fixture(scope="module")
def address():
    service = aiorpc.Service()
    service.expose(lambda x: x, name="echo")
    service.expose(classify)
    service.expose(measure)
    service.expose(torch.nn.Identity(), name="module")
    service.expose(lambda x: [each * len(x) for each in x], name="batch", batch=aiorpc.Batch(3, max_wait=30))
    with aiorpc.serve(service, open_inference=True, token={"team": "t"}) as server:
        yield server.address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert [client.is_model_ready(name, headers=HEADERS) for name in ("echo", "other")] == [True, False]
    assert client.get_server_metadata(headers=HEADERS).name == "aiorpc"
    model = client.get_model_metadata("classify", headers=HEADERS)
    assert [(each.name, each.datatype, each.shape) for each in (*model.inputs, *model.outputs)] == [
        *[("texts", "BYTES", [-1]), ("k", "INT64", [1]), ("suffix", "BYTES", [1])],
        *[("scores", "FP16", [-1, 2]), ("labels", "BYTES", [-1])],
    ]
    with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
        client.get_model_metadata("classify")


@pytest.mark.parametrize("dtype", [*NUMBERS, ml_dtypes.bfloat16, object])
def test_every_datatype_comes_back_as_it_went(client, dtype):
    array = np.array([[b"", b"\0a\0", b"\xff"]] * 2 if dtype is object else [[0, 1, 100]] * 2, dtype)
    back = client.infer("echo", inputs(x=array), headers=HEADERS).as_numpy("output")
    assert (back.dtype, back.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize(
    ("datatype", "field", "items", "fits"),
    [
        ("BOOL", "bool", [True, False], True),
        ("INT8", "int", [-128, 127], True),
        ("INT64", "int64", [-(1 << 63), 1], True),
        ("UINT16", "uint", [65535, 0], True),
        ("UINT64", "uint64", [(1 << 64) - 1, 0], True),
        ("FP32", "fp32", [0.5, -1], True),
        ("FP64", "fp64", [0.1, 1e300], True),
        ("BYTES", "bytes", [b"a", b""], True),
        ("INT8", "int", [128, 0], False),
        ("FP32", "fp64", [0, 0], False),
        ("FP32", "fp32", [0], False),
        ("BYTES", "bytes", [b"a"], False),
        ("FP8", "fp32", [0, 0], False),
    ],
)
def test_typed_contents(address, datatype, field, items, fits):
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "contents": {f"{field}_contents": items}}
    with grpc.insecure_channel(address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(
            service_pb2.ModelInferRequest(model_name="echo", inputs=[tensor]), metadata=list(HEADERS.items())
        )
        if fits:
            assert triton.InferResult(call.result()).as_numpy("output").tolist() == items
        else:
            assert (call.code().name, call.details()[:9]) == ("INVALID_ARGUMENT", "input 'x'")


def test_annotations_parameters_and_chosen_outputs(client):
    given = inputs(texts=np.array([["é".encode()], [b"b"]], object), k=np.array([2]))
    options = {"request_id": "r", "parameters": {"suffix": "!"}, "priority": 1, "headers": HEADERS}
    result = client.infer("classify", given, **options)
    assert [each.decode() for each in result.as_numpy("labels")] == ["é!", "b!", "team", "r"]
    assert (result.as_numpy("scores").shape, result.get_response().id) == ((2, 2), "r")
    with pytest.raises(triton.InferenceServerException, match="'k': it takes one element"):
        client.infer("classify", [given[0], *inputs(k=np.array([1, 2]))], **options)
    only = client.infer("classify", given, outputs=[triton.InferRequestedOutput("scores")], **options)
    assert only.as_numpy("labels") is None
    assert client.infer("module", inputs(input=np.ones(1)), headers=HEADERS).as_numpy("output") == [1]


@pytest.mark.parametrize(
    ("model", "name", "options", "complaint"),
    [
        ("other", "x", {}, "NOT_FOUND"),
        ("echo", "x", {"model_version": "2"}, "NOT_FOUND"),
        ("echo", "y", {}, "INVALID_ARGUMENT.*its inputs are x"),
        ("echo", "x", {"outputs": [triton.InferRequestedOutput("y")]}, "no output 'y'"),
    ],
)
def test_a_misfit_is_named(client, model, name, options, complaint):
    with pytest.raises(triton.InferenceServerException, match=complaint):
        client.infer(model, inputs(**{name: np.ones(1)}), headers=HEADERS, **options)


def test_concurrent_requests_share_a_batch(client):
    def infer(n):
        return client.infer("batch", inputs(x=np.array([n])), headers=HEADERS).as_numpy("output").item()

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(infer, range(3))) == [0, 3, 6]


def test_outputs_are_as_the_metadata_says(client):
    model = client.get_model_metadata("measure", headers=HEADERS)
    assert [(each.datatype, each.shape) for each in model.inputs] == [("INT64", [-1, 3])]
    outputs = client.infer("measure", [], headers=HEADERS).get_response().outputs
    assert [each.datatype for each in outputs] == [each.datatype for each in model.outputs]
    assert [each.shape for each in outputs] == [[1], [0], [1], [1]]


def test_tritons_own_parameters_are_not_arguments(client):
    reserved = {"sequence_id": 7, "sequence_start": True, "sequence_end": True, "timeout": 10**7}
    result = client.infer("echo", inputs(x=np.ones(1)), headers=HEADERS, priority=2, **reserved)
    assert result.as_numpy("output") == [1]
