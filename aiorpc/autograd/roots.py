"""`backward` and `grad`: passes that start here, on a thread, so that the event loop goes on."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from aiorpc.autograd import fence, gradients
from aiorpc.autograd.graph import reached_by_callbacks
from aiorpc.autograd.passes import ANCHOR, Pass, Run, context_holds, give_up
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.concurrency.jobs import in_thread

Tensors = torch.Tensor | Sequence[torch.Tensor | GradientEdge]
Seeds = torch.Tensor | Sequence[torch.Tensor | None] | None


class Prepared(NamedTuple):
    """A pass that has not begun. Calling it blocks until it is over."""

    id: bytes
    run: Callable[[], Any]

    def __call__(self) -> Any:
        return self.run()

    def start(self) -> Future[Any]:
        """Runs it on a thread. Once the future is cancelled, it adds no more gradients."""
        future, pass_id = in_thread(self.run), self.id
        add_listener(future, lambda done: give_up(pass_id) if done.cancelled() else None)
        return future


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

    def work(run: Run) -> None:
        if wanted is None:
            run.execute(roots, grad_tensors)  # type: ignore[arg-type]
            return
        found = dict(zip(wanted, _gradients_of(run, roots, wanted, grad_tensors), strict=True))
        if run.gradients is not None:
            run.gradients.absorb(found)
            return
        for tensor, gradient in found.items():
            if gradient is not None and not tensor.retains_grad:  # Or the engine has added it already.
                tensor.grad = (
                    gradient.clone() if tensor.grad is None else gradients.add(tensor.grad, gradient)
                )

    return _prepared(
        Pass(os.urandom(16), inputs is None, bool(retain_graph), context_id), roots, create_graph, work
    )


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
    return prepared.start()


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

    def work(run: Run) -> tuple[torch.Tensor | None, ...]:
        found = _gradients_of(run, roots, wanted, grad_outputs)
        for index, gradient in enumerate(found):
            if gradient is None and materialize_grads:
                found[index] = torch.zeros_like(wanted[index])
            elif gradient is None and not allow_unused:
                raise RuntimeError(f"input {index} was not used in the graph; pass allow_unused=True")
        return tuple(found)

    return _prepared(Pass(os.urandom(16), False, bool(retain_graph)), roots, create_graph, work)


def _gradients_of(run: Run, roots: Any, wanted: list[torch.Tensor], seeds: Any) -> list[torch.Tensor | None]:
    run.ledger.wanted = reached_by_callbacks(roots, wanted)
    # A callback may lie behind any call, so then they all have to run.
    targets = [*wanted, ANCHOR] if run.ledger.wanted else wanted
    with run.running(roots):
        found = torch.autograd.grad(
            roots, targets, seeds, retain_graph=run.pass_.retain_graph, allow_unused=True
        )
    return [
        gradients.add(here, run.ledger.found.get(each)) for each, here in zip(wanted, found, strict=False)
    ]


def _prepared(
    pass_: Pass, roots: list[torch.Tensor], create_graph: bool, work: Callable[[Run], Any]
) -> Prepared:
    ahead = fence.ahead_of(pass_.context)

    def run_pass() -> Any:
        if create_graph:
            raise RuntimeError(
                "create_graph=True cannot cross a call. Take higher-order gradients inside one handler."
            )
        for index, root in enumerate(roots):
            if isinstance(root, torch.Tensor) and not root.requires_grad:
                raise RuntimeError(
                    f"tensor {index} does not require gradients. If it comes from an exposed name, expose "
                    "that with grad=True, and call it outside no_grad and without grad=False."
                )
        fence.wait_for(ahead)
        run = Run(pass_)
        try:
            result = work(run)
        finally:
            context_holds.get(pass_.context, []).extend(run.holds)
            run.holds = []
        run.finish_root()
        return result

    return Prepared(pass_.id, run_pass)


def _as_list(tensors: Tensors) -> list[Any]:
    items = [tensors] if isinstance(tensors, torch.Tensor | GradientEdge | Future) else list(tensors)
    for item in items:
        if not isinstance(item, torch.Tensor | GradientEdge):
            hint = "; await it first" if isinstance(item, Future) else ""
            raise TypeError(f"expected a tensor, not {type(item).__name__}{hint}")
    return items
