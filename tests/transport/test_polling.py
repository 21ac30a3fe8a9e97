import asyncio

import pytest

from aiorpc.concurrency import loops
from aiorpc.transport import polling


@pytest.mark.parametrize(
    ("seconds", "wait", "work", "idle", "polls"),
    [
        (1, 0.4, 0.1, 0, True),
        (1, 0.6, 0.6, 0, True),
        (1, 0.7, 0.3, 0, False),
        (1, 0.4, 0.2, 0.4, False),
        (1, 10, 10, 0, False),
        (0, 0.4, 0.1, 0, False),
    ],
    ids=["quick answers", "much work", "a steady worker", "a steady caller", "slow answers", "turned off"],
)
async def test_the_loop_polls_only_while_calls_come_back_to_back(
    monkeypatch, seconds, wait, work, idle, polls
):
    now, cpu, yields = [1.0], [0.0], []
    monkeypatch.setattr(polling, "monotonic", lambda: now[0])
    monkeypatch.setattr(polling, "process_time", lambda: cpu[0])
    monkeypatch.setattr(polling, "_yield_core", lambda: yields.append(now[0]))
    monkeypatch.setattr(polling, "_spinners", {})
    connection = polling.Polling(loops.nearest(), seconds)
    for _ in range(20):
        connection.begin_round()
        await asyncio.sleep(0)
        now[0] += wait
        connection.on_read()
        now[0] += work + idle
        cpu[0] += work
    assert bool(yields) == polls

    now[0] += 2
    yields.clear()
    await asyncio.sleep(0)
    assert yields == []
