"""The device map. The meta device stands in for a GPU where there is none."""

import pytest
import torch

import aiorpc
from aiorpc import SerializationError
from tests.codec.support import assert_same, decode, encode, round_trip
from tests.support import TOKEN

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tensor_goes_to_the_device_that_the_map_names(size):
    tensor = torch.ones(size, 2).t()
    value = [tensor, tensor[:, 1:], torch.nn.Parameter(torch.ones(size))]
    for sent, arrived in zip(value, round_trip(value, device_map={"cpu": "meta"}), strict=True):
        assert arrived.is_meta and type(arrived) is type(sent)
        assert (arrived.shape, arrived.stride()) == (sent.shape, sent.stride())


def test_a_receiver_uses_no_device_outside_its_map():
    with pytest.raises(SerializationError, match="meta, which is not in the device_map"):
        decode(encode(torch.ones(2), device_map={"cpu": "meta"}))


def cuda_values():
    matrix = torch.rand(300, 300, device="cuda:0")
    views = [matrix, matrix.t(), matrix[:, 3], matrix[0].expand(2, 300), matrix[1, 1], matrix[:0]]
    return [*views, matrix.bfloat16(), (matrix > 0.99).to_sparse()]


@needs_cuda
def test_a_cuda_tensor_arrives_on_the_cpu_without_a_map():
    for tensor in cuda_values():
        assert_same(round_trip(tensor), tensor.cpu())


@needs_cuda
def test_cuda_tensors_keep_their_bits_and_their_overlap_under_a_map():
    values = cuda_values()
    arrived = round_trip(values, device_map={"cuda:0": "cuda:0"})
    assert_same(arrived, values)
    arrived[0].zero_()
    assert not arrived[2].any() and values[2].any()


@needs_cuda
def test_a_snapshot_waits_for_the_work_that_is_queued_on_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 24, device="cuda:0")
        for _ in range(200):
            tensor += 1
        assert (round_trip(tensor) == 200).all()


@needs_cuda
async def test_results_come_back_through_the_map(workers):
    options = {"token": TOKEN, "allow_code": True, "device_map": {"cpu": "cuda:0"}}
    async with aiorpc.connect(workers[0].address, **options) as client:
        device, doubled = await client.call(lambda x: (x.device, 2 * x), torch.ones(2))
    assert device == torch.device("cuda:0")
    assert_same(doubled, torch.full((2,), 2.0))
