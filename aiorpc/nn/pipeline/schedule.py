"""The 1F1B schedule: once the pipeline is full, each stage alternates one forward with one backward.

Every turn of every stage is sent at the start, as a call whose result stays on its worker and which takes its
neighbour's `by_value()`. So the workers pace each other, and the step keeps its order with later calls.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from aiorpc import autograd
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.concurrency.gathering import gather
from aiorpc.lowlevel import when_created
from aiorpc.nn import batches
from aiorpc.nn.pipeline import loss_shares, loss_state, stage
from aiorpc.nn.pipeline.stage import Payload, payload_of
from aiorpc.rref import RRef, leaves_of_code

# A stage gets so much of the batch at the start, and fetches the rest as it goes.
_FED_AT_ONCE_BYTES = 4 << 20
_FETCHED_AHEAD = 2

sending = threading.Lock()  # Two steps that interleaved could each wait for the other.


class Turn(NamedTuple):
    stage: int
    backward: int | None  # The microbatch.
    forward: int | None


def turns(stages: int, microbatches: int) -> Iterator[Turn]:
    """In an order in which each comes after those that it needs."""
    queues = [deque(_turns_of(index, stages, microbatches)) for index in range(stages)]
    forwards, backwards = [0] * stages, [0] * stages
    while any(queues):
        for index, queue in enumerate(queues):
            if not queue:
                continue
            _, backward, forward = queue[0]
            has_input = forward is None or index == 0 or forwards[index - 1] > forward
            if has_input and (backward is None or backwards[index + 1] > backward):
                forwards[index] += forward is not None
                backwards[index] += backward is not None or index == stages - 1
                yield queue.popleft()


def _turns_of(index: int, stages: int, count: int) -> Iterator[Turn]:
    """The last stage runs each backward within the forward's turn."""
    is_last = index == stages - 1
    ahead = count if is_last else min(stages - index, count)
    yield from (Turn(index, None, forward) for forward in range(ahead))
    for backward in range(0 if is_last else count):
        forward = backward + ahead if backward + ahead < count else None
        if index == 0 or forward is None:  # Nobody waits for the first stage's gradients.
            yield Turn(index, backward, forward)
        else:
            yield from (Turn(index, backward, None), Turn(index, None, forward))


class Step:
    """One `forward_backward`, at the caller."""

    def __init__(self, modules: Sequence[RRef[Any]], batch: Any, loss_fn: Any, microbatches: int) -> None:
        """`batch` is the positional arguments, the keywords and the target."""
        self._modules = [module.with_options(grad=False) for module in modules]
        self._global_leaves = list(map(leaves_of_code, modules))
        self._pass = autograd.Pass(os.urandom(16), context=autograd.id_of_context(None))
        parts = batches.split(batch, microbatches, 0)
        self._arguments = [payload_of((args, kwargs)) for args, kwargs, _ in parts]
        self._targets = [payload_of(target) for _, _, target in parts]
        self._loss_fn = (None, []) if loss_fn is None else payload_of(loss_fn)
        self._original = loss_state.Original(loss_fn)
        # Those of the pass here, once the stages have sent their gradients.
        self.roots = [each for _, own in (*self._arguments, *self._targets, self._loss_fn) for each in own]
        self.roots += [each for own in self._global_leaves for each in own]
        rows = [next(each.shape[0] for each in batches.tensors_of(part) if each.dim()) for part in parts]
        if not sum(rows):
            raise ValueError("the batch has no rows")
        self._weights = loss_shares.shares(loss_fn, [target for _, _, target in parts], rows)

    def start(self) -> Future[torch.Tensor]:
        with sending:
            calls = self._send()
        done, pass_id = gather(calls), self._pass.id
        add_listener(done, lambda done: autograd.give_up(pass_id) if done.cancelled() else None)
        return done.then(self._finish)

    def _send(self) -> list[Future[Any]]:
        stages, later_feeds = zip(*map(self._open_stage, range(len(self._modules))), strict=True)
        autograd.holds_of(self._pass.context).extend(stages)
        latest: list[Any] = [None] * len(stages)
        # What each stage has made that a neighbour has yet to be told of, oldest first.
        outputs: list[deque[Any]] = [deque() for _ in stages]
        grads: list[deque[Any]] = [deque() for _ in stages]
        for index, backward, forward in turns(len(stages), len(self._weights)):
            result = latest[index] = (
                self._modules[index]
                .remote(
                    stage.work,
                    stages[index],
                    latest[index],
                    None if backward is None else (backward, grads[index + 1].popleft()),
                    None if forward is None else (forward, outputs[index - 1].popleft() if index else None),
                    None if forward is None else later_feeds[index].get(forward),
                )
                .by_value()
            )
            if forward is not None and index < len(stages) - 1:
                outputs[index].append(result)
            elif index:
                grads[index].append(result)
        ends = [module.call(stage.end, each) for module, each in zip(self._modules, stages, strict=True)]
        return [*ends, *map(when_created, latest)]

    def _open_stage(self, index: int) -> tuple[Any, dict[int, Any]]:
        """Also returns, by the forward that is to start fetching it, each feed that is not sent now."""
        is_first, is_last = index == 0, index == len(self._modules) - 1
        feeds = [
            (arguments if is_first else None, target if is_last else None)
            for (arguments, _), (target, _) in zip(self._arguments, self._targets, strict=True)
            if is_first or is_last
        ]
        size = (
            sum(leaf.nbytes for payload in feeds[0] if payload for leaf in _dense_in(payload)) if feeds else 0
        )
        count = max(_FED_AT_ONCE_BYTES // max(size, 1), _FETCHED_AHEAD)
        later = {
            at - _FETCHED_AHEAD: (at, RRef(tuple(payload and _snapshot(payload) for payload in feed)))
            for at, feed in enumerate(feeds[count:], count)
        }
        loss = (self._weights, self._loss_fn[0]) if is_last else (None, None)
        return self._modules[index].remote(
            stage.Stage, tuple(self._pass), feeds[:count], self._global_leaves[index], *loss
        ).by_value(), later

    def _finish(self, done: Future[list[Any]]) -> Any:
        ends = done.value()[: len(self._modules)]
        first, last = ends[0], ends[-1]
        if last["has_uneven_divisors"]:
            warnings.warn(loss_shares.UNEVEN, stacklevel=1)
        if (changes := last.get("loss_fn_changes")) is not None:
            self._original.take(changes)
        returned = [
            *((self._arguments[index][1], grads) for index, grads in first["arguments"].items()),
            *((self._targets[index][1], grads) for index, grads in last["target"].items()),
            (self._loss_fn[1], last["loss_fn"]),
            *zip(self._global_leaves, (each["globals"] for each in ends), strict=True),
        ]
        due = [pair for each in returned for pair in zip(*each, strict=True) if pair[1] is not None]
        if not due:
            return last["loss"]
        tensors, seeds = [tensor for tensor, _ in due], [seed.to(tensor.device) for tensor, seed in due]
        here = autograd.BackwardPass(tensors, seeds, context_id=self._pass.context).start()
        return here.then(lambda passed: (passed.value(), last["loss"])[1])


def _dense_in(payload: Payload) -> list[torch.Tensor]:
    return [leaf for leaf in payload[1] if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided]


def _snapshot(payload: Payload) -> Payload:
    data, leaves, rows = payload
    return data, [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], rows
