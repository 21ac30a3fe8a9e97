"""asyncio-native RPC for PyTorch over gRPC."""

import importlib
from typing import TYPE_CHECKING, Any

from aiorpc.concurrency.future import Future
from aiorpc.concurrency.loops import run
from aiorpc.config.tls import Tls
from aiorpc.errors import (
    DeadlineExceeded,
    Disconnected,
    LimitExceeded,
    NotFound,
    Overloaded,
    ProtocolError,
    RefLost,
    Rejected,
    RemoteError,
    RpcError,
    SerializationError,
    Unauthorized,
    UnsupportedTorch,
)
from aiorpc.limits import Limits
from aiorpc.runtime import hooks

if TYPE_CHECKING:
    from aiorpc import autograd, nn, optim
    from aiorpc.autograd.roots import backward, grad
    from aiorpc.client import Client, connect
    from aiorpc.cluster.broadcasting import broadcast
    from aiorpc.cluster.join import Group, join
    from aiorpc.cluster.pool import Pool, pool
    from aiorpc.cluster.spawn import Workers, spawn
    from aiorpc.codec import borrow
    from aiorpc.nn.collectives.default_group import process_group
    from aiorpc.profiler import Profile, profile
    from aiorpc.rref import RRef
    from aiorpc.runtime.inputs import streamed
    from aiorpc.runtime.scope import current
    from aiorpc.runtime.stream import Stream
    from aiorpc.server import Server, serve
    from aiorpc.serving.batching import Batch
    from aiorpc.serving.service import Service
else:
    # These need gRPC, NumPy or torch, and so are imported when they are first used.
    _DEFINED_IN = {
        "autograd.roots": ("backward", "grad"),
        "serving.batching": ("Batch",),
        "client": ("Client", "connect"),
        "cluster.broadcasting": ("broadcast",),
        "cluster.join": ("Group", "join"),
        "cluster.pool": ("Pool", "pool"),
        "cluster.spawn": ("Workers", "spawn"),
        "codec": ("borrow",),
        "nn.collectives.default_group": ("process_group",),
        "profiler": ("Profile", "profile"),
        "rref": ("RRef",),
        "runtime.inputs": ("streamed",),
        "runtime.scope": ("current",),
        "runtime.stream": ("Stream",),
        "server": ("Server", "serve"),
        "serving.service": ("Service",),
    }

    def __getattr__(name: str) -> Any:
        for module, names in _DEFINED_IN.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"aiorpc.{module}"), name))
        if name in ("autograd", "nn", "optim", "cluster", "telemetry", *_DEFINED_IN):
            return importlib.import_module(f"aiorpc.{name}")
        raise AttributeError(f"module 'aiorpc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


hooks.pending |= {
    "aiorpc.scripting.attach": False,
    "aiorpc.debugging.attach": False,
    "aiorpc.profiler.attach": True,
    "aiorpc.autograd.attach": True,
}

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Client",
    "DeadlineExceeded",
    "Disconnected",
    "Future",
    "Group",
    "LimitExceeded",
    "Limits",
    "NotFound",
    "Overloaded",
    "Pool",
    "Profile",
    "ProtocolError",
    "RRef",
    "RefLost",
    "Rejected",
    "RemoteError",
    "RpcError",
    "SerializationError",
    "Server",
    "Service",
    "Stream",
    "Tls",
    "Unauthorized",
    "UnsupportedTorch",
    "Workers",
    "autograd",
    "backward",
    "borrow",
    "broadcast",
    "connect",
    "current",
    "grad",
    "join",
    "nn",
    "optim",
    "pool",
    "process_group",
    "profile",
    "run",
    "serve",
    "spawn",
    "streamed",
]
