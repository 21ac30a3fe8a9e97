"""The places outside `torch.distributed.rpc` that know of it."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch
import torch.nn.parallel.distributed

_NATIVE = "torch._C._distributed_rpc"  # A build without RPC lacks it.
_IMPORTED_FROM_THERE = (
    "PyRRef",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "get_rpc_timeout",
)


def is_own_agent_running() -> bool:
    return _NATIVE in sys.modules and sys.modules[_NATIVE]._is_current_rpc_agent_set()


def replace_private_names(rpc: Any) -> None:
    native = sys.modules.setdefault(_NATIVE, types.ModuleType(_NATIVE))
    vars(torch._C).setdefault("_distributed_rpc", native)
    vars(native).update({name: getattr(rpc, name) for name in _IMPORTED_FROM_THERE})
    # `find_unused_parameters` looks inside a ref that `forward` returns.
    vars(torch.nn.parallel.distributed).update(RPC_AVAILABLE=True, RRef=rpc.RRef)
