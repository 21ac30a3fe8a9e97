"""Passes that start in this process: `backward` and `grad` on a thread, and torch's own on the caller's."""

from __future__ import annotations

import contextvars
import functools
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import contexts, graphs, isolation
from aiorpc.autograd.graphs import ANCHOR, Grads, Root, empty, loose_ends, with_grad
from aiorpc.autograd.leaves import Gradients, Sum, linked_parameters, this_thread
from aiorpc.autograd.losses import note_losses
from aiorpc.autograd.passes import (
    FIRST_NATIVE_CONTEXT,
    ID_BYTES,
    Pass,
    Run,
    ambient_context,
    context_holds,
    engine_wrappers,
    give_up,
    gradients_of,
    plain_pass,
)
from aiorpc.autograd.planned import plan
from aiorpc.autograd.recording import Graph, any_is_in_a_result, callers_leaves, live_graphs
from aiorpc.concurrency import device_streams, loops
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import Overloaded
from aiorpc.order import early_reads, fence, operations
from aiorpc.runtime.scope import current_request

Tensors = torch.Tensor | Sequence[torch.Tensor | GradientEdge]
Seeds = torch.Tensor | Sequence[torch.Tensor | None] | None

_HOOKS_ON_PARTS = (
    "an input has a hook, and its gradient came in parts, as from a module that a worker has fetched. The "
    "hook would see each by itself. Use backward() without inputs, or pass the module as an argument."
)
_ANYWHERE = operations.Extent()
_MAX_UNDER_WAY = 10_000  # Each keeps its graph.

_under_way: set[bytes] = set()


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> Future[None]:
    """`torch.autograd.backward` as a future. Inside an `autograd.context()`, gradients go there."""
    own = ambient_context.get() and contexts.own_id()
    return BackwardPass(tensors, grad_tensors, retain_graph, create_graph, inputs, own).start()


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
    pass_ = _GradPass(outputs, grad_outputs, retain_graph, create_graph, _as_list(inputs))
    pass_.allows_unused, pass_.materializes = bool(allow_unused), materialize_grads
    return pass_.start()


class Context:
    """Keeps the gradients of its backward passes apart from `.grad`, here and on every worker, until it ends.

    Use it with `with` or `async with`. It belongs to the task that enters it.
    """

    def __init__(self) -> None:
        self.id = FIRST_NATIVE_CONTEXT + secrets.randbelow(FIRST_NATIVE_CONTEXT)
        self._gradients: Gradients | None = None
        self._entered: contextvars.Token[int] | None = None

    def __enter__(self) -> Context:
        if self._entered is not None:
            raise RuntimeError("a gradient context can be entered only once")
        contexts.guard_torch()
        self._gradients = gradients_of(self.id)
        context_holds[self.id] = [self._gradients]
        self._entered = ambient_context.set(self.id)
        return self

    def __exit__(self, *_: object) -> None:
        assert self._entered is not None and self._gradients is not None
        contexts.has_lost_pass.set(self._gradients.awaits_step and not self._gradients.was_read)
        self._gradients = None
        del context_holds[self.id]
        fence.end_context(self.id)
        ambient_context.reset(self._entered)

    async def __aenter__(self) -> Context:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def backward(
        self, tensors: Tensors, grad_tensors: Seeds = None, retain_graph: bool | None = None
    ) -> Future[None]:
        """Like `aiorpc.backward`, into this context."""
        self._open_gradients()
        return BackwardPass(tensors, grad_tensors, retain_graph, context_id=self.id).start()

    def gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """The gradients of this process's leaves."""
        apart = self._open_gradients()
        fence.wait(lambda each: each.kind.is_pass and each.context_id == self.id)
        apart.was_read = True
        return apart.to_dict()

    def _open_gradients(self) -> Gradients:
        if self._gradients is None:
            raise RuntimeError("the gradient context is not open; use it inside its `with` block")
        return self._gradients


def id_of_context(context: Context | None) -> int:
    """The id of an open context, for an optimizer or a pipeline.

    None stands for the one that this task is in, and 0 for none at all.
    """
    contexts.has_lost_pass.set(False)
    if context is None:
        own = ambient_context.get() and contexts.own_id()
    elif isinstance(context, Context):
        context._open_gradients()
        own = context.id
    else:
        raise TypeError(f"expected a gradient context, not {type(context).__name__}")
    if own:
        gradients_of(own).awaits_step = False
    return own


def context() -> Context:
    """A new gradient context."""
    return Context()


