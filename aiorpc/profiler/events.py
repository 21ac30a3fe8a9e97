"""Records from many clocks, as events on one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aiorpc.codec import decode_plain
from aiorpc.profiler.spans import Record


@dataclasses.dataclass(frozen=True)
class Operator:
    """A torch operator that a handler ran."""

    name: str
    start: float
    duration: float


@dataclasses.dataclass(frozen=True)
class Section:
    """A placed module's forward, or a stage's work on one microbatch."""

    name: str
    row: str
    start: float
    duration: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """One request. Times are seconds, and moments count from the start of the profile."""

    id: int
    parent: int | None
    """The id of the event whose handler made this request."""
    kind: str
    """One of "call", "remote", "fetch", "stream", "backward", or "post" between a pipeline's stages."""
    function: str
    caller: str
    callee: str
    outcome: str
    """One of "ok", "cancelled" and "unfinished", or the name of the error's type."""
    bytes_sent: int
    bytes_received: int
    start: float
    duration: float
    encode: float
    """Of the arguments and of the result, as is `decode`. The five parts add up to `duration`."""
    wire: float
    queue: float
    run: float
    decode: float
    handler_start: float | None
    """When the callee took the request from its queue; None if it never said."""
    handler_duration: float | None
    operators: tuple[Operator, ...]
    sections: tuple[Section, ...] = ()


class _Node(NamedTuple):
    record: Record
    children: list[_Node]
    operators: list[tuple[str, int, int]]
    dropped: int
    sections: list[tuple[str, str, int, int]]


def build(records: Iterable[Record], origin: int) -> tuple[list[Event], int]:
    """Returns the events in order of their start, and how many calls the workers left out."""
    roots = [_unpack(record) for record in records]
    builder = _Builder(_clock_offsets(roots))
    for root in roots:
        builder.add(root, None, -origin, (root.record.times[0] - origin, root.record.times[3] - origin))
    return sorted(builder.events, key=lambda event: event.start), sum(node.dropped for node in _walk(roots))


def _unpack(record: Record) -> _Node:
    if record.details:
        try:
            nested, operators, dropped, *sections = decode_plain(record.details)
            return _Node(record, [_unpack(Record(*each)) for each in nested], operators, dropped, sections)
        except (RuntimeError, TypeError, ValueError):
            pass  # A worker of another version; the call's own times still stand.
    return _Node(record, [], [], 0, [])


def _walk(nodes: list[_Node]) -> Iterator[_Node]:
    for node in nodes:
        yield node
        yield from _walk(node.children)


def _offset_bounds(record: Record) -> tuple[int, int]:
    """What may be added to the callee's clock to get the caller's: no message arrives before it is sent."""
    _, encoded, received, _ = record.times
    return encoded - record.remote_times[0], received - record.remote_times[-1]


def _clock_offsets(roots: list[_Node]) -> dict[tuple[str, str], int]:
    bounds: dict[tuple[str, str], tuple[int, int]] = {}
    for record in (node.record for node in _walk(roots) if len(node.record.remote_times) == 5):
        low, high = _offset_bounds(record)
        earlier = bounds.get((record.caller, record.callee), (low, high))
        bounds[record.caller, record.callee] = max(low, earlier[0]), min(high, earlier[1])
    # Processes on one host share a clock.
    return {pair: 0 if low <= 0 <= high else (low + high) // 2 for pair, (low, high) in bounds.items()}


class _Builder:
    def __init__(self, offsets: dict[tuple[str, str], int]) -> None:
        self.events: list[Event] = []
        self._offsets = offsets
        self._ids = itertools.count(1)

    def add(self, node: _Node, parent: int | None, shift: int, within: tuple[int, int]) -> None:
        """`shift` takes the caller's clock to the profile's. What outlasts its parent is cut off."""
        record, event_id = node.record, next(self._ids)
        start, encoded, received, end = (_clamp(time + shift, *within) for time in record.times)
        received = min(received, end)
        arrived = dequeued = decoded = ran = packed = received
        is_timed = len(record.remote_times) == 5
        if is_timed:
            # Clocks drift, so the offset that suits most calls may need a nudge for this one.
            shift += _clamp(self._offsets[record.caller, record.callee], *_offset_bounds(record))
            moments = (_clamp(time + shift, encoded, received) for time in record.remote_times)
            arrived, dequeued, decoded, ran, packed = itertools.accumulate(moments, max)
        spans = [
            (name, _clamp(first + shift, decoded, ran), _clamp(last + shift, decoded, ran))
            for name, first, last in node.operators
        ]
        sections = [
            (name, row, _clamp(first + shift, decoded, ran), _clamp(last + shift, decoded, ran))
            for name, row, first, last in node.sections
        ]
        self.events.append(
            Event(
                id=event_id,
                parent=parent,
                kind=record.kind,
                function=record.function,
                caller=record.caller,
                callee=record.callee,
                outcome=record.outcome,
                bytes_sent=record.bytes_sent,
                bytes_received=record.bytes_received,
                start=start / 1e9,
                duration=(end - start) / 1e9,
                encode=(encoded - start + packed - ran) / 1e9,
                wire=(arrived - encoded + received - packed) / 1e9,
                queue=(dequeued - arrived) / 1e9,
                run=(ran - decoded) / 1e9,
                decode=(decoded - dequeued + end - received) / 1e9,
                handler_start=dequeued / 1e9 if is_timed else None,
                handler_duration=(packed - dequeued) / 1e9 if is_timed else None,
                operators=tuple(
                    Operator(name, first / 1e9, (last - first) / 1e9)
                    for name, first, last in sorted(spans, key=lambda span: (span[1], -span[2]))
                ),
                sections=tuple(
                    Section(name, row, first / 1e9, (last - first) / 1e9)
                    for name, row, first, last in sections
                ),
            )
        )
        for child in node.children:
            self.add(child, event_id, shift, (start, end))


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
