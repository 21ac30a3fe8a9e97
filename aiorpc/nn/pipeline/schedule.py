"""A stage's own schedule for one step: a backward whenever it can, and otherwise a forward.

The first stage starts a microbatch only while fewer than a window are under way. That is the number of
stages, which gives 1F1B, and up to twice that where the links take long.
"""

from __future__ import annotations

import asyncio
import marshal
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiorpc import autograd
from aiorpc.autograd import Grads
from aiorpc.lowlevel import Section, add_note, current_request
from aiorpc.nn.pipeline.channels import Channel, Station
from aiorpc.nn.pipeline.feeds import Feed, Payload
from aiorpc.nn.pipeline.stage import Onward, Scalars, Stage
from aiorpc.nn.pipeline.weights import Expected, Weigher
from aiorpc.nn.splitting.paths import name_culprit
from aiorpc.rref import RRef

# After so long without work, a stage lets go of its module: another trainer's step may be waiting for that,
# while it holds the stage that this one waits for.
_PATIENCE = 0.05

# A round trip of this share of a microbatch's time, over the stages, is not worth the memory of another.
_NEGLIGIBLE = 0.2

_FORWARD, _BACKWARD, _ENDED = range(3)

Make = Callable[..., Any]  # Makes a `Program` from the module, the station and its own arguments.


class Order(NamedTuple):
    """What all stages are told of a step."""

    name: str
    pass_: Any  # The fields of a `Pass`, if the step has a backward.
    seed: int
    expected: Any  # The fields of an `Expected`.
    loss_fn: bytes  # Tells one from another.
    records: bool  # Whether the forwards leave graphs.


class _Note(NamedTuple):
    """The head of a letter."""

    kind: int
    microbatch: int
    route: list[int]  # The stages that it has visited, and not yet gone back through.
    seconds: float  # That it has spent at stages.
    share: float = 0.0
    finisher: int = -1


def run(
    module: Any, station: Station, order: Any, arguments: Any, targets: Any, make: Make, *args: Any
) -> Any:
    """The request for one stage. Only the first gets `arguments`."""
    order = Order(*marshal.loads(order))
    expected, program = Expected(*order.expected), make(module, station, *args)
    stage = Stage(program, order.seed, targets and Feed(targets), order.pass_ is not None, order.records)
    stage.rows = expected.rows
    if order.pass_ is not None:
        stage.weigher = Weigher(expected, program.probe, is_trusted=station.trusted == order.loss_fn)
    return _Schedule(station, stage, order, arguments and Feed(arguments)).start()


def run_backward(_module: Any, station: Station, stage: Stage, order: Any, seeds: dict[int, Grads]) -> Any:
    """The request for the backward of a step that had only forwards. `seeds` are for this stage's outputs."""
    return _Schedule(station, stage, Order(*marshal.loads(order)), None, seeds).start()


