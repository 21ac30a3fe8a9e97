"""A short, seeded run of what scripts/fuzz does at length."""

from random import Random

import pytest

from tests.fuzzing import frames, values


def damaged(target, seeds, count):
    random = Random(0)
    for _ in range(count):
        parts = random.choice(seeds)
        for _ in range(random.randint(1, 3)):
            parts = target.mutate(random, parts)
        yield parts


@pytest.mark.filterwarnings("ignore")  # NumPy and torch object to some of the names that come up.
def test_a_damaged_value_is_a_sound_value_or_a_typed_error():
    seeds = values.seeds()
    assert all(map(values.check, seeds))
    assert set(map(values.check, damaged(values, seeds, 10_000))) == {True, False}


@pytest.mark.filterwarnings("ignore")
async def test_damaged_frames_end_in_replies_or_a_goodbye_and_leave_nothing():
    outcomes = set()
    for parts in damaged(frames, await frames.seeds(), 600):
        for envelope in await frames.check(parts):
            if body := envelope.WhichOneof("body"):
                outcomes.add(
                    (body, any(each.HasField("failure") for each in (envelope.reply, envelope.goodbye)))
                )
    assert {("reply", False), ("reply", True), ("item", False), ("goodbye", True)} <= outcomes