class BackwardPass:
    """A pass that has not begun. `start` runs it on a thread, and `run` on this one."""

    kind = operations.BACKWARD
    _root: Run | None = None

    def __init__(
        self,
        tensors: Tensors,
        seeds: Seeds = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensors | None = None,
        context_id: int = 0,
    ) -> None:
        self._roots = [tensors] if type(tensors) is torch.Tensor else _as_list(tensors)
        self._seeds = None if seeds is None else [seeds] if isinstance(seeds, torch.Tensor) else list(seeds)
        self._wanted = None if inputs is None else _as_list(inputs)
        self._create_graph = create_graph
        retain_graph = bool(create_graph if retain_graph is None else retain_graph)
        self._pass = Pass(os.urandom(ID_BYTES), inputs is None, retain_graph, context_id)
        # The context's block may end first, while a step that is to follow still holds these.
        self._holds = context_holds.get(context_id, [])
        self._ahead = fence.ahead_of(context_id)

    def run(self) -> Any:
        return fence.run_after(self._ahead, self._run)

    def start(self) -> Future[Any]:
        """It keeps program order. Once the future is cancelled, it adds no more gradients."""
        if len(_under_way) >= _MAX_UNDER_WAY:
            raise Overloaded(
                f"{_MAX_UNDER_WAY} backward passes are under way; await some before you start more"
            )
        note_losses(self._roots)
        seeds = self._seeds or []
        for at, seed in enumerate(seeds):  # The task goes on, and may write to them.
            if isinstance(seed, torch.Tensor) and not seed.requires_grad:
                seeds[at] = seed.clone()
        operation = operations.Operation(self.kind, _ANYWHERE, self._pass.context)
        operation.awaited = self._awaited
        operation.on_cancel = functools.partial(give_up, self._pass.id)
        future = fence.follow(operation, in_thread(device_streams.bind(device_streams.current(), self.run)))
        _under_way.add(key := self._pass.id)
        add_listener(future, lambda _: _under_way.discard(key))
        if self._pass.context or self.kind is operations.GRAD:
            return future
        return early_reads.hold_off(future, functools.partial(graphs.leaves_under, self._roots))

    def _awaited(self) -> list[Future[Any]]:
        return [*self._ahead, *(self._root.started.copy().values() if self._root else ())]

    def _run(self) -> Any:
        roots, wanted = self._roots, self._wanted
        for index, root in enumerate(roots):
            if isinstance(root, torch.Tensor) and not root.requires_grad:
                raise RuntimeError(
                    f"tensor {index} does not require gradients. If it comes from an exposed name, expose "
                    "that with grad=True, and call it outside no_grad and without grad=False."
                )
        is_planned, is_hidden = _needs_plan(roots, wanted, self._create_graph)
        run = self._root = Run(self._pass, is_root=True, create_graph=self._create_graph)
        loss, seeds = roots[0] if len(roots) == 1 and wanted is None else None, self._seeds
        if seeds is None and type(loss) is torch.Tensor and not loss.dim() and loss.is_floating_point():
            seeds, run.has_sound_seeds = [torch.ones_like(loss)], True
        try:
            sums = () if wanted is None else run.divert(wanted, are_callers=False)
            if is_planned:
                plan.lead(run, roots, seeds, None if is_hidden else wanted)
            else:
                run.execute(roots, seeds, prunes=True)
            if any(each.has_parts and _torch.tensor_hooks(each.leaf) for each in sums):
                raise RuntimeError(_HOOKS_ON_PARTS)
            result = None if wanted is None else with_grad(self._deliver, run, wanted, sums)
        except BaseException:
            with_grad(_drop_abandoned_nodes)
            raise
        finally:
            self._holds += run.holds if self._pass.context else ()
            run.holds, run.sums = [], {}
        run.finish()
        return result

    def _deliver(self, run: Run, wanted: list[Any], sums: Sequence[Any]) -> Any:
        run.accumulate({each.leaf: each.take() for each in dict.fromkeys(sums)})


