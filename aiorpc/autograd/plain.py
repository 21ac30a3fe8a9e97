"""What torch's own `backward` and `grad` need when their graph has calls in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import patches
from aiorpc.autograd import context_guards, gradients, plans, sharing
from aiorpc.autograd import roots as ours
from aiorpc.autograd.gradients import Root, nodes_under
from aiorpc.autograd.graph import reached_by_callbacks
from aiorpc.autograd.passes import ANCHOR, mirrored, plain_pass
from aiorpc.autograd.steering import this_thread
from aiorpc.concurrency import loops
from aiorpc.order import fence


def _run(
    engine: Callable[..., Any],
    roots: Sequence[Root],
    seeds: Any,
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    allow_unreachable: bool,
    accumulate_grad: bool,
    **newer: Any,
) -> Any:
    engine = functools.partial(engine, **newer)
    arguments = roots, seeds, retain_graph, create_graph, inputs, allow_unreachable
    if (run := this_thread.run) is not None:
        run.engines += 1
        try:
            return engine(*arguments, accumulate_grad=accumulate_grad)
        finally:
            run.engines -= 1
    context_guards.has_lost_pass.set(False)
    if loops.running() is None:
        fence.wait(lambda each: each.kind.is_pass)  # One that nobody has awaited may need the same nodes.
    is_planned, _ = plans.is_needed(roots, inputs, create_graph)
    if accumulate_grad and (context_id := gradients.ambient_context.get()) >= gradients.FIRST_NATIVE_CONTEXT:
        if is_planned or _has_calls(roots):
            if _torch.backward_pass_id() >= 0:
                raise RuntimeError("in a gradient context, a checkpoint needs use_reentrant=False")
            gradients.of_context(context_id).awaits_step = True
            return ours.backward_pass(
                ours.own_context(), roots, seeds, retain_graph, create_graph, inputs or None
            )()
        context_guards.note_plain_backward(
            context_id,
            gradients.leaves_of(inputs or roots, gradients.accumulators_under(() if inputs else roots)),
        )
    # The engine would skip the calls that lead to these inputs only by calling back.
    if is_planned or (inputs and reached_by_callbacks(roots, inputs)):
        if accumulate_grad:
            return ours.backward_pass(0, roots, seeds, retain_graph, create_graph, inputs or None)()
        return ours.grad_pass(roots, inputs, seeds, retain_graph, create_graph, allow_unreachable)()
    retain_graph = retain_graph or (sharing.is_needed_later(roots) and _has_calls(roots))
    # A device's thread knows nothing of this one: neither its handler, nor that it is an event loop's.
    threads = torch.autograd.is_multithreading_enabled() and not (_torch.accelerator() and _has_calls(roots))
    with torch.autograd.set_multithreading_enabled(threads), plain_pass(has_inputs=bool(inputs)):
        return engine(roots, seeds, retain_graph, *arguments[3:], accumulate_grad=accumulate_grad)


def _has_calls(roots: Sequence[Root]) -> bool:
    leaves = (node.variable for node in nodes_under(roots) if hasattr(node, "variable"))
    return any(leaf is ANCHOR or leaf in mirrored for leaf in leaves)


watch_passes = functools.cache(functools.partial(patches.wrap_backward_passes, _run))


@functools.cache
def watch_contexts() -> None:
    watch_passes()
    context_guards.watch()
