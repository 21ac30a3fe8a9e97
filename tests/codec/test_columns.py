"""Long containers arrive as they would item by item, under the same limits."""

import dataclasses
import enum
import gc
import itertools
import sys
from random import Random

import numpy as np
import pytest
import torch

import aiorpc
from aiorpc import LimitExceeded, Limits, SerializationError, trees
from aiorpc.codec import decode_plain, memory
from aiorpc.v1 import payload_pb2 as pb
from tests.codec import samples
from tests.codec.support import assert_same, decode, encode, round_trip
from tests.support import TOKEN

with_and_without_code = pytest.mark.parametrize("allow_code", [False, True])


def in_columns(value, **options):
    return round_trip(value, reads_columns=True, **options)


@dataclasses.dataclass
class Sample:
    text: str
    tags: list


class Label(enum.IntEnum):
    CAT = 1


@with_and_without_code
def test_every_long_value_keeps_its_types_and_bits(allow_code):
    for value in samples.long_values():
        assert_same(in_columns(value, allow_code=allow_code), value)


@with_and_without_code
def test_random_long_values_come_back_the_same(allow_code):
    random = Random(0)
    for _ in range(150):
        value = samples.random_long_value(random)
        assert_same(in_columns(value, allow_code=allow_code), value)


@with_and_without_code
@pytest.mark.parametrize("count", [30, 5000])
def test_one_odd_item_among_ints_is_as_it_would_be_alone(count, allow_code):
    for odd in (True, 1.0, None, Label.CAT, np.int64(1), torch.tensor(1), 1 << 70, [1], (), Sample("", [])):
        expected = [*range(count), round_trip(odd, allow_code=allow_code)]
        assert_same(in_columns([*range(count), odd], allow_code=allow_code), expected)


@with_and_without_code
def test_python_does_not_visit_the_items(allow_code):
    def calls_for(count):
        value = [{"id": n, "text": str(n), "span": (n, n / 2), "ids": [n] * (n % 3)} for n in range(count)]
        value = [value, list(range(count)), [np.ones(n % 5) for n in range(count)], dict(enumerate(value))]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            in_columns(value, allow_code=allow_code)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_for(20_000) < 1.5 * calls_for(5000) < 10_000


@with_and_without_code
@pytest.mark.parametrize("row", [[1], list(range(200)), {"a": 1}, [[1]]])
def test_a_container_that_appears_twice_arrives_as_two(row, allow_code):
    found = in_columns([row] * 40, allow_code=allow_code)
    assert found == [row] * 40 and len(set(map(id, found))) == 40


def test_objects_keep_what_they_share_or_become_dicts():
    tags = ["a"]
    value = [Sample(str(n), tags) for n in range(40)]
    found, first = in_columns((value, value[0]), allow_code=True)
    assert found == value and found[0] is first and found[1].tags is first.tags
    assert in_columns(value) == [{"text": str(n), "tags": ["a"]} for n in range(40)]
    with pytest.raises(SerializationError, match=r"value\[40\]"):
        in_columns([*value, slice(1)])


def test_small_arrays_have_memory_of_their_own_unless_they_shared_it():
    value = [np.zeros(4) for _ in range(40)]
    assert all(each.flags.owndata and each.flags.writeable for each in in_columns(value))
    for alias in (value[7], value[7][1:], torch.from_numpy(value[7])):
        found, found_alias = in_columns((value, alias))
        found_alias[-1] = 5
        assert found[7][-1] == 5
    assert memory.address_of(value[0][1:]) == value[0].ctypes.data + 8


@with_and_without_code
def test_depth_counts_as_it_does_item_by_item(allow_code):
    def fits(value, depth, sends, reads):
        try:
            limits = [Limits(max_depth=depth if is_low else 100) for is_low in (not reads, reads)]
            encoded = encode(
                value, limits=limits[0], reads_columns=sends, allow_code=allow_code and not reads
            )
            decode(encoded, limits=limits[1], allow_code=allow_code)
        except LimitExceeded:
            return False
        return True

    values = [each for each in samples.long_values() if not trees.leaves(each, np.ndarray | np.generic)]
    for value, depth, reads in itertools.product(
        [*values, [*range(5000), [[1]]]], range(1, 5), [False, True]
    ):
        assert fits(value, depth, True, reads) == fits(value, depth, False, reads), (value, depth, reads)


