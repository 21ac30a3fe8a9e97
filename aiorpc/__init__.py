"""asyncio-native RPC for PyTorch over gRPC."""

from aiorpc import autograd, nn, optim
from aiorpc.autograd.roots import backward, grad
from aiorpc.batching import Batch
from aiorpc.client import Client, connect
from aiorpc.cluster.join import Group, join
from aiorpc.cluster.pool import Pool, pool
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
    "join",
    "nn",
    "optim",
    "pool",
    "profile",
    "run",
    "serve",
    "spawn",
]
