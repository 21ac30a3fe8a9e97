"""Events as a table, and as a trace for Perfetto."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from aiorpc.profiler.events import Event

_PARTS = ("encode", "wire", "queue", "run", "decode")


def table(events: Sequence[Event]) -> str:
    groups: dict[tuple[str, ...], list[Event]] = defaultdict(list)
    for event in events:
        groups[event.kind, event.function, event.caller, event.callee].append(event)
    rows = [
        ["kind", "function", "caller", "callee", "count", "failed", "total ms", *_PARTS, "sent", "received"]
    ]
    for key, group in sorted(groups.items(), key=lambda item: -sum(event.duration for event in item[1])):
        times = (sum(getattr(event, part) for event in group) for part in ("duration", *_PARTS))
        sizes = (sum(getattr(event, part) for event in group) for part in ("bytes_sent", "bytes_received"))
        failed = sum(event.outcome not in ("ok", "unfinished") for event in group)
        rows.append(
            [*key, str(len(group)), str(failed), *(f"{t * 1e3:.2f}" for t in times), *map(_size, sizes)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at < 4 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


class _Tracks:
    """A process for each worker. Slices on one track must nest, so ones that overlap get a track each."""

    def __init__(self) -> None:
        self.metadata: list[dict[str, Any]] = []
        self._pids: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], list[list[int]]] = defaultdict(list)  # Track id, and busy until.

    def place(self, worker: str, role: str, start: int, end: int) -> dict[str, int]:
        """Call it in order of `start`."""
        if worker not in self._pids:
            self._pids[worker] = pid = len(self.metadata) + 1
            self.metadata.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker}})
        pid, lanes = self._pids[worker], self._lanes[worker, role]
        lane = next((lane for lane in lanes if lane[1] < start), None)
        if lane is None:
            lanes.append(lane := [len(self.metadata) + 1, end])
            name = {"name": role}
            self.metadata.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": lane[0], "args": name})
        lane[1] = end
        return {"pid": pid, "tid": lane[0]}


def chrome_trace(events: Sequence[Event]) -> dict[str, Any]:
    tracks = _Tracks()
    calls = {e.id: tracks.place(e.caller, "calls", *_interval(e.start, e.duration)) for e in events}
    entries: list[dict[str, Any]] = []
    for event in events:
        details: dict[str, Any] = {f"{part}_ms": round(getattr(event, part) * 1e3, 3) for part in _PARTS}
        for key in ("id", "parent", "callee", "outcome", "bytes_sent", "bytes_received"):
            details[key] = getattr(event, key)
        interval = _interval(event.start, event.duration)
        entries.append(_slice(f"{event.kind} {event.function}", "call", interval, calls[event.id], details))
    handled = [event for event in events if event.handler_start is not None]
    for event in sorted(handled, key=lambda event: event.handler_start or 0.0):
        entries += _handler(event, calls[event.id], tracks)
    sections = [(section, event.callee) for event in events for section in event.sections]
    for section, worker in sorted(sections, key=lambda pair: pair[0].start):
        interval = _interval(section.start, section.duration)
        entries.append(
            _slice(section.name, "section", interval, tracks.place(worker, section.row, *interval), {})
        )
    return {"traceEvents": tracks.metadata + entries, "displayTimeUnit": "ms"}


def _handler(event: Event, call_track: dict[str, int], tracks: _Tracks) -> Iterator[dict[str, Any]]:
    interval = _interval(event.handler_start or 0.0, event.handler_duration or 0.0)
    track = tracks.place(event.callee, "handlers", *interval)
    name = event.function if event.kind in ("call", "remote", "stream") else f"{event.kind} {event.function}"
    yield _slice(name, "handler", interval, track, {"id": event.id, "caller": event.caller})
    for operator in event.operators:
        yield _slice(operator.name, "operator", _interval(operator.start, operator.duration), track, {})
    arrow = {"name": "request", "cat": "request", "id": event.id}
    yield {**arrow, **call_track, "ph": "s", "ts": _interval(event.start, 0)[0] / 1e3}
    yield {**arrow, **track, "ph": "f", "bp": "e", "ts": interval[0] / 1e3}


def _interval(start: float, duration: float) -> tuple[int, int]:
    """In whole nanoseconds, or rounding could make a slice stick out of its parent."""
    return round(start * 1e9), round((start + duration) * 1e9)


def _slice(name: str, category: str, interval: tuple[int, int], track: Any, args: Any) -> dict[str, Any]:
    start, end = interval
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "ts": start / 1e3,
        "dur": (end - start) / 1e3,
        "args": args,
        **track,
    }
