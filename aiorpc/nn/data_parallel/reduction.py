"""DDP as a replica uses it: the wrapper, its communication hook, and the all-reduce of a scattered batch."""

# No postponed annotations here: DDP compares those of a hook with the classes themselves.

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from aiorpc import _torch
from aiorpc._torch import distributed as torch_distributed

_FIRST = 1 << 61


class _SavedAsItsModule:
    """Hooks and a process group mean nothing elsewhere, so a copy or a pickle is the plain model."""

    module: torch.nn.Module

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.module,), 0)


class Reducing(_SavedAsItsModule, DistributedDataParallel):
    """torch's DDP. Its own pickling refuses any group but the default one."""

    comm_hook: "_CommHook | None" = None

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """Also keeps it for the wrappers that follow this one, where it may be replaced once."""
        if self.comm_hook is not None and self.comm_hook.is_inherited:
            self.comm_hook.pair, self.comm_hook.is_inherited = (state, hook), False
        else:
            super().register_comm_hook(state, hook)
            self.comm_hook = _CommHook((state, hook), is_inherited=False)

    def inherit_comm_hook(self, state: Any, hook: Any) -> None:
        self.comm_hook = _CommHook((_with_group(state, self.process_group), hook), is_inherited=True)
        super().register_comm_hook(self.comm_hook, _run_comm_hook)


@dataclasses.dataclass
class _CommHook:
    pair: tuple[Any, Any]  # The state and the function.
    is_inherited: bool


def _run_comm_hook(current: Any, bucket: torch_distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    state, hook = current.pair
    return hook(state, bucket)


def _with_group(state: Any, group: dist.ProcessGroup) -> Any:
    """A hook's state, for a group that has formed again. torch's are a group, or have a `process_group`."""
    if isinstance(state, dist.ProcessGroup):
        return group
    if type(state) in (tuple, list):
        return type(state)(_with_group(each, group) for each in state)
    if isinstance(getattr(state, "process_group", None), dist.ProcessGroup):
        state.process_group = group
    return state


class NothingToReduce(_SavedAsItsModule, torch.nn.Module):
    """Stands in for DDP, which refuses a model without trainable weights."""

    def __init__(self, module: torch.nn.Module, process_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.module = module
        self.process_group = process_group
        for tensor in (*module.parameters(), *module.buffers()):
            shared = tensor.detach().contiguous()
            process_group.broadcast(shared, 0).wait()
            tensor.data.copy_(shared)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def wrap(
    module: torch.nn.Module, group: dist.ProcessGroup, predivide_factor: float, options: dict[str, Any]
) -> Reducing | NothingToReduce:
    """A collective, after which all replicas have the weights of the first."""
    if not torch_distributed.reduced_parameters(module):
        return NothingToReduce(module, group)
    ddp = Reducing(module, process_group=group, **options)
    if predivide_factor != 1:
        DistributedDataParallel.register_comm_hook(ddp, (group, predivide_factor), _average_in_two_steps)
    return ddp


def _average_in_two_steps(
    state: Any, bucket: torch_distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    group, factor = state
    rest = group.size() / factor
    summed = group.allreduce([bucket.buffer().div_(factor)]).get_future()
    return summed.then(lambda done: done.value()[0].div_(rest))


class ShardGradients:
    """Makes one backward pass through a shard add up to the gradient of the whole batch.

    DDP averages what is in `.grad`, so the shard's part goes in multiplied by the number of replicas, and
    what was there before comes out unchanged. Only parameters are scaled; inputs need their true gradients.
    """

    def __init__(self, ddp: DistributedDataParallel, parameters: list[torch.nn.Parameter]) -> None:
        self._ddp = ddp
        self._parameters = parameters
        self._has_gradient = [False] * len(parameters)

    @contextlib.contextmanager
    def scaled(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.enter_context(parameter.register_hook(functools.partial(self._scale, index)))
            yield

    def reducing_root(self) -> torch.Tensor:
        """A further root for the pass, which makes it end in an all-reduce.

        DDP waits to hear from every parameter, and a shard may use few of them, or none. This root reaches
        them all, with no gradient. Preparing DDP now, and not in the forward, lets any number of forwards
        precede their backwards, or have none.
        """
        _pins = _torch.pin_accumulators(self._parameters)
        root = _Reach.apply(self._on_pass_begun, *self._parameters)
        # Otherwise the first buckets would wait for it, and not overlap with the rest of the pass.
        _torch.set_priority(root.grad_fn, _FIRST)
        return torch_distributed.prepare_reduction(self._ddp, root)

    def _scale(self, index: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        self._has_gradient[index] = True
        return gradient * self._ddp.process_group.size()

    def _on_pass_begun(self) -> None:
        if self._ddp.find_unused_parameters:
            return  # Then DDP sees to it.
        for index, parameter in enumerate(self._parameters):
            self._has_gradient[index] |= parameter.grad is not None
        # Queued from the queue, to come after the callback in which DDP writes the gradients.
        _torch.after_backward_pass(lambda: _torch.after_backward_pass(self._clear_unused))

    def _clear_unused(self) -> None:
        """DDP gives zeros to a parameter that no replica used. To an optimizer they are not like None."""
        users = torch.tensor(self._has_gradient, dtype=torch.int32, device=self._parameters[0].device)
        dist.all_reduce(users, group=self._ddp.process_group)
        for parameter, count in zip(self._parameters, users.tolist(), strict=True):
            if not count:
                _torch.drop_gradient(parameter)


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_backward: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.on_backward = on_backward
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor) -> Any:
        ctx.on_backward()
        return (None,) * len(ctx.needs_input_grad)
