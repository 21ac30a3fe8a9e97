"""The device map, with the meta device as its target. `tests/devices` has the rest."""

import pytest
import torch

from aiorpc import SerializationError
from tests.codec.support import decode, encode, round_trip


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
