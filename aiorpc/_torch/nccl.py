"""NCCL's backends in torch. From 2.16 on `ProcessGroupNCCL` is a rewritten one, which 2.15 has beside it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CUDA = torch.device("cuda")

_lock = threading.Lock()
_open_blocks: list[None] = []
_earlier: dict[str, str | None] = {}


def _defaults() -> dict[str, str]:
    return {
        "TORCH_NCCL_ENABLE_MONITORING": "0",  # It ends a process whose watchdog is slow.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # Before it aborts, the watchdog waits four times this.
        # For `is_in_collective`. An older torch records nothing.
        "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.9" else "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",
        # NCCL asks for this where a communicator may be aborted. With an older torch it can hang.
        **({"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"} if torch.__version__ >= "2.8" else {}),
        # This torch cannot be asked about a timeout afterwards, so the collective itself has to raise.
        **({"TORCH_NCCL_BLOCKING_WAIT": "1"} if torch.__version__ < "2.7" else {}),
    }


@contextlib.contextmanager
def settings(local_rank: int | None = None) -> Iterator[None]:
    """A group that is made in the block is aborted after an error, and its process goes on.

    torchrun sets the opposite. An unbound group of the new backend takes `local_rank`'s GPU.
    """
    with _lock:
        wanted = {name: value for name, value in _defaults().items() if name not in os.environ}
        wanted |= {_ERROR_HANDLING: "2"} | ({} if local_rank is None else {"LOCAL_RANK": str(local_rank)})
        for name, value in wanted.items():
            _earlier.setdefault(name, os.environ.get(name))
            os.environ[name] = value
        _open_blocks.append(None)
    try:
        yield
    finally:
        with _lock:
            _open_blocks.pop()
            while _earlier and not _open_blocks:  # Blocks of different threads end in any order.
                name, earlier = _earlier.popitem()
                os.environ.pop(name, None) if earlier is None else os.environ.update({name: earlier})


def add_to(group: Any, store: dist.Store, device: torch.device, name: str, timeout: timedelta) -> None:
    """Gives a group that stands by itself a backend for that GPU."""
    c10d: Any = torch._C._distributed_c10d
    kind = c10d.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    options.group_name, options.global_ranks_in_group = name, list(range(group.size()))
    # The new one connects at once, and would otherwise take the GPU that has the rank's number.
    bound = [device] if kind is getattr(c10d, "ProcessGroupNCCL2", None) else []
    with settings():
        backend = kind(dist.PrefixStore("nccl", store), group.rank(), group.size(), options, *bound)
    group.bound_device_id = device  # Registering hands it to the backend.
    group._register_backend(_CUDA, dist.ProcessGroup.BackendType.NCCL, backend)


def backend_of(group: Any) -> Any:
    """None for a group without NCCL."""
    if _CUDA not in group._device_types:
        return None
    backend = group._get_backend(_CUDA)
    return backend if "nccl" in backend.name().lower() else None


def has_failed(group: Any) -> bool:
    """Whether its watchdog has seen an error or a timeout."""
    error = getattr(backend_of(group), "get_error", lambda: None)()
    return error is not None and error.name != "SUCCESS"


def abort(groups: Sequence[Any]) -> None:
    """One abort could wait for the kernels of another communicator, unless NCCL has them as a group."""
    backends = [backend for group in groups if (backend := backend_of(group)) is not None]
    with contextlib.ExitStack() as stack:
        if len(backends) > 1:
            first = backends[0]
            is_old = hasattr(first, "_group_start")
            stack.enter_context(contextlib.suppress(RuntimeError))  # The first has been aborted by the end.
            with contextlib.suppress(RuntimeError):
                (first._group_start if is_old else first._start_coalescing)()
                stack.callback(first._group_end if is_old else first._end_coalescing)
        for backend in reversed(backends):
            with contextlib.suppress(RuntimeError):  # The others still have to go.
                backend.abort()
