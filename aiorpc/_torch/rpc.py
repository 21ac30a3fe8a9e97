"""The places outside `torch.distributed.rpc` that know of it."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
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
    show_refs_to_data_parallel(rpc.RRef)


def show_refs_to_data_parallel(ref_type: type) -> Callable[[], None]:
    """Lets `find_unused_parameters` look inside a ref that `forward` returns. Returns what undoes that."""
    names = vars(torch.nn.parallel.distributed)
    earlier = {name: names.get(name) for name in ("RPC_AVAILABLE", "RRef")}
    names.update(RPC_AVAILABLE=True, RRef=ref_type)
    return lambda: names.update(earlier)
