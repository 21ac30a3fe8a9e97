import random
import struct

import numpy as np
import pytest
import torch
from google.protobuf import json_format

import aiorpc
from aiorpc._torch import DTYPES
from aiorpc.gateway import values
from aiorpc.v1 import call_pb2 as pb


def read(**value):
    return values.Request(pb.CallRequest(args=[value]).SerializeToString()).args[0]


def written(result, as_numbers=False):
    return pb.CallResponse.FromString(values.response(result, tensors_as_numbers=as_numbers)).result


def round_trip(result, as_numbers=False):
    return values.Request(pb.CallRequest(args=[written(result, as_numbers)]).SerializeToString()).args[0]


@pytest.mark.parametrize(
    "value",
    [None, False, 0, -(2**63), 0.0, float("inf"), "", "naïve", b"", b"\0", [], {}, [None, [{}]], {"": None}],
    ids=repr,
)
def test_plain_values_keep_their_type(value):
    back = round_trip(value)
    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ((1, 2), [1, 2]),
        ({3}, [3]),
        (torch.Size([2, 3]), [2, 3]),
        (1 + 2j, [1.0, 2.0]),
        ({0: "cat"}, {"0": "cat"}),
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (np.array(["a", "b"]), ["a", "b"]),
        (torch.bfloat16, "bfloat16"),
    ],
    ids=repr,
)
def test_other_results_take_the_nearest_form(result, expected):
    assert round_trip(result) == expected


@pytest.mark.parametrize("as_numbers", [False, True])
@pytest.mark.parametrize(
    "name",
    ["float64", "float32", "bfloat16", "float8_e4m3fn", "complex64", "int64", "uint16", "int8", "bool"],
)
def test_tensors_keep_their_values_in_any_layout(name, as_numbers):
    base = (torch.arange(12.0) * (1 + 2j if "complex" in name else 1)).reshape(3, 4).to(DTYPES[name])
    for tensor in (
        base,
        base.T,
        base[:, 1],
        base[1, 1],
        base[:1, 1],
        base[:0],
        base[1, :1].expand(5),
        base.conj(),
    ):
        back = round_trip(tensor, as_numbers)
        assert (back.dtype, back.shape, back.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


def test_tensor_data_is_row_major_and_little_endian():
    expected = pb.Tensor(dtype="int16", shape=[2, 2], data=struct.pack("<4h", 1, 3, 2, 4))
    assert written(torch.tensor([[1, 2], [3, 4]], dtype=torch.int16).T).tensor == expected
    assert written(np.array([[1, 2], [3, 4]], ">i2").T).tensor == expected


def test_json_needs_no_dtype():
    text = '{"args": [{"tensor": {"shape": [2], "floats": [1, 2]}}, {"tensor": {"ints": [7]}}]}'
    floats, ints = values.Request(json_format.Parse(text, pb.CallRequest()).SerializeToString()).args
    torch.testing.assert_close((floats, ints), (torch.tensor([1.0, 2.0]), torch.tensor(7)))


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        ({"dtype": "float32", "shape": [2], "data": b"1234"}, "takes 8 bytes, not 4"),
        ({"dtype": "float32", "shape": [1 << 40]}, "bytes, not 0"),
        ({"dtype": "float32", "shape": [0, 1 << 63]}, "too large"),
        ({"floats": [1, 2]}, r"shape \[\] takes 1 numbers, not 2"),
        ({"data": b"1234"}, "needs a dtype"),
        ({"dtype": "qint8", "data": b"1"}, "needs a dtype"),
        ({"floats": [1], "ints": [1]}, "more than one"),
        ({"dtype": "int32", "floats": [1.5]}, "go in ints"),
        ({"dtype": "uint8", "ints": [256]}, "from 0 to 255"),
        ({"dtype": "bool", "data": b"\2"}, "0 or 1"),
    ],
)
def test_a_malformed_tensor_is_refused(tensor, complaint):
    with pytest.raises(aiorpc.SerializationError, match=complaint):
        read(tensor=tensor)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_random_tensors_give_a_value_or_a_typed_error():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        field = rng.choice(["data", "floats", "ints"])
        content = bytes(rng.choices([0, 1, 200], k=rng.choice([0, 1, 2, 4, 8])))
        shape = rng.choices([0, 1, 1, 2, 4, 1 << 62], k=rng.randrange(3))
        message = {"dtype": rng.choice(list(DTYPES)), "shape": shape}
        try:
            tensor = read(tensor={**message, field: content if field == "data" else list(content)})
        except aiorpc.SerializationError:
            continue
        accepted += 1
        assert list(written(tensor).tensor.shape) == shape
    assert accepted > 100


@pytest.mark.parametrize(
    "result", [2**63, "\ud800", {"\ud800": 1}, {(1,): 2}, {1: 0, "1": 0}, torch.eye(2).to_sparse()], ids=ascii
)
def test_a_result_without_a_form_is_refused(result):
    with pytest.raises(aiorpc.SerializationError, match="not a Value"):
        written(result)


def test_the_deepest_result_can_still_be_parsed():
    nested = torch.ones(1)
    for _ in range(values.MAX_DEPTH):
        nested = {"k": nested}
    assert round_trip(nested) == nested
    with pytest.raises(aiorpc.LimitExceeded):
        written([nested])


def test_an_expanded_result_is_measured_before_it_is_made():
    with pytest.raises(aiorpc.LimitExceeded, match="Exchange"):
        written(torch.zeros(1).expand(1 << 40))


def test_values_are_counted(monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 3)
    assert round_trip([1, 2]) == [1, 2]
    with pytest.raises(aiorpc.LimitExceeded):
        written([1, 2, 3])
    with pytest.raises(aiorpc.LimitExceeded):
        read(list={"items": [{}, {}, {}]})
