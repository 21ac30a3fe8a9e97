"""A worker's half of a `DataParallel`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from aiorpc import _torch, autograd
from aiorpc._torch import distributed as torch_distributed
from aiorpc.concurrency.executor import blocking
from aiorpc.concurrency.future import Future, add_listener, has_failed, resolve
from aiorpc.lowlevel import current_request
from aiorpc.nn import batches
from aiorpc.nn.collectives import abortable
from aiorpc.nn.collectives.private_group import Membership
from aiorpc.nn.data_parallel import reduction
from aiorpc.nn.sync_batchnorm import SyncBatchNorm, convert, set_padding
from aiorpc.rref import RRef
from aiorpc.scripting.kept_code import without_own_parameters


@dataclasses.dataclass
class Recipe:
    factory: Callable[..., torch.nn.Module]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    sync_batchnorm: bool
    predivide_factor: float
    ddp_kwargs: dict[str, Any]


class State(NamedTuple):
    is_reduced: bool
    shares_buffers: bool  # In the next forward.
    order: list[int]  # Of the parameters in DDP's buckets.


class Forward:
    """What a forward leaves for its backward. The driver's graph keeps it alive."""

    def __init__(self, graph: autograd.Graph, inputs: int, is_padding: bool) -> None:
        self.graph, self.inputs, self.is_padding = graph, inputs, is_padding