class _Schedule:
    def __init__(
        self, station: Station, stage: Stage, order: Order, feed: Feed | None, seeds: Any = None
    ) -> None:
        self._station, self._stage, self._order, self._feed = station, stage, order, feed
        self._request: Any = current_request.get()
        self._channel = Channel(station, order.name)
        self._count = len(stage.rows)
        self._has_forwards = seeds is None
        self._unended = self._count if seeds is None else len({index for index, _ in stage.graphs})
        self._forwards: deque[tuple[_Note, Payload, Scalars]] = deque()
        self._backwards: deque[tuple[_Note, Grads]] = deque()
        for index, own in (seeds or {}).items():
            self._backwards.append(
                (_Note(_BACKWARD, index, [*stage.outputs[index][0], station.index], 0), own)
            )
        self._shares: list[float] = []
        self._finisher = -1
        self._started: list[float] = []
        self._transit, self._busy = math.inf, 0.0
        stages = len(station.mailboxes)
        self._window = 2 * stages if order.pass_ is None else stages + min(station.in_transit, stages)
        self._keeps_graphs = order.pass_ is not None and autograd.Pass(*order.pass_).retain_graph

    def start(self) -> Any:
        result = self._work()
        return self._go_on() if result is None else result

    async def _go_on(self) -> Any:
        try:
            result = None
            while result is None:
                await self._channel.filled()
                result = await self._request.run_locked(self._work)
            return result
        finally:
            self._channel.close()

    def _work(self) -> dict[str, Any] | None:
        """Returns the step's result, or None if it has run out of patience."""
        try:
            if not self._stage.work(self._take_turns):
                return None
            self._channel.wait_for_delivery()
            self._check_wanted()
            result = self._end()
        except BaseException:
            self._channel.close()
            raise
        self._channel.close()
        return result

    def _check_wanted(self) -> None:
        if self._request.aborted is not None:
            raise asyncio.CancelledError

    def _take_turns(self) -> bool:
        while self._unended:
            if not self._take_turn():
                return False
        return True

    def _take_turn(self) -> bool:
        self._check_wanted()
        while not self._backwards and (letter := self._channel.take()) is not None:
            self._open(letter)
        under_way = len(self._started) - (self._count - self._unended)
        if self._backwards:
            self._backward(*self._backwards.popleft())
        elif self._forwards:
            self._forward(*self._forwards.popleft())
        elif self._feed and len(self._started) < self._count and under_way < self._window:
            self._started.append(now := time.monotonic())
            self._forward(_Note(_FORWARD, len(self._started) - 1, [], -now), self._feed.take(), {})
        elif self._unended:
            self._hold_gradients()
            if (letter := self._channel.take(_PATIENCE)) is None:
                return False
            self._open(letter)
        return True

    def _hold_gradients(self) -> None:
        """It takes a while, and so is put off until the stage has to wait or needs it."""
        if self._order.pass_ is not None and self._stage.held is None:
            self._stage.hold_gradients(autograd.Pass(*self._order.pass_))

    # While a note is at a stage, its `seconds` are less the time of its arrival.

    def _open(self, letter: tuple[bytes, Sequence[Any]]) -> None:
        head, data, rows, scalars = marshal.loads(letter[0])
        note = _Note(*(*head[:3], head[3] - time.monotonic(), *head[4:]))
        if note.kind == _FORWARD:
            self._forwards.append((note, (data, list(letter[1]), rows), scalars))
        elif note.kind == _BACKWARD:
            self._backwards.append((note, letter[1]))
        else:
            self._settle(note)

    def _send(self, stage: int, note: _Note, payload: Any = (b"", (), ()), scalars: Any = None) -> None:
        head = (*note[:3], note.seconds + time.monotonic(), *note[4:])
        data, leaves, rows = payload
        is_last = self._unended <= 1 and note.kind != _FORWARD
        self._channel.send(stage, marshal.dumps((head, data, rows, scalars)), tuple(leaves), is_last=is_last)

    def _compute(self, direction: str, note: _Note, work: Callable[..., Any], *args: Any) -> Any:
        began, row = time.monotonic(), f"stage {self._station.index}"
        try:
            with Section(f"{direction} {note.microbatch}", row):
                return work(note.microbatch, *args)
        except Exception as error:
            name_culprit(error)
            add_note(error, f"in the {direction} of microbatch {note.microbatch}, on {row}")
            raise
        finally:
            self._busy += time.monotonic() - began

    def _forward(self, note: _Note, given: Payload, scalars: Scalars) -> None:
        here = self._station.index
        result = self._compute("forward", note, self._stage.forward, note.route, given, scalars)
        note = _Note(_FORWARD, note.microbatch, [*note.route, here], note.seconds)
        if isinstance(result, Onward):
            self._send(result.stage, note, result.payload, result.scalars)
            return
        # Those that no backward will reach have to hear that the microbatch is through.
        told = [here] if result is None else note.route
        note = _Note(_ENDED, *note[1:4], 0.0 if result is None else result.share, here)
        for stage in range(len(self._station.mailboxes)):
            if stage not in told:
                self._send(stage, note)
        if result is None:
            self._settle(note)
        else:
            self._backward(note, result.seeds)

    def _backward(self, note: _Note, seeds: Grads) -> None:
        before = note.route[:-1]
        self._hold_gradients()
        grads = self._compute("backward", note, self._stage.backward, len(before), seeds, self._keeps_graphs)
        if before:
            self._send(before[-1], _Note(_BACKWARD, note.microbatch, before, *note[3:]), (b"", grads, ()))
        elif self._started:
            self._transit = min(self._transit, -note.seconds - self._started[note.microbatch])
        if self._station.index not in before:
            self._settle(note)

    def _settle(self, note: _Note) -> None:
        self._unended -= 1
        self._shares.append(note.share)
        if self._order.pass_ is not None and self._finisher not in (-1, note.finisher):
            raise RuntimeError("the microbatches' losses are computed on different workers")
        self._finisher = note.finisher

    def _end(self) -> dict[str, Any]:
        stage, station = self._stage, self._station
        if self._order.pass_ is None:
            outputs, result = stage.outputs, {"changes": stage.program.report()}
            stage.outputs = {index: (route, (b"", [], [])) for index, (route, _) in outputs.items()}
            result["outputs"] = {index: payload for index, (_, payload) in outputs.items()}
            result["stage"] = RRef(stage) if self._order.records else None
        else:
            self._hold_gradients()
            result = stage.deliver(math.fsum(self._shares) if self._has_forwards else 1.0)
            result["holds"] = RRef(holds) if (holds := result["holds"]) else None
            if self._started:
                station.in_transit = math.ceil(
                    self._transit * self._count / self._busy - _NEGLIGIBLE / len(station.mailboxes)
                )
            if stage.weigher is not None and self._count > 1:
                station.trusted = self._order.loss_fn if stage.weigher.was_as_read else None
        return result | {"has_drawn": stage.has_drawn}
