"""The caller's part in a step: one request for each stage, and what it makes of their results."""

from __future__ import annotations

import functools
import marshal
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from aiorpc import autograd
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    copy_outcome,
    failure_of,
    has_failed,
    ignore_failure,
    loop_of,
)
from aiorpc.concurrency.gathering import gather
from aiorpc.lowlevel import is_cut_off, loop_of_ref
from aiorpc.nn import batches, packets
from aiorpc.nn.pipeline import channels, feeds, schedule
from aiorpc.nn.splitting import seeds
from aiorpc.order import early_reads, fence, operations
from aiorpc.rref import RRef

_IGNORED = -100  # The target that torch's losses leave out.
_HEARSAY_SECONDS = 0.5

_sending = threading.Lock()  # Two steps that reached the stages in different orders would have to take turns.


class Programs(Protocol):
    """What the stages are to run in one step."""

    arguments: list[tuple[Any, ...]]  # For each stage, what makes its `Program`, and the arguments of that.
    leaves: list[list[torch.Tensor]]  # For each stage, the originals of its `callers_leaves`.
    target_stage: int | None  # The one that gets the target, unless that goes with the arguments.
    loss_fn: bytes

    def take(self, changes: list[Any], may_get_gradients: bool) -> Future[Any] | None:
        """Applies what each stage has reported. Its tensors `may_get_gradients` from a later backward."""


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


class Stages:
    """A pipeline's stages, between its steps."""

    def __init__(self, modules: Sequence[RRef[Any]]) -> None:
        self.modules = [each.with_options(grad=False) for each in modules]
        self._stations: list[RRef[Any]] | None = None
        self.may_draw = True

    def start(
        self, kind: operations.Kind, send: Callable[[], Future[Any]], context_id: int = 0
    ) -> Future[Any]:
        # A stage lets go of its module while it waits, so later calls have to be held back here.
        return fence.start(
            kind, operations.Extent(self.modules, is_locked=False), send, context_id, lock=_sending
        )

    def stations(self) -> list[RRef[Any]]:
        """Call it inside an operation."""
        if self._stations is None or any(map(is_cut_off, self._stations)):
            self._stations = channels.connect(self.modules)
        return self._stations

    def call(
        self, function: Any, stations: list[RRef[Any]], arguments: list[Any], *, pass_id: bytes
    ) -> Future[list[Any]]:
        """Fails as soon as one stage does, and then stops the others."""
        with _sending:
            calls = [
                module.call(function, station.by_value(), *own)
                for module, station, own in zip(self.modules, stations, arguments, strict=True)
            ]
        whole: Future[list[Any]] = Future(loop_of(calls[0]))
        gathered = gather(calls)
        ignore_failure(gathered)
        for each in calls:
            add_listener(each, functools.partial(_fail_with, whole, loop_of_ref(self.modules[0])))
        add_listener(
            gathered, lambda done: None if any(map(has_failed, calls)) else copy_outcome(done, whole)
        )
        add_listener(whole, functools.partial(self._stop_if_failed, calls, stations, pass_id))
        return whole

    def _stop_if_failed(self, calls: list[Future[Any]], stations: Any, pass_id: bytes, done: Any) -> None:
        if has_failed(done):
            if self._stations is stations:  # Their mailboxes may have letters left, or their links be lost.
                self._stations = None
            if pass_id:
                autograd.give_up(pass_id)
            for each in calls:
                each.cancel()


def _fail_with(whole: Future[Any], loop: Any, call: Future[Any]) -> None:
    """A stage may notice its neighbour's death first. That one's own error is due, and says it better."""
    if getattr(failure_of(call), "remote_type", "").endswith((".RefLost", ".Disconnected")):
        loop.post(loop.call_later, _HEARSAY_SECONDS, copy_outcome, call, whole)
        ignore_failure(call)
    elif has_failed(call):
        copy_outcome(call, whole)


