"""The private torch names behind process groups and data-parallel training.

They are apart from `_torch` because some builds of torch have no `torch.distributed`.
"""

from __future__ import annotations

import dis
import functools
import json
import socket
import uuid
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.parallel import DistributedDataParallel

from aiorpc._torch import nccl
from aiorpc.utils import threads

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import GradBucket, Work
else:
    GradBucket = Work = object

__all__ = ["BatchNormBase", "GradBucket", "Work"]

# Unlike `torch.compiler.disable`, it does not import the compiler until the function is called.
never_compiled = torch._disable_dynamo

# torch 2.6 does not keep the `Work` of a Python group alive, and its C++ then waits for ever on what is left.
WORKS_TO_KEEP = 8 if torch.__version__ < "2.7" else 0

_recorders: dict[dist.ProcessGroup, Any] = {}  # A hook records for as long as it is held.


def require(feature: str) -> None:
    if not dist.is_available():
        raise RuntimeError(f"{feature} needs torch.distributed, which this build of torch does not have")


def store_on(listener: socket.socket, address: tuple[str, int], timeout: timedelta) -> dist.Store:
    has_libuv = torch.__version__ >= "2.8"  # An older one cannot take a socket over.
    return dist.TCPStore(
        *address, is_master=True, timeout=timeout, master_listen_fd=listener.detach(), use_libuv=has_libuv
    )


def private_group(
    store: dist.Store,
    rank: int,
    size: int,
    host: str | None,
    timeouts: tuple[timedelta, timedelta],
    *,
    gpu: torch.device | None,
) -> dist.ProcessGroup:
    """A group that stands by itself, where `new_group` would need the default one.

    Gloo listens on `host`, or without one where `GLOO_SOCKET_IFNAME` says. The `timeouts` are for connecting
    and for each collective. An older torch has only one, and takes the second. With a `gpu`, it has NCCL too.
    """
    has_both = hasattr(dist.ProcessGroup, "set_timeout")
    timeout = timeouts[not has_both]
    kinds = dist.ProcessGroup.BackendType
    group: Any = dist.ProcessGroup(store, rank, size)
    gloo_class: Any = dist.ProcessGroupGloo
    if host is None:
        gloo = gloo_class(store, rank, size, timeout)
    else:
        options = gloo_class._Options()
        options._devices = [gloo_class.create_device(hostname=host)]
        options._timeout = timeout
        gloo = gloo_class(store, rank, size, options)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    name = f"aiorpc-{uuid.uuid4()}"
    if gpu is not None:
        nccl.add_to(group, store, gpu, name, timeout)
    group._set_default_backend(kinds.GLOO if gpu is None else kinds.NCCL)
    group._set_group_name(name)
    if has_both:
        group.set_timeout(timeouts[1])
    return group


def has_gloo(group: Any) -> bool:
    return any(group._get_backend(device).name() == "gloo" for device in group._device_types)


def finished_work(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future)


def remember(group: dist.ProcessGroup) -> None:
    """Registers the group's ranks for functions such as `broadcast`. `forget` the group after use."""
    dist.distributed_c10d._world.pg_group_ranks[group] = {each: each for each in range(group.size())}
    hook = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
    if hook is not None and nccl.backend_of(group) is not None:  # The new backend records nothing by itself.
        _recorders[group] = hook.attach(group, list(range(group.size())))


def forget(group: dist.ProcessGroup) -> None:
    dist.distributed_c10d._world.pg_group_ranks.pop(group, None)
    if (hook := _recorders.pop(group, None)) is not None:
        hook.remove()


def registered_groups() -> list[dist.ProcessGroup]:
    """The default group and those made from it."""
    return list(dist.distributed_c10d._world.pg_backend_config)


def forget_groups() -> None:
    """Resets the groups' names after a failed `init_process_group`, so that all ranks agree on the next."""
    dist.distributed_c10d._world.group_count = 0


def default_timeout(backend: str) -> timedelta:
    return dist.distributed_c10d._get_default_timeout(dist.Backend(backend) if backend == "nccl" else backend)  # type: ignore[arg-type]


def is_any_thread_in_distributed() -> bool:
    """Whether a thread may be waiting for a message, for the store, or for a new group's members."""
    with threads.stacks() as stacks:
        return any(
            str(top.f_globals.get("__name__")).startswith("torch.distributed.") or _is_in_native_wait(top)
            for top, *_ in stacks.values()
        )


def _is_in_native_wait(frame: FrameType) -> bool:
    """Whether the frame is in a C++ `wait`, as for the work of `irecv`, of which torch has no record."""
    done = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
    return [each.argval for each in done if each.opname in ("LOAD_ATTR", "LOAD_METHOD")][-1:] == ["wait"]


def operations_started(group: Any) -> int:
    """The number of the group's collectives, and of messages between two members."""
    return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)


def is_in_collective(group: dist.ProcessGroup) -> bool:
    """Whether torch's flight recorder has one of the group's as started and not finished."""
    c10d: Any = torch._C._distributed_c10d
    dumps: list[Any] = [
        getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    ]
    if (backend := nccl.backend_of(group)) is not None and dumps[0] and "backend:" in dumps[0].__doc__:
        dumps.append(functools.partial(dumps[0], backend=backend.name()))  # Each has a recorder of its own.
    traces = [json.loads(dump(includeCollectives=True, onlyActive=True)) for dump in dumps if dump]
    return any(
        entry["process_group"][0] == group.group_name and not entry["retired"]
        for trace in traces
        for entry in trace.get("entries", ())
    )


def reduced_parameters(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    """The parameters whose gradients DDP averages."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return [each for name, each in module.named_parameters() if each.requires_grad and name not in ignored]


def broadcast_buffers_if_due(ddp: DistributedDataParallel) -> None:
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    ddp.require_forward_param_sync = ddp.module.training


def prepare_reduction(ddp: DistributedDataParallel, output: torch.Tensor) -> torch.Tensor:
    """What DDP does around a forward, so that the next backward, from the tensor returned, all-reduces."""
    ddp.require_forward_param_sync = False
    ddp._pre_forward(output)
    return ddp._post_forward(output)


def bucket_order(ddp: Any) -> list[torch.Tensor]:
    """A collective. The parameters as the next all-reduce will lay them out, which decides its last bits."""
    ddp.reducer._rebuild_buckets()
    return [each for bucket in ddp.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()]


def remove_hooks(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()
