"""Joining a group, calling its workers, and leaving."""

from __future__ import annotations

import contextlib
import functools
import numbers
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiorpc import Disconnected
from aiorpc._torch import rpc as torch_rpc
from aiorpc.compat import _core, agent, calls, collectives, futures, handlers
from aiorpc.compat.agent import Agent, Destination, WorkerInfo
from aiorpc.compat.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from aiorpc.compat.rpc.options import BackendType, TensorPipeRpcBackendOptions, check_timeout
from aiorpc.compat.rref import RRef, create

Args = Iterable[Any] | None
Kwargs = Mapping[str, Any] | None

_patches = contextlib.ExitStack()  # Of torch, from `init_rpc` to `shutdown`.

# A launcher reports the first process to fail. One that has raised takes this long to be gone.
_EXIT_SECONDS = 2.0


def is_available() -> bool:
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: TensorPipeRpcBackendOptions | None = None,
) -> None:
    """Joins the group as worker `name`. Without a `world_size`, workers may come and go.

    Across hosts, every worker needs the same `AIORPC_TOKEN`, or `AIORPC_INSECURE=1`.
    """
    options = rpc_backend_options or TensorPipeRpcBackendOptions()
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"backend is a BackendType, not {backend!r}")
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(f"rpc_backend_options is aiorpc's TensorPipeRpcBackendOptions, not {type(options)}")
    if not isinstance(rank, numbers.Integral) or not isinstance(world_size, numbers.Integral | None):
        raise RuntimeError(f"rank and world_size are integers, not {rank!r} and {world_size!r}")
    WorkerInfo(name, rank)  # Checks the name.
    timeout = check_timeout(options.rpc_timeout)
    where = (
        options.init_method,
        None if rank == -1 else int(rank),
        None if not world_size or world_size == -1 else int(world_size),
    )
    with agent.starting:
        if agent.active is not None:
            raise RuntimeError("RPC is already initialized")
        threads = options.num_worker_threads
        group = _core.join(name, handlers.service, where, RRef, dict(options.device_maps), threads=threads)
        _core.also_wait_for(group, futures.callbacks_to_run)
        futures.take_over_wait_all()
        _patches.callback(futures.give_back_wait_all)
        _patches.callback(torch_rpc.show_refs_to_data_parallel(RRef))
        agent.active = Agent(group, timeout)


def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Leaves the group; if `graceful`, once all workers have called this and all work is done."""
    group = agent.current().group
    closing, own_error = group.close((timeout or None) if graceful else 0), sys.exc_info()[1]
    try:
        closing.wait()
    except Disconnected as error:
        if own_error is not None:  # This is a `finally` block, and that error says more.
            handlers.logger.warning("during shutdown: %s", error)
            return
        time.sleep(_EXIT_SECONDS)
        raise
    finally:
        agent.active = None
        _patches.close()
        if not closing.done():  # Ctrl-C.
            group.close(0)


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """That of the named worker, or of this one."""
    return agent.current().get_worker_info(worker_name)


def get_rpc_timeout() -> float:
    """The timeout, in seconds, of calls that give none."""
    return agent.current().timeout


def rpc_sync(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on worker `to` and returns the result. A `timeout` of 0 means none."""
    return calls.start(to, timeout, "run", _callable(func), *(args or ()), **(kwargs or {})).wait()


def rpc_async(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> futures.Future[Any]:
    """Like `rpc_sync`, but returns a `torch.futures.Future`, which can also be awaited."""
    return futures.Future(calls.start(to, timeout, "run", _callable(func), *(args or ()), **(kwargs or {})))


def remote(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Like `rpc_sync`, but the result stays on `to`, and an `RRef` to it is returned at once."""
    return create(to, timeout, "run", _callable(func), *(args or ()), **(kwargs or {}))


# Private in torch, but common in programs.


def _is_current_rpc_agent_set() -> bool:
    return agent.active is not None


def _get_current_rpc_agent() -> Agent:
    return agent.current()


def _set_rpc_timeout(timeout: float) -> None:
    agent.current().timeout = check_timeout(timeout)


def _require_initialized(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        agent.current()
        return function(*args, **kwargs)

    return checked


def _all_gather(
    obj: Any, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    return collectives.all_gather(obj, worker_names, timeout)


def _barrier(worker_names: Iterable[str]) -> None:
    collectives.all_gather(None, worker_names, UNSET_RPC_TIMEOUT)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    _core.wait(agent.current().group.barrier(), timeout or None)


def _callable(func: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    return func
