"""The value decoder. An input is a payload and its buffers."""

import math
from random import Random

import torch

from aiorpc import LimitExceeded, Limits, SerializationError, Unauthorized
from aiorpc.codec import Decoder, Options
from aiorpc.v1 import payload_pb2
from tests.codec import samples
from tests.codec.support import assert_same, buffer_of, encode, round_trip
from tests.fuzzing.forms import invent_payload
from tests.fuzzing.mutations import mutate_bytes, mutate_list, mutate_serialized

_OPTIONS = Options(limits=Limits(max_message_bytes=1 << 20), device_map={"cuda:0": "meta"})


def seeds():
    random, base = Random(0), torch.arange(24.0)
    values = [*samples.PLAIN, *samples.ARRAYS, *map(samples.tensor_named, samples.TENSORS)]
    values += [(base[2:9], base.view(4, 6).t(), base.numpy()[4:])]
    values += [samples.random_value(random) for _ in range(20)]
    messages = [encode(value, large=large) for value in values for large in (16, 1 << 20)]
    long = [*samples.long_values(), *(samples.random_long_value(random, 2) for _ in range(20))]
    messages += [encode(value, reads_columns=True) for value in long]
    messages = [each for each in messages if each.size < 1 << 16]
    return [[each.payload, *(bytes(buffer.view()) for buffer in each.buffers)] for each in messages]


def mutate(random, parts):
    if random.random() < 0.1:
        return [invent_payload(random)]
    payload, *buffers = parts or [b""]
    if buffers and random.random() < 0.25:
        mutate_list(random, buffers, lambda data: mutate_bytes(random, data))
    else:
        payload = mutate_serialized(random, payload, payload_pb2.Payload)
    return [payload, *buffers]


def check(parts):
    """Returns whether the input was a value."""
    try:
        decoder, value = _decode(parts)
    except (SerializationError, LimitExceeded, Unauthorized):
        return False
    # NumPy checks the bounds of the rows that arrive as arrays.
    tensors = [each for each in decoder.table.tensors if isinstance(each, torch.Tensor)]
    for tensor in tensors:
        _check_bounds(tensor.detach(), parts)
    # Memory that was never written would hardly come out the same twice.
    assert_same(_decode(parts)[1], value)
    if not any(each.is_meta and each.layout is not torch.strided for each in tensors):
        assert_same(round_trip(value, reads_columns=True), value)
    return True


def _decode(parts):
    payload, *buffers = parts or [b""]
    decoder = Decoder(payload, [buffer_of(data) for data in buffers], _OPTIONS)
    return decoder, decoder.value((), leaves=True)


def _check_bounds(tensor, parts):
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
        return
    if tensor.layout is not torch.strided:
        _check_indices(tensor)
    elif tensor.numel():
        storage = tensor.untyped_storage()
        reach = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        assert (tensor.storage_offset() + reach + 1) * tensor.element_size() <= storage.nbytes()
        held = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
        assert any(held in part for part in parts), "a tensor holds bytes that were not sent"


def _check_indices(tensor):
    if tensor.is_sparse:
        for indices, length in zip(tensor._indices().tolist(), tensor.shape, strict=False):
            assert all(0 <= index < length for index in indices)
        return
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    compressed = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    plain = tensor.col_indices() if by_rows else tensor.row_indices()
    length = tensor.shape[compressed.dim() - 1 + by_rows]
    assert all(0 <= index < length for index in plain.flatten().tolist())
    for starts in compressed.reshape(math.prod(compressed.shape[:-1]), compressed.shape[-1]).tolist():
        assert starts == sorted(starts) and (starts[0], starts[-1]) == (0, plain.shape[-1])