def test_a_long_value_that_contains_itself_needs_code():
    wide = []
    wide += [wide] * 100_000
    nodes = [{"id": n} for n in range(50)]
    for node in nodes:
        node["others"] = nodes[:3]
    family = Sample("", [])
    family.tags += [Sample(family, []) for _ in range(30)]
    for value in (wide, nodes, family):
        with pytest.raises(LimitExceeded, match="contains itself"):
            in_columns(value)
    found = in_columns(nodes, allow_code=True)
    assert found[9]["others"][0] is found[0]


@pytest.mark.parametrize(
    "value", [["x" * (1 << 20)] * (1 << 20), [[0] * (1 << 20)] * (1 << 20), [b"x" * 999] * 9999], ids=len
)
@with_and_without_code
def test_a_value_over_the_limit_is_refused_before_it_is_copied(value, allow_code):
    with pytest.raises(LimitExceeded, match="max_message_bytes"):
        encode(value, reads_columns=True, allow_code=allow_code, limits=Limits(max_message_bytes=1 << 22))


def test_arrays_count_as_tensors_on_both_sides():
    value, few = [np.ones(1) for _ in range(50)], Limits(max_tensors=49)
    with pytest.raises(LimitExceeded, match="max_tensors"):
        encode(value, reads_columns=True, limits=few)
    with pytest.raises(LimitExceeded, match="max_tensors"):
        decode(encode(value, reads_columns=True), limits=few)


@pytest.mark.parametrize("kind", [set, dict.fromkeys])
def test_keys_that_were_chosen_to_collide_are_refused(kind):
    keys = [n * (2**61 - 1) for n in range(1500)]
    with pytest.raises(SerializationError, match="hashes"):
        in_columns([kind(keys), *(kind([n]) for n in range(30))])


def test_a_column_hides_no_slow_number_and_no_bad_shape():
    decimal = pb.Payload(
        nodes=bytes([pb.NODE_EVERYDAY, pb.NODE_COLUMN, pb.NODE_LIST, pb.NODE_STR]),
        ints=[0, 1, 1],
        blobs=[b"decimal", b"only", b"", b"", b"1e10000000"],
    )
    colliding = [(n * (2**61 - 1)).to_bytes(12, "little") for n in range(200_000)]
    shapes = pb.Payload(
        nodes=bytes([pb.NODE_COLUMN, pb.NODE_LIST, *[pb.NODE_BIG_INT] * len(colliding)]),
        ints=[0, 1, len(colliding)],
        blobs=[b"arrays", b"\1" * (1 + len(colliding)), b"<f4 ", *colliding],
    )
    for payload in (decimal, shapes):
        with pytest.raises(SerializationError):
            decode_plain(payload.SerializeToString())


def test_the_collector_is_left_as_it_was():
    value = [[n] for n in range(50_000)]
    assert in_columns(value) == value and gc.isenabled()
    gc.disable()
    try:
        assert in_columns(value) == value and not gc.isenabled()
    finally:
        gc.enable()


def test_a_receiver_that_has_not_announced_them_gets_none():
    for value in samples.long_values():
        payload = pb.Payload.FromString(encode(value, allow_code=True).payload)
        assert pb.NODE_COLUMN not in payload.nodes and not payload.pickle_row


async def test_a_connection_uses_them(workers):
    value = [n % 100 for n in range(3000)]
    async with aiorpc.connect(workers[0].address, token=TOKEN) as client:
        before = (await client.stats())["bytes_received"]
        assert await client.call(list, value) == value
        assert (await client.stats())["bytes_received"] - before < 1.3 * len(value)