class _GradPass(BackwardPass):
    kind = operations.GRAD
    allows_unused = materializes = False

    def _deliver(self, run: Run, wanted: list[Any], sums: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
        found = [each.grad for each in sums]
        for index, gradient in enumerate(found):
            if gradient is None and self.materializes:
                found[index] = torch.zeros_like(wanted[index], requires_grad=run.create_graph)
            elif gradient is None and not self.allows_unused:
                raise RuntimeError(f"input {index} was not used in the graph; pass allow_unused=True")
        return tuple(found)


def _needs_plan(roots: Sequence[Root], wanted: Sequence[Any] | None, create_graph: bool) -> tuple[bool, bool]:
    """Whether a pass needs a plan, and whether a call may lead back to what is `wanted` unseen."""
    if not (create_graph or loose_ends or live_graphs):
        return False, False
    found, accumulators = graphs.search(roots)
    is_hidden = found.needs_plan or (found.is_shared and found.has_calls)
    if not wanted:
        is_hidden |= bool(found.open_refs) or found.has_arguments
        for leaf, arguments in callers_leaves(accumulators).items():
            is_hidden |= not arguments.is_trained_here(leaf)
        is_hidden |= create_graph and any(each.variable in linked_parameters for each in accumulators)
        # A leaf's hooks have to wait for a call that comes back to it.
        wanted = leaf_hooks.leaves_with_hooks(roots, accumulators) if found.has_calls else ()
    elif (found.open_refs or found.has_arguments) and current_request.get() is None:
        is_hidden = True
    if wanted and not is_hidden and (found.has_calls or found.has_caller or found.open_refs):
        is_hidden = any_is_in_a_result(wanted)
    return is_hidden or (create_graph and found.has_calls), is_hidden


def _drop_abandoned_nodes() -> None:
    """A pass that fails leaves nodes in its thread's queue, which hold their graphs until the next pass."""
    leaf = empty(requires_grad=True)
    torch.autograd.grad(leaf.sum(), leaf)


def _as_list(tensors: Tensors) -> list[Any]:
    items = [tensors] if isinstance(tensors, torch.Tensor | GradientEdge | Future) else list(tensors)
    for item in items:
        if not isinstance(item, torch.Tensor | GradientEdge):
            hint = "; await it first" if isinstance(item, Future) else ""
            raise TypeError(f"expected a tensor, not {type(item).__name__}{hint}")
    return items


def backward_through(
    graph: Graph,
    pass_: Pass,
    seeds: Grads,
    *,
    also: Sequence[torch.Tensor] = (),
    is_last: bool = False,
    sums: dict[int, Sum] | None = None,
) -> tuple[Grads, Run]:
    """Runs a graph from `record`, and `also` some empty roots. Returns the gradients of its arguments.

    No caller knows where this graph leads, so it leads a plan itself if it needs one. Unless it `is_last` in
    its pass here, its leaves' hooks wait for the run's `finish`. The leaves in `sums` get their gradients
    there.
    """
    run, more = Run(pass_), list(also)
    if sums is not None:
        run.sums = sums

    def execute(run: Run, roots: Any, seeds: Any, accumulators: Any = None, **_settings: Any) -> None:
        if more:
            roots, seeds, accumulators = [*roots, *more], [*seeds, *[empty()] * len(more)], None
            more.clear()
        if graph.reach.needs_plan or graph.reach.open_refs:
            # Other microbatches and replicas will go through the same calls, each in a plan of its own.
            found, _ = graphs.search(roots, run.arguments)
            leads_out = found.needs_plan or found.has_caller or bool(found.open_refs)
            plan.lead_inside(run, roots, seeds, pass_.retain_graph or leads_out)
        else:
            run.execute(roots, seeds, accumulators, is_partial=not is_last)

    grads = [] if graphs.are_all_none(seeds) else graph.backward(run, seeds, execute)
    if more:
        execute(run, (), ())
    if is_last:
        run.run_hooks()
    return grads, run


def run_engine(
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
    """Takes the place of the engine in `torch.autograd.backward` and `grad`."""
    arguments = roots, seeds, retain_graph, create_graph, inputs, allow_unreachable
    if (run := this_thread.run) is not None:
        is_checkpoint = run.engines and accumulate_grad and not inputs and run.pass_.accumulate
        if is_checkpoint and loose_ends and graphs.search(roots)[0].needs_plan:
            return plan.lead_inside(run, roots, seeds, retain_graph)
        run.engines += 1
        try:
            return engine(*arguments, accumulate_grad=accumulate_grad, **newer)
        finally:
            run.engines -= 1
    contexts.has_lost_pass.set(False)
    note_losses(roots)
    if loops.running() is None:
        fence.wait(lambda each: each.kind.is_pass)  # One that nobody has awaited may need the same nodes.
    is_ours, _ = _needs_plan(roots, inputs, create_graph)
    context_id = contexts.native_id() if accumulate_grad else 0
    if context_id and (is_ours := is_ours or _has_calls(roots)):
        if _torch.backward_pass_id() >= 0:
            raise RuntimeError("in a gradient context, a checkpoint needs use_reentrant=False")
        gradients_of(contexts.own_id()).awaits_step = True
    elif context_id:
        contexts.note_plain_backward(context_id, graphs.leaves_under(inputs or roots, [] if inputs else None))
    if is_ours and accumulate_grad:
        return BackwardPass(roots, seeds, retain_graph, create_graph, inputs or None, context_id).run()
    if is_ours:
        pass_ = _GradPass(roots, seeds, retain_graph, create_graph, inputs)
        pass_.allows_unused = allow_unreachable
        return pass_.run()
    if isolation.old_values:
        isolation.restore(roots)
    # A device's thread knows nothing of this one: neither its handler, nor that it is an event loop's.
    threads = torch.autograd.is_multithreading_enabled() and not (_torch.accelerator() and _has_calls(roots))
    outer, plain_pass.has_inputs = plain_pass.has_inputs, bool(inputs)
    try:
        with torch.autograd.set_multithreading_enabled(threads):
            return engine(*arguments, accumulate_grad=accumulate_grad, **newer)
    finally:
        plain_pass.has_inputs = outer


def _has_calls(roots: Sequence[Root]) -> bool:
    return any(leaf is ANCHOR or leaf in linked_parameters for leaf in graphs.leaves_under(roots))


engine_wrappers.append(run_engine)
