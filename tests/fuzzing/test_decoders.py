"""A short, seeded run of what scripts/fuzz does at length."""

from random import Random

import pytest

from tests.fuzzing import frames, lessons, sessions, stock, values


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


async def test_damaged_lessons_end_in_replies_or_a_goodbye_and_leave_nothing():
    seeds = await lessons.seeds()
    for seed, count in zip(seeds, (7, 5), strict=True):
        replies = [each.reply for each in await lessons.check(seed, is_sound=True) if each.HasField("reply")]
        assert len(replies) == count and not any(each.HasField("failure") for each in replies)
    ends = [(await lessons.check(parts))[-1] for parts in damaged(lessons, seeds, 80)]
    assert any("no bundle has brought" in each.goodbye.failure.message for each in ends)


@pytest.mark.filterwarnings("ignore")
async def test_a_damaged_stock_request_gets_a_status_that_says_why():
    async with stock.checker() as check:
        assert {await check(parts) for parts in stock.seeds()} == {"OK"}
        statuses = {await check(parts) for parts in damaged(stock, stock.seeds(), 300)}
    assert {"OK", "INVALID_ARGUMENT", "NOT_FOUND"} <= statuses


async def test_a_damaged_session_harms_no_other():
    async with sessions.checker() as check:
        assert await check(sessions.seeds()[0]) == {"hello", "resume"}
        for parts in damaged(sessions, sessions.seeds(), 60):
            await check(parts)
