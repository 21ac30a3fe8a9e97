"""What gRPC's clients and servers have in common: the import, fork safety, options and credentials."""

from __future__ import annotations

import asyncio
import codecs
import gc
import importlib
import os
import ssl
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from aiorpc.concurrency import loops
from aiorpc.config.tls import PathLike, Tls
from aiorpc.lazy import environment_defaults
from aiorpc.limits import Limits
from aiorpc.protocol.frames import MAX_FRAME_BYTES
from aiorpc.utils.files import Reloaded

# With its fork support on, gRPC crashes children that never use it, such as DataLoader workers. Its Python
# half reads this as it is imported, and its core as it first starts.
_WITHOUT_FORK_SUPPORT = {"GRPC_ENABLE_FORK_SUPPORT": "0"}

with environment_defaults(_WITHOUT_FORK_SUPPORT):
    import grpc

__all__ = ["grpc"]

# OpenTelemetry replaces the factories in `grpc.aio`, with interceptors that cannot carry `Exchange`.
channels, servers = map(importlib.import_module, ("grpc.aio._channel", "grpc.aio._server"))

T = TypeVar("T")

SERVICE = "aiorpc.v1.Worker"
STARTING = "the worker is starting"

_WINDOW_BYTES = 1280 << 10

_used_by: int | None = None

_loops_lock = threading.Lock()
_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def claim() -> None:
    """Starts gRPC for this process. Raises if a parent had done so before a fork, since gRPC would hang."""
    global _used_by
    if _used_by not in (None, os.getpid()):
        raise RuntimeError(loops.FORKED)
    if _used_by is None:
        _used_by = os.getpid()
        with environment_defaults(_WITHOUT_FORK_SUPPORT):
            grpc.insecure_channel("unix:unused").close()  # Starts the core, and dials nothing.


def has_been_used() -> bool:
    return _used_by is not None


def forget_closed_loops() -> None:
    """Removes closed loops from gRPC's table, which would keep them. Call it for a new channel or server."""
    with _loops_lock:
        _loops.add(asyncio.get_running_loop())
        for loop in [each for each in _loops if each.is_closed()]:
            _loops.discard(loop)
            _grpc_loop_table().pop(loop, None)


def _grpc_loop_table() -> dict[Any, Any]:
    """The table has no name in Python. Its owner shows itself as the reader that it gives a new loop."""
    readers: list[Any] = []
    running, probe = asyncio.get_running_loop(), asyncio.BaseEventLoop()
    probe.add_reader = lambda _socket, reader, *_: readers.append(reader)  # type: ignore[method-assign]
    asyncio._set_running_loop(probe)
    try:
        grpc.aio.init_grpc_aio()
        owners = [getattr(getattr(each, "func", each), "__self__", None) for each in readers]
        table = next((each for each in gc.get_referents(*owners) if type(each) is dict and probe in each), {})
        table.pop(probe, None)
    finally:
        asyncio._set_running_loop(running)
        probe.close()
    grpc.aio.shutdown_grpc_aio()
    return table


def common_options(limits: Limits) -> dict[str, Any]:
    """gRPC's options. It pings a silent peer after an eighth of `peer_timeout`, and waits out the rest."""
    timeout_ms = min(limits.peer_timeout, 86_400) * 1000
    ping_after, answer_within = max(int(timeout_ms / 8), 100), max(int(timeout_ms * 7 / 8), 100)
    return {
        "grpc.keepalive_time_ms": ping_after,
        "grpc.keepalive_timeout_ms": answer_within,
        "grpc.http2.ping_timeout_ms": answer_within,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.max_receive_message_length": MAX_FRAME_BYTES,
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
    }


def reloaded(tls: Tls, load: Callable[[Tls], T]) -> Reloaded[T]:
    if not isinstance(tls, Tls):
        raise TypeError(f"tls is an aiorpc.Tls, not {type(tls).__name__}")
    return Reloaded([tls.ca, tls.cert, tls.key], lambda: load(tls))


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    _check(tls)
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    """Credentials that give each new connection the certificates that are in the files then."""
    configurations = reloaded(tls, _server_configuration)
    in_use = configurations.get()

    def fetch() -> Any:
        nonlocal in_use
        before, in_use = in_use, configurations.get()
        return None if in_use is before else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, fetch, tls.verify_clients)


def _server_configuration(tls: Tls) -> Any:
    _check(tls)
    if tls.cert is None:
        raise ValueError("a worker's Tls needs cert and key")
    clients = _read(tls.ca) if tls.verify_clients else None
    return grpc.ssl_server_certificate_configuration([(_read(tls.key), _read(tls.cert))], clients)


def _read(path: PathLike | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)


def _check(tls: Tls) -> None:
    """Raises for bad certificate files. gRPC accepts any bytes, and fails later without saying why."""
    for path in (tls.ca, tls.cert, tls.key):
        _read(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
    except ssl.SSLError:
        raise ValueError(f"{tls.ca} holds no PEM certificate") from None
    try:
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password=b"")
    except ssl.SSLError:
        raise ValueError(
            f"{tls.cert} and {tls.key} are not a PEM certificate and its unencrypted key"
        ) from None


def ssl_context(tls: Tls, *, is_client: bool) -> ssl.SSLContext:
    """A context for the TCP socket, with the same certificates and checks as gRPC's credentials."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if is_client else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The authority may be an intermediate one.
    if tls.cert is not None:
        context.load_cert_chain(tls.cert, tls.key, password=b"")
    if tls.ca is not None:
        context.load_verify_locations(tls.ca)
    elif is_client and os.path.isfile(roots := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "")):
        context.load_verify_locations(roots)
    elif is_client:
        context.load_default_certs()
    if not is_client:
        context.num_tickets = 0
        context.verify_mode = ssl.CERT_REQUIRED if tls.verify_clients else ssl.CERT_NONE
    return context
