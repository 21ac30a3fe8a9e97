import asyncio

import pytest

from aiorpc import loops
from aiorpc.transport import polling


@pytest.mark.parametrize(
    ("seconds", "answer_takes", "polls"),
    [(0.001, 0.0005, True), (0.001, 0.01, False), (0, 0.0005, False)],
    ids=["quick answers", "slow answers", "turned off"],
)
async def test_the_loop_polls_only_while_answers_are_quick(monkeypatch, seconds, answer_takes, polls):
    now, yields = [1.0], []
    monkeypatch.setattr(polling, "monotonic", lambda: now[0])
    monkeypatch.setattr(polling, "_yield_core", lambda: yields.append(now[0]))
    monkeypatch.setattr(polling, "_spinners", {})
    home = loops.nearest()
    connection = polling.Polling(home, seconds)
    for _ in range(20):
        connection.on_write()
        await asyncio.sleep(0)
        now[0] += answer_takes
        connection.on_read()
    assert bool(yields) == polls

    now[0] += 1
    yields.clear()
    await asyncio.sleep(0)
    assert yields == []
