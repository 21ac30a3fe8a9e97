"""Values other than tensors, with and without code."""

import collections
import dataclasses
import datetime
import enum
import re
import sys
import threading
import types
from random import Random

import numpy as np
import pytest
import torch

from aiorpc import LimitExceeded, SerializationError, Unauthorized
from tests.codec import samples
from tests.codec.support import assert_same, decode, encode, round_trip, with_code

Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Box:
    content: object


def test_plain_values_keep_their_types_and_bits():
    for value in samples.PLAIN:
        assert_same(round_trip(value), value)


@pytest.mark.parametrize("wrap", [lambda value: value, Box], ids=["bare", "pickled"])
def test_numpy_arrays_and_scalars_keep_their_dtypes_and_bits(wrap):
    for value in map(wrap, samples.ARRAYS):
        assert_same(round_trip(value, allow_code=wrap is Box), value)


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_array_arrives_as_a_writable_snapshot(size):
    array = np.zeros(size)
    encoded = encode(array)
    array += 1
    arrived = decode(encoded)
    assert not arrived.any()
    arrived += 2
    assert (array == 1).all()


def test_a_read_only_array_arrives_writable():
    assert round_trip(np.frombuffer(bytes(100_000), np.uint8)).flags.writeable


def test_a_view_of_some_fields_does_not_bring_the_others():
    table = np.array([(1, b"private")] * 3, [("id", "i4"), ("note", "S8")])
    encoded = encode([table[["id"]], table[["id"]][0]])
    assert b"private" not in encoded.payload and decode(encoded)[0]["id"].tolist() == [1, 1, 1]


def test_an_array_still_shares_memory_with_its_tensor():
    tensor = torch.zeros(6)
    tensor, array = round_trip((tensor, tensor.numpy()[2:]))
    array[0] = 5
    assert tensor.tolist() == [0, 0, 5, 0, 0, 0]


@pytest.mark.parametrize("large", [8, 64 << 10])
@pytest.mark.parametrize("allow_code", [False, True])
def test_random_values_come_back_the_same(large, allow_code):
    for seed in range(200):
        value = samples.random_value(Random(seed))
        value = Box(value) if allow_code else value
        assert_same(round_trip(value, large=large, allow_code=allow_code), value)


def test_without_code_mappings_dataclasses_and_named_tuples_arrive_plain():
    top = torch.arange(3).topk(1)
    value = [collections.OrderedDict(b=1, a=2), types.MappingProxyType({1: 2}), Box(Point(1, Box(2))), top]
    assert_same(round_trip(value), [{"b": 1, "a": 2}, {1: 2}, {"content": (1, {"content": 2})}, tuple(top)])


def test_with_code_every_type_is_kept():
    value = [collections.OrderedDict(b=1), Box(Point(1, 2)), Colour.RED, bytearray(b"a"), range(3), Box]
    value += [datetime.date(2020, 1, 1), torch.arange(3).topk(1), torch.sparse_coo, np.dtype("f4")]
    assert_same(with_code(value), value)


def test_an_array_of_objects_needs_code():
    array = np.array([{"a": 1}, None])
    assert with_code(array).tolist() == array.tolist()
    with pytest.raises(SerializationError, match="allow_code"):
        encode(array)


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (object(), "value:"),
        ({"batch": [1, (2, slice(3))]}, "value['batch'][1][1]:"),
        ([torch.ones(1), Box({3: print})], "value[1].content[3]:"),
        ({range(2): 1}, "value.keys()[range(0, 2)]:"),
    ],
    ids=["itself", "nested", "field", "key"],
)
def test_a_value_that_needs_code_is_refused_with_its_path(value, path):
    with pytest.raises(SerializationError, match=f"{re.escape(path)}.*allow_code"):
        encode(value)


def test_a_value_that_pickle_refuses_is_named_too():
    with pytest.raises(SerializationError, match=r"value\['a'\]\[1\].content: cannot pickle.*lock"):
        encode({"a": [Box(1), Box(threading.Lock())]}, allow_code=True)


def test_the_path_is_found_even_if_a_key_cannot_be_printed():
    class Mute:
        def __repr__(self):
            raise RuntimeError("no")

    with pytest.raises(SerializationError, match="Mute"):
        encode({Mute(): 1})


_unpickled = []


def _note_unpickling():
    _unpickled.append(True)


class Telltale:
    def __reduce__(self):
        return _note_unpickling, ()


def test_a_receiver_without_code_unpickles_nothing():
    encoded = encode(Telltale(), allow_code=True)
    with pytest.raises(Unauthorized, match="allow_code"):
        decode(encoded)
    assert not _unpickled
    decode(encoded, allow_code=True)
    assert _unpickled.pop()


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_pickle_that_fails_to_load_is_a_serialization_error():
    with pytest.raises(SerializationError, match="not a number"):
        with_code(Unreadable())


def test_a_value_that_contains_itself_needs_code():
    value = [torch.ones(2)]
    value.append({"self": value})
    arrived = with_code(value)
    assert arrived[1]["self"] is arrived and arrived[0].tolist() == [1, 1]
    with pytest.raises(LimitExceeded, match="contains itself"):
        encode(value)


@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys])
def test_keys_that_were_chosen_to_collide_are_refused(kind):
    colliding = [number * sys.hash_info.modulus for number in range(1100)]
    assert round_trip(kind(colliding[:1000])) == kind(colliding[:1000])
    assert round_trip(kind(range(-5000, 5000))) == kind(range(-5000, 5000))
    with pytest.raises(SerializationError, match="share their hashes"):
        round_trip(kind(colliding))
