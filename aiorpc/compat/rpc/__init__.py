"""`torch.distributed.rpc`."""

from aiorpc.compat.agent import WorkerInfo
from aiorpc.compat.rpc import api, constants, functions, options
from aiorpc.compat.rpc.api import (
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    _set_rpc_timeout,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from aiorpc.compat.rpc.options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from aiorpc.compat.rref import RRef

PyRRef = RRef

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "api",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
