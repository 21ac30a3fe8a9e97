"""Remembered structures give what the encoder and a first parse give."""

from random import Random

import pytest
import torch

from aiorpc import LimitExceeded, Limits, SerializationError, codec
from aiorpc.codec import encoder, templates
from aiorpc.v1 import payload_pb2 as pb

OPTIONS = codec.Options(allow_code=True)


def random_value(random, depth=3):
    leaves = [
        *(
            None,
            True,
            False,
            0,
            1,
            -(2**63),
            0.0,
            -0.0,
            1.0,
            "",
            "\ud800",
            "a",
            len,
            torch.nn.Linear,
            codec.Reference(),
        ),
        torch.ones(
            [random.randrange(3) for _ in range(random.randrange(3))],
            dtype=random.choice([torch.int8, torch.bfloat16]),
        ),
        torch.rand(random.choice([2, 1 << 14]), requires_grad=random.random() < 0.5),
    ]
    if not depth or random.random() < 0.3:
        return random.choice(leaves)
    items = [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    return random.choice([items, tuple(items), dict(zip([True, "k", 2], items, strict=False))])


def test_a_template_writes_what_the_encoder_does():
    random, filled = Random(0), 0
    for value in (random_value(random) for _ in range(2000)):
        if (quick := templates.fill(value, OPTIONS)) is not None:
            full = encoder._Encoder(OPTIONS).encode(value)
            assert str(pb.Payload.FromString(quick.payload)) == str(pb.Payload.FromString(full.payload))
            assert [each.view() for each in quick.buffers] == [each.view() for each in full.buffers]
            assert (quick.size, quick.refs) == (len(quick.payload) + full.size - len(full.payload), full.refs)
            assert list(map(id, quick.differentiable)) == list(map(id, full.differentiable))
            filled += 1
    assert filled > 1000


def test_what_a_key_does_not_show_is_left_to_the_encoder():
    dense, empty, freed, hooked = (
        torch.ones(4),
        torch.ones(0),
        torch.ones(4),
        torch.ones(4, requires_grad=True),
    )
    freed.untyped_storage().resize_(8)
    hooked.register_hook(print)
    unusual = [
        *(
            (dense, dense),
            (dense, dense[2:]),
            (empty, empty),
            freed,
            hooked,
            dense.to_sparse(),
            dense.to("meta"),
        ),
        *(
            dense.view(2, 2).t(),
            dense.cfloat().conj(),
            torch.ones(1).cfloat().conj().imag,
        ),
        *(
            torch.nn.Parameter(dense),
            torch.quantize_per_tensor(dense, 1, 0, torch.qint8),
            lambda: 0,
            (len, abs),
        ),
    ]
    assert templates.fill((dense, len), OPTIONS) is not None
    assert [each for each in unusual if templates.fill(each, OPTIONS) is not None] == []


@pytest.mark.parametrize("limit", [{"max_depth": 1}, {"max_tensors": 1}, {"max_message_bytes": 20}])
def test_a_remembered_structure_still_meets_the_limits_and_the_policy(limit):
    value, strict = [[(torch.ones(4), torch.ones(4))]], codec.Options(limits=Limits(**limit))
    payload = codec.encode(value, OPTIONS).payload
    codec.Decoder(payload, (), OPTIONS).value(())
    with pytest.raises(LimitExceeded):
        codec.encode(value, strict)
    if "max_message_bytes" not in limit:  # The runtime checks that one.
        with pytest.raises(LimitExceeded):
            codec.Decoder(payload, (), strict).value(())
    codec.encode([len], OPTIONS)
    with pytest.raises(SerializationError, match="allow code"):
        codec.encode([len], codec.Options())


def test_values_of_one_structure_share_nothing():
    payloads = [codec.encode({"a": [torch.full((2,), step)], "b": set()}, OPTIONS).payload for step in (1, 2)]
    first = codec.Decoder(payloads[0], (), OPTIONS).value(())
    first["a"].append(None)
    first["b"].add(None)
    second = codec.Decoder(payloads[1], (), OPTIONS).value(())
    assert (first["a"][0].tolist(), [each.tolist() for each in second["a"]], second["b"]) == (
        [1, 1],
        [[2, 2]],
        set(),
    )
