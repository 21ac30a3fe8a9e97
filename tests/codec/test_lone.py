"""The shortcut for one small tensor must be invisible."""

import pytest
import torch

from aiorpc.codec import Decoder, Options, encode, lone

OPTIONS = Options()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 5), (2000,)])
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: (tensor,)], ids=["bare", "tuple"])
def test_it_writes_and_reads_what_the_full_codec_does(dtype, shape, wrap, monkeypatch):
    first, second = (wrap((torch.rand(shape) * 9).to(dtype)) for _ in range(2))
    payloads = [lone.encode(value, OPTIONS) for value in (first, second)]
    Decoder(payloads[0], (), OPTIONS).value(())
    received = lone.decode(payloads[1])
    assert type(received) is type(second)
    torch.testing.assert_close(received, second, rtol=0, atol=0)
    monkeypatch.setattr(lone, "encode", lambda *_: None)
    assert encode(second, OPTIONS).payload == payloads[1]


def test_another_payload_of_the_same_length_is_not_mistaken_for_it():
    known, other = (encode(torch.ones(shape), OPTIONS).payload for shape in ((2, 3), (3, 2)))
    Decoder(known, (), OPTIONS).value(())
    assert len(known) == len(other)
    assert lone.decode(known).shape == (2, 3)
    assert lone.decode(other) is None


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(2, requires_grad=True),
        torch.ones(2, 2).t(),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(0),
        torch.ones(1 << 20),
        [torch.ones(2)],
    ],
)
def test_anything_else_takes_the_full_codec(value):
    assert lone.encode(value, OPTIONS) is None
