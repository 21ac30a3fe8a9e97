"""asyncio-native RPC for PyTorch over gRPC."""

import importlib
from typing import Any

from aiorpc import autograd
from aiorpc.autograd.roots import backward, grad
from aiorpc.client import Client, connect
from aiorpc.cluster.spawn import Workers, spawn
from aiorpc.codec import borrow
from aiorpc.errors import (
    DeadlineExceeded,
    Disconnected,
    LimitExceeded,
    NotFound,
    Overloaded,
    ProtocolError,
    RefLost,
    RemoteError,
    RpcError,
    SerializationError,
    Unauthorized,
)
from aiorpc.future import Future
from aiorpc.limits import Limits
from aiorpc.loops import run
from aiorpc.profiler import Profile, profile
from aiorpc.rref import RRef
from aiorpc.runtime.scope import current
from aiorpc.runtime.stream import Stream
from aiorpc.server import Server, serve
from aiorpc.service import Service
from aiorpc.tls import Tls

__version__ = "0.1.0"

__all__ = [
    "Client",
    "DeadlineExceeded",
    "Disconnected",
    "Future",
    "LimitExceeded",
    "Limits",
    "NotFound",
    "Overloaded",
    "Profile",
    "ProtocolError",
    "RRef",
    "RefLost",
    "RemoteError",
    "RpcError",
    "SerializationError",
    "Server",
    "Service",
    "Stream",
    "Tls",
    "Unauthorized",
    "Workers",
    "autograd",
    "backward",
    "borrow",
    "connect",
    "current",
    "grad",
    "profile",
    "run",
    "serve",
    "spawn",
]

_LAZY = {
    "Batch": "aiorpc.batching",
    "Group": "aiorpc.cluster.join",
    "join": "aiorpc.cluster.join",
    "Pool": "aiorpc.cluster.pool",
    "pool": "aiorpc.cluster.pool",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "optim", "compat"):
        return importlib.import_module(f"aiorpc.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'aiorpc' has no attribute {name!r}")
