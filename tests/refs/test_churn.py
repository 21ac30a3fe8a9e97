import gc

from benchmarks.ref_memory import cycles, refs_left
from tests.runtime.handlers import without_collector
from tests.support import both_lanes, eventually

CYCLES = 300


def count_objects():
    return len(gc.get_objects())


@both_lanes
async def test_creating_passing_and_dropping_refs_leaves_no_ref_and_no_object(workers):
    async def counts():
        assert await refs_left(workers) == 0
        return [count_objects(), *[await worker.call(count_objects) for worker in workers[:2]]]

    async def is_flat():
        return max(after - start for start, after in zip(before, await counts(), strict=True)) < CYCLES

    async with without_collector(*workers[:2]):
        await cycles(*workers[:2], 100)
        before = await counts()
        await cycles(*workers[:2], CYCLES)
        await eventually(is_flat, "less than one object a cycle", timeout=10)