class Step:
    def __init__(self, stages: Stages, programs: Programs, batch: Batch, microbatches: int) -> None:
        self._stages, self._programs = stages, programs
        spans = batches.spans_of(tuple(batch), microbatches, 0)
        if not spans[0]:
            raise ValueError("the batch has no rows")
        self._expected = _expected_of(batch, spans)
        self._blocks: list[list[Any]] = [[None, None] for _ in stages.modules]
        self._inputs: dict[str, list[list[torch.Tensor]]] = {"target": []}
        if (last := programs.target_stage) is None:
            self._blocks[0][0], self._inputs["arguments"] = feeds.blocks_of(tuple(batch), spans)
        else:
            self._blocks[0][0], self._inputs["arguments"] = feeds.blocks_of(batch[:2], spans)
            self._blocks[last][1], self._inputs["target"] = feeds.blocks_of(batch.target, spans)
        groups = (*self._inputs["arguments"], *self._inputs["target"], *programs.leaves)
        self._roots = list({id(each): each for group in groups for each in group}.values())

    def train(self) -> Future[torch.Tensor]:
        context_id = autograd.id_of_context(None)
        pass_ = autograd.Pass(os.urandom(16), context=context_id)
        finish = functools.partial(self._finish_training, pass_, autograd.holds_of(context_id))
        done = self._stages.start(operations.BACKWARD, lambda: self._send(pass_).then(finish), context_id)
        if not self._roots or context_id:
            return done
        return early_reads.hold_off(done, functools.partial(autograd.leaves_under, self._roots))

    def infer(self) -> Future[Any]:
        op = autograd.RemoteOp(self._roots) if torch.is_grad_enabled() else None
        finish = functools.partial(self._finish_inference, op)
        return self._stages.start(operations.FORWARD, lambda: self._send(None).then(finish))

    def _send(self, pass_: autograd.Pass | None) -> Future[list[Any]]:
        stages, programs = self._stages, self._programs
        self._seed = seeds.Seed(is_used=stages.may_draw)
        order: Any = (
            os.urandom(8).hex(),
            pass_ and tuple(pass_),
            self._seed.value,
            self._expected,
            programs.loss_fn,
            torch.is_grad_enabled(),
        )
        arguments = [
            (marshal.dumps(order), *blocks, *own)
            for blocks, own in zip(self._blocks, programs.arguments, strict=True)
        ]
        self._stations, self._blocks = stages.stations(), []
        pass_id = b"" if pass_ is None else pass_.id
        return stages.call(schedule.run, self._stations, arguments, pass_id=pass_id)

    def _take_changes(self, results: list[Any], *, may_get_gradients: bool) -> Future[Any] | None:
        self._stages.may_draw = any(each["has_drawn"] for each in results)
        self._seed.settle(was_used=self._stages.may_draw)
        return self._programs.take([each["changes"] for each in results], may_get_gradients)

    def _gradients_in(self, results: list[Any]) -> dict[int, torch.Tensor]:
        """By the id of each of the roots that has one."""
        found: dict[int, torch.Tensor] = {}
        for result, leaves in zip(results, self._programs.leaves, strict=True):
            groups = [(leaves, result["leaves"])]
            groups += [
                (own[at], grads) for name, own in self._inputs.items() for at, grads in result[name].items()
            ]
            for tensors, grads in groups:
                for tensor, grad in zip(tensors, grads, strict=True):
                    if grad is not None:
                        found[id(tensor)] = autograd.add(found.get(id(tensor)), grad.to(tensor.device))
        return found

    def _finish_training(self, pass_: autograd.Pass, holds: list[object], done: Future[list[Any]]) -> Any:
        results = done.value()
        holds += [each["holds"] for each in results if pass_.context]
        loss = next(each["loss"] for each in results if "loss" in each)
        autograd.note_losses([loss])
        rest = [self._take_changes(results, may_get_gradients=False)]
        if found := self._gradients_in(results):
            roots = [each for each in self._roots if id(each) in found]
            here = autograd.BackwardPass(roots, [found[id(each)] for each in roots], context_id=pass_.context)
            rest.append(here.start())
        return _after(rest, loss)

    def _finish_inference(self, op: autograd.RemoteOp | None, done: Future[list[Any]]) -> Any:
        results = done.value()
        rest = self._take_changes(results, may_get_gradients=op is not None)
        payloads = sorted(
            (index, stage, payload)
            for stage, each in enumerate(results)
            for index, payload in each["outputs"].items()
        )
        places = [(index, stage, leaves, row) for index, stage, (_, leaves, rows) in payloads for row in rows]
        with torch.set_grad_enabled(op is not None):
            if op is not None and places:
                self._kept = [each["stage"] for each in results]
                self._owners = [(stage, index) for index, stage, _, _ in places]
                self._finishers = {index: stage for index, stage, _ in payloads}
                attached = op.attach([leaves[row] for _, _, leaves, row in places], self)
                for (_, _, leaves, row), tensor in zip(places, attached, strict=True):
                    leaves[row] = tensor
            outputs = [packets.unpack(payload[:2]) for _, _, payload in payloads]
            return _after([rest], batches.join(outputs, 0, as_lists=True))

    def backward(self, pass_: autograd.Pass, grads: autograd.Grads) -> Future[autograd.Returned]:
        """Of the outputs of `infer`."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True cannot cross the pipeline of a split model; call the model")
        if not self._kept:
            raise RuntimeError(
                "Trying to backward through a pipeline a second time, but the workers have freed its graph. "
                "Pass retain_graph=True to the first backward."
            )
        of_stages: list[dict[int, list[Any]]] = [{} for _ in self._kept]
        for index, stage in self._finishers.items():
            of_stages[stage][index] = []
        for (stage, index), grad in zip(self._owners, grads, strict=True):
            of_stages[stage][index].append(grad)
        order: Any = os.urandom(8).hex(), tuple(pass_), 0, None, b"", True
        arguments = [
            (kept.by_value(), marshal.dumps(order), own)
            for kept, own in zip(self._kept, of_stages, strict=True)
        ]
        self._kept = self._kept if pass_.retain_graph else []
        done = self._stages.call(schedule.run_backward, self._stations, arguments, pass_id=b"")
        return done.then(self._returned)

    def _returned(self, done: Future[list[Any]]) -> autograd.Returned:
        found = self._gradients_in(done.value())
        grads = [found.get(id(each)) for each in self._roots]
        return autograd.Returned(grads, {}, [each["holds"] for each in done.value()])


def _after(futures: list[Future[Any] | None], result: Any) -> Any:
    due = [each for each in futures if each is not None]
    return gather(due).then(lambda done: (done.value(), result)[1]) if due else result


def _expected_of(batch: Batch, spans: list[range]) -> tuple[Any, ...]:
    """The fields of `weights.Expected`."""
    rows = counts = list(map(len, spans))
    labels = batch.kwargs.get("labels") if batch.target is None else batch.target
    if (
        isinstance(labels, torch.Tensor)
        and labels.dtype is torch.int64
        and labels.dim()
        and len(labels) >= len(spans) > 1
    ):
        of_rows = (labels != _IGNORED).reshape(len(labels), -1).sum(1).tolist()
        counts = [sum(of_rows[span.start : span.stop]) for span in spans]
    given = (*batch.args, *batch.kwargs.values())
    scalars = [each for each in given if isinstance(each, torch.Tensor) and not each.dim()]
    numbers = [each for each in given if type(each) in (int, float)]
    numbers += [float(each.detach().real) for each in scalars]
    total = batch.kwargs.get("num_items_in_batch")
    return rows, counts, numbers, None if total is None else float(total)
