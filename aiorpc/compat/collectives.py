"""Each worker hands a value to the one with the first name, and is answered when all have."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import aiorpc
from aiorpc.compat import _core, agent, handlers

Round = tuple[tuple[str, ...], int]  # Who takes part, and how often they have met before.


class _Meetings:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, ...]] = Counter()
        self.open: dict[Round, tuple[dict[str, Any], aiorpc.Future[dict[str, Any]]]] = {}


_lock = threading.Lock()


def _meetings() -> _Meetings:
    return vars(agent.current()).setdefault("meetings", _Meetings())


def all_gather(value: Any, names: Iterable[str] | None, timeout: float) -> dict[str, Any]:
    current = agent.current()
    members = tuple(sorted(set(names or current.group.names)))
    if current.me.name not in members:
        raise RuntimeError(
            f"{current.me.name} is not among the workers that are to meet: {', '.join(members)}"
        )
    meetings = _meetings()
    with _lock:
        meetings.counts[members] += 1
        key = members, meetings.counts[members]
    leader = current.client(current.worker(members[0]), timeout)
    gathered = leader.call("gather", key, current.me.name, value).wait()
    if gathered is None:
        with _lock:
            meetings.counts[members] -= 1  # The others will not count this one.
        raise aiorpc.LimitExceeded(f"{_core.MAX_OPEN_BARRIERS} earlier barriers are unfinished")
    return gathered


@handlers.service.expose
def gather(key: Round, name: str, value: Any) -> aiorpc.Future[dict[str, Any]] | None:
    """It returns a future, so that those who wait hold no thread. None refuses the round."""
    meetings = _meetings()
    with _lock:
        if key not in meetings.open and len(meetings.open) >= _core.MAX_OPEN_BARRIERS:
            return None
        values, complete = meetings.open.setdefault(key, ({}, aiorpc.Future()))
        values[name] = value
        if len(values) == len(key[0]):
            del meetings.open[key]
            complete.set_result(values)
    own: aiorpc.Future[dict[str, Any]] = aiorpc.Future()  # One caller's timeout must not cancel it for all.
    _core.when_done(complete, lambda done: own.set_result(done.value()))
    return own