class Replica:
    """Work comes through `perform`. The async methods answer while that work is stuck in a collective."""

    def __init__(self, recipe: Recipe, rank: int, addresses: list[str], device: torch.device | None) -> None:
        module = recipe.factory
        if not isinstance(module, torch.nn.Module):
            module = module(*recipe.args, **recipe.kwargs)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"the factory must return a torch.nn.Module, not {type(module).__name__}")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise ValueError("the model has lazy layers; let the factory run a batch through it first")
        # torch's own layer would not synchronize: it does so only where a default group exists.
        kind = torch_distributed.BatchNormBase if recipe.sync_batchnorm else torch.nn.SyncBatchNorm
        self._module = convert(module if device is None else module.to(device), kind)
        self._norms = [layer for layer in self._module.modules() if isinstance(layer, SyncBatchNorm)]
        self._wrapping = recipe.predivide_factor, recipe.ddp_kwargs
        self._default_device = device or torch.device("cpu")
        self._membership = Membership(rank, addresses, self._device)
        self._ddp: Any = None
        self._reduced: list[torch.nn.Parameter] = []
        self._performing: int | None = None
        self._comm_hook: tuple[Any, Any] | None = None  # The user's, with its state, between two wrappers.
        self._is_reduced = True  # Whether `.grad` is, as far as the driver's batches go.
        self._has_torn_gradients = False  # From a backward pass that did not end.

    def __del__(self) -> None:
        # The model may outlive us, through `DataParallel.replicas`.
        if hasattr(self, "_ddp"):
            self._unwrap()
            self._membership.leave()

    @property
    def _device(self) -> torch.device:
        first = next(self._module.parameters(), None)
        return self._default_device if first is None else first.device

    async def module(self) -> torch.nn.Module:
        return self._module

    async def introduce(self) -> tuple[tuple[str, int] | None, list[str]]:
        """Where this replica serves the store, if it does, and a line on each of its tensors."""
        tensors = [*self._module.named_parameters(), *self._module.named_buffers()]
        layout = [
            f"{name} ({each.dtype}, {list(each.shape)}, requires_grad={each.requires_grad})"
            for name, each in tensors
        ]
        return self._membership.meeting_point, layout

    async def meet_at(self, meeting_point: tuple[str, int]) -> None:
        self._membership.meeting_point = meeting_point

    async def abort(self, generation: int) -> None:
        self._membership.abort(generation)

    async def is_stranded(self, number: int, operations: int) -> bool:
        """Whether the call `number` is in a collective beyond the `operations` of one that has returned."""
        membership = self._membership
        is_ahead = self._performing == number and membership.operations_started() > operations
        return is_ahead and membership.is_in_collective() and self._performing == number

    # Under the model's lock.

    def perform(self, generation: int, number: int, task: str, args: Sequence[Any]) -> tuple[Any, int]:
        """Returns the task's result, and how many operations the group has had from this replica."""
        device = self._device
        on_device = _torch.on_device(None if device.type == "cpu" else device.index)
        # Two groups that each held a worker's last thread would wait for each other.
        with blocking(), on_device, self._aborting_if_cancelled(generation):
            self._join(generation)
            self._performing = number
            for layer in self._norms:
                layer.process_group = self._membership.group
            try:
                result = getattr(self, task)(*args)
                self._membership.wait_for_queued()
                return result, self._membership.operations_started()
            finally:
                self._performing = None
                # A call to this replica alone must not wait for the others.
                for layer in self._norms:
                    layer.process_group = None
                    set_padding(layer, False)

    def _join(self, generation: int) -> None:
        membership = self._membership
        membership.check(generation)
        if membership.generation != generation:
            self._unwrap()
            membership.form(generation)
        reduced = torch_distributed.reduced_parameters(self._module)
        # DDP would silently leave out a layer that has been unfrozen since it was built.
        if self._ddp is None or list(map(id, reduced)) != list(map(id, self._reduced)):
            self._unwrap()
            assert membership.group is not None
            with torch.enable_grad():
                self._ddp = reduction.wrap(self._module, membership.group, *self._wrapping)
            if self._comm_hook is not None and isinstance(self._ddp, reduction.Reducing):
                self._ddp.inherit_comm_hook(*self._comm_hook)
            self._reduced = reduced

    def _unwrap(self) -> None:
        ddp, self._ddp = self._ddp, None
        if isinstance(ddp, reduction.Reducing):
            torch_distributed.remove_hooks(ddp)
            self._comm_hook = ddp.comm_hook.pair if ddp.comm_hook else None

    def ready(self) -> None:
        """The task that only joins."""

    def read_state(self) -> State:
        """What another wrapper of the same module would not have."""
        if not isinstance(self._ddp, reduction.Reducing):
            return State(self._is_reduced, False, [])
        if self._ddp.comm_hook is not None:
            raise TypeError("Recovery cannot keep the state of a DataParallel's communication hook")
        position: dict[torch.Tensor, int] = {each: at for at, each in enumerate(self._reduced)}
        order = [position[each] for each in torch_distributed.bucket_order(self._ddp)]
        return State(self._is_reduced, self._ddp.require_forward_param_sync, order)

    def take_state(self, state: State) -> None:
        """It may overwrite the gradients."""
        if state.order != self.read_state().order:
            # DDP lays its buckets out in the order of its first backward pass, which is the reverse of this.
            with torch.enable_grad():
                total: Any = sum(self._reduced[at].sum() for at in reversed(state.order))
                torch_distributed.prepare_reduction(self._ddp, total).backward()
        self._is_reduced, self._ddp.require_forward_param_sync = state.is_reduced, state.shares_buffers

    def leave(self) -> None:
        """Takes its hooks off the module, for another replica of that."""
        self._unwrap()

    def forward(
        self, shard: Any, differentiable: list[bool] | None, is_padding: bool, *leaves: torch.Tensor
    ) -> Any:
        """`differentiable` has a flag for each tensor of `shard`, or is None if there is to be no graph."""
        if self._reduced:
            torch_distributed.broadcast_buffers_if_due(self._ddp)
        self._mark(is_padding)
        tensors, device = batches.tensors_of(shard), self._device
        rows = [row for row, wants_gradient in enumerate(differentiable or ()) if wants_gradient]
        kept = [each.requires_grad_() for each in without_own_parameters(self._module, list(leaves))]
        graph = autograd.record(tensors, rows, kept)
        with torch.set_grad_enabled(differentiable is not None), _torch.computing_on(device):
            args, kwargs = batches.with_tensors(shard, [each.to(device) for each in tensors])
            output = self._module(*args, **kwargs)
        detached = batches.map_tensors(torch.Tensor.detach, output)
        if differentiable is None:
            return detached, [], None
        outputs = {at: each for at, each in enumerate(batches.tensors_of(output)) if each.requires_grad}
        graph.end(list(outputs.values()))
        return detached, list(outputs), RRef(Forward(graph, len(rows) + len(kept), is_padding))

    def backward(
        self, ref: RRef[Forward], settings: Sequence[Any], seeds: autograd.Grads, reduce: bool
    ) -> Any:
        """Without any `seeds`, the replica still joins the all-reduce."""
        forward, pass_ = ref.local_value(), autograd.Pass(*settings)
        self._mark(forward.is_padding)  # Checkpointing runs layers again.
        fills_grad = pass_.accumulate and not pass_.context
        was_torn = self._check_torn()
        self._has_torn_gradients = was_torn or fills_grad
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            reducing = []
            if self._reduced and pass_.accumulate:
                gradients = reduction.ShardGradients(self._ddp, self._reduced)
                stack.enter_context(gradients.scaled())
                reducing = [gradients.reducing_root()] if reduce else []
            grads, run = autograd.backward_through(forward.graph, pass_, seeds, also=reducing, is_last=True)
        self._has_torn_gradients = was_torn
        if fills_grad:
            self._is_reduced = reduce
        return grads or [None] * forward.inputs, run.unsettled(), RRef(run) if run.holds else None

    def reduce(self) -> None:
        if not self._try_to_reduce():
            raise RuntimeError(
                "a backward pass failed before the replicas had reduced their gradients; call zero_grad()"
            )

    def reduce_and_run(self, *call: Any) -> Any:
        """The function may step or, after a failure, zero the gradients."""
        self._try_to_reduce()
        return self.run(*call)

    def _try_to_reduce(self) -> bool:
        """Makes the replicas' gradients equal, if any of them has some of its own and none has torn ones."""
        flags = torch.tensor(
            [not self._is_reduced, self._check_torn()], dtype=torch.int32, device=self._device
        )
        assert self._membership.group is not None
        self._membership.group.allreduce([flags]).wait()
        is_due, is_torn = flags.tolist()
        if is_due and not is_torn:
            (graph := autograd.record([], [])).end([])
            self.backward(RRef(Forward(graph, 0, False)), autograd.Pass(os.urandom(16)), (), True)
        return not is_torn

    def _check_torn(self) -> bool:
        if self._has_torn_gradients:
            self._has_torn_gradients = any(
                each.grad is not None and each.grad.any() for each in self._reduced
            )
        return self._has_torn_gradients

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # On a device's one autograd thread, two groups' blocking all-reduces could wait for each other.
        request, group = current_request.get(), self._membership.group

        def check_step() -> None:
            """NCCL's operations run behind the function, and one that is aborted leaves garbage."""
            if group is not None and current_request.get() is request:
                abortable.wait_for_queued(group)
                abortable.check_not_aborted(group)

        checking = abortable.checking_steps(check_step)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), checking:
            return fn(self._ddp, self._membership.rank, self._membership.size, *args, **kwargs)

    def _mark(self, is_padding: bool) -> None:
        for layer in self._norms:
            set_padding(layer, is_padding)

    @contextlib.contextmanager
    def _aborting_if_cancelled(self, generation: int) -> Iterator[None]:
        """A driver that has died aborts nothing, and the replica would train on, or wait, for nobody."""
        request, membership = current_request.get(), self._membership
        assert request is not None
        work: Future[None] = Future()
        add_listener(work, lambda done: membership.abort(generation) if has_failed(done) else None)
        request.adopt(work)
        try:
            yield
        finally:
            resolve(work)


def around(module: torch.nn.Module, former: RRef[Replica] | None, recipe: Recipe, *place: Any) -> Replica:
    """A new replica of a module that has been one's."""
    if former is not None:
        former.local_value().leave()
    return Replica(dataclasses.replace(recipe, factory=module), *place)


def perform(_module: torch.nn.Module, replica: RRef[Replica], *order: Any) -> tuple[Any, int]:
    """Called on the model, to keep its order with the calls of an optimizer or a `RemoteModule`."""
    return replica.local_value().perform(*order)
