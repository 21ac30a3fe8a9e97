"""`backward` and `grad`: passes that start here, on a thread, so that the event loop goes on."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from aiorpc.autograd import gradients, plans
from aiorpc.autograd.graph import reached_by_callbacks
from aiorpc.autograd.passes import ANCHOR, Pass, Run, context_holds, empty, give_up, recording
from aiorpc.concurrency import device_streams
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.jobs import in_thread
from aiorpc.order import early_reads, fence, operations

Tensors = torch.Tensor | Sequence[torch.Tensor | GradientEdge]
Seeds = torch.Tensor | Sequence[torch.Tensor | None] | None
Found = list[torch.Tensor | None]

_ANYWHERE = operations.Extent()


class Prepared(NamedTuple):
    """A pass that has not begun. Calling it blocks until it is over."""

    pass_: Pass
    run: Callable[[], Any]
    roots: list[Any]
    seeds: list[Any] | None
    ahead: list[Future[Any]]
    runs: list[Run]  # Its root, once that has begun.

    def __call__(self) -> Any:
        return fence.run_after(self.ahead, self.run)

    def start(self, kind: operations.Kind = operations.BACKWARD) -> Future[Any]:
        """Runs it on a thread, in program order. Once the future is cancelled, it adds no more gradients."""
        for at, seed in enumerate(self.seeds or ()):  # The task goes on, and may write to them.
            if isinstance(seed, torch.Tensor) and not seed.requires_grad:
                self.seeds[at] = seed.clone()  # type: ignore[index]
        operation = operations.Operation(kind, _ANYWHERE, self.pass_.context)
        operation.awaited = self._awaited
        operation.on_cancel = functools.partial(give_up, self.pass_.id)
        work = functools.partial(fence.run_after, self.ahead, self.run)
        future = fence.follow(operation, in_thread(device_streams.bind(device_streams.current(), work)))
        if self.pass_.context or kind is operations.GRAD:
            return future
        return early_reads.hold_off(future, functools.partial(gradients.leaves_under, self.roots))

    def _awaited(self) -> list[Future[Any]]:
        return [*self.ahead, *(each for run in self.runs[:] for each in run.started.copy().values())]


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> Future[None]:
    """`torch.autograd.backward` as a future. Inside an `autograd.context()`, gradients go there."""
    return backward_pass(own_context(), tensors, grad_tensors, retain_graph, create_graph, inputs).start()


def own_context() -> int:
    """The id of the context that this task is in, or 0. Only its opener can keep gradients in it."""
    context_id = gradients.ambient_context.get()
    if context_id and context_id not in context_holds:
        raise RuntimeError(
            "this task is in a gradient context that has ended, or that belongs to the handler's caller. "
            "Open one here with aiorpc.autograd.context()."
        )
    return context_id


def backward_pass(
    context_id: int,
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> Prepared:
    roots = _as_list(tensors)
    wanted = None if inputs is None else _as_list(inputs)

    def finish(run: Run, found: Found) -> None:
        if wanted is not None:
            by_tensor = dict(zip(wanted, found, strict=True))
            found.clear()  # A context copies a gradient that something else refers to.
            run.accumulate(by_tensor)

    pass_ = _new_pass(inputs is None, retain_graph, create_graph, context_id)
    return _prepared(pass_, roots, grad_tensors, wanted, create_graph, finish)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> Future[tuple[torch.Tensor | None, ...]]:
    """`torch.autograd.grad` as a future. It changes no `.grad`, here or on any worker."""
    allow_unused = bool(allow_unused)
    prepared = grad_pass(
        outputs, inputs, grad_outputs, retain_graph, create_graph, allow_unused, materialize_grads
    )
    return prepared.start(operations.GRAD)


def grad_pass(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool,
    materialize_grads: bool = False,
) -> Prepared:
    roots, wanted = _as_list(outputs), _as_list(inputs)

    def finish(_: Run, found: Found) -> tuple[torch.Tensor | None, ...]:
        for index, gradient in enumerate(found):
            if gradient is None and materialize_grads:
                found[index] = torch.zeros_like(wanted[index], requires_grad=create_graph)
            elif gradient is None and not allow_unused:
                raise RuntimeError(f"input {index} was not used in the graph; pass allow_unused=True")
        return tuple(found)

    pass_ = _new_pass(False, retain_graph, create_graph)
    return _prepared(pass_, roots, grad_outputs, wanted, create_graph, finish)


def _new_pass(accumulate: bool, retain_graph: bool | None, create_graph: bool, context_id: int = 0) -> Pass:
    retain_graph = create_graph if retain_graph is None else retain_graph
    return Pass(os.urandom(16), accumulate, bool(retain_graph), context_id)


def _prepared(
    pass_: Pass,
    roots: list[Any],
    seeds: Any,
    wanted: list[Any] | None,
    create_graph: bool,
    finish: Callable[[Run, Found], Any],
) -> Prepared:
    runs: list[Run] = []
    seeds = None if seeds is None else [seeds] if isinstance(seeds, torch.Tensor) else list(seeds)
    # The context's block may end first, while a step that is to follow still holds these.
    holds = context_holds.get(pass_.context, [])

    def run_pass() -> Any:
        for index, root in enumerate(roots):
            if isinstance(root, torch.Tensor) and not root.requires_grad:
                raise RuntimeError(
                    f"tensor {index} does not require gradients. If it comes from an exposed name, expose "
                    "that with grad=True, and call it outside no_grad and without grad=False."
                )
        is_planned, is_hidden = plans.is_needed(roots, wanted, create_graph)
        plan = plans.join(pass_, create_graph)[0] if is_planned else None
        run = plan.run if plan else Run(pass_, create_graph=create_graph)
        runs.append(run)
        try:
            with recording():
                if plan is None:
                    found = _run_in_order(run, roots, seeds, wanted)
                else:
                    prunes = wanted is not None and not (is_hidden or reached_by_callbacks(roots, wanted))
                    plan.lead(roots, seeds, wanted, prunes)
                    found = list(map(run.ledger.found.get, wanted or ()))
                result = finish(run, found)
        except BaseException:
            _drop_abandoned_nodes()
            raise
        finally:
            holds.extend(run.holds if pass_.context else ())
            run.holds = []
        run.finish_root()
        return result

    return Prepared(pass_, run_pass, roots, seeds, fence.ahead_of(pass_.context), runs)


def _drop_abandoned_nodes() -> None:
    """A pass that fails leaves nodes in its thread's queue, which hold their graphs until the next pass."""
    with recording():
        leaf = empty(requires_grad=True)
        torch.autograd.grad(leaf.sum(), leaf)


def _run_in_order(run: Run, roots: Any, seeds: Any, wanted: list[torch.Tensor] | None) -> Found:
    if wanted is None:
        run.execute(roots, seeds)
        return []
    run.ledger.wanted = reached_by_callbacks(roots, wanted)
    # A callback may lie behind any call, so then they all have to run.
    targets = [*wanted, ANCHOR] if run.ledger.wanted else wanted
    with run.running(roots):
        found = torch.autograd.grad(
            roots, targets, seeds, run.pass_.retain_graph, run.create_graph, allow_unused=True
        )
    return [
        gradients.add(here, run.ledger.found.get(each)) for each, here in zip(wanted, found, strict=False)
    ]


def _as_list(tensors: Tensors) -> list[Any]:
    items = [tensors] if isinstance(tensors, torch.Tensor | GradientEdge | Future) else list(tensors)
    for item in items:
        if not isinstance(item, torch.Tensor | GradientEdge):
            hint = "; await it first" if isinstance(item, Future) else ""
            raise TypeError(f"expected a tensor, not {type(item).__name__}{hint}")
    return items
