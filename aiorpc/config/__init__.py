"""Every option of `serve` and `connect`, declared once.

`pool`, `spawn`, `join` and the flags of `aiorpc worker` all take theirs from here.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiorpc.config.addresses import Address
from aiorpc.config.tls import Tls
from aiorpc.config.tokens import Source, Tokens
from aiorpc.lazy import has_torch, torch, torch_private
from aiorpc.limits import Limits

P = ParamSpec("P")
Fields = TypeVar("Fields")
First = TypeVar("First")
Result = TypeVar("Result")

LANES = ("grpc", "shm", "unix", "tcp")
DEFAULT_THREADS = 16
DEFAULT_GRACE = 30.0
MAX_NAME_LENGTH = 256
MAX_POOL_CONNECTIONS = 1024

# For the processes that aiorpc owns. It reports failures as errors, which gRPC's own lines would repeat.
QUIET_GRPC = {"GRPC_VERBOSITY": "NONE"}

DeviceMap = Mapping[Any, Any]

_SHOWN_FIRST = (
    "listen",
    "token",
    "tls",
    "insecure",
    "allow_code",
    "connect_timeout",
    "peers",
    "advertise",
    "name",
)


@dataclasses.dataclass(kw_only=True)
class Shared:
    """The options of both sides."""

    token: Source = None
    """By default, the one in AIORPC_TOKEN."""
    tls: Tls | None = None
    allow_code: bool = False
    """Let the other side run any code here, as this user."""
    limits: Limits | None = None
    lanes: Iterable[str] | None = None
    """How data may travel (default: grpc,shm,unix,tcp)."""

    def __post_init__(self) -> None:
        for name, kind in (("tls", Tls), ("limits", Limits)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} is an aiorpc.{kind.__name__}, not {type(value).__name__}")
        self.lanes = check_lanes(self.lanes)
        if isinstance(self.token, Mapping) and not isinstance(self, ServeOptions):
            raise TypeError("a client's token is one string; only a worker takes named tokens")
        self.tokens = Tokens(self.token)
        if not isinstance(self.token, Mapping | os.PathLike):
            self.token = self.own_token()

    def own_token(self) -> str:
        """What this side shows to a worker, as its file has it now. Empty for none."""
        return self.tokens.current().own(getattr(self, "name", None))


@dataclasses.dataclass(kw_only=True)
class ConnectOptions(Shared):
    connect_timeout: float | None = None
    """How many seconds to wait for a worker to appear. Without it, dialling tries once."""
    device_map: DeviceMap | None = None
    """This side's devices, mapped to the worker's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seconds("connect_timeout", self.connect_timeout)
        self.device_map = check_device_map(self.device_map)


@dataclasses.dataclass(kw_only=True)
class PoolOptions(ConnectOptions):
    connections: int = 1
    """For each address. Behind a proxy, each may lead to another replica."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.connections) is not int or not 0 < self.connections <= MAX_POOL_CONNECTIONS:
            raise ValueError(
                f"connections is an int from 1 to {MAX_POOL_CONNECTIONS}, not {self.connections!r}"
            )


@dataclasses.dataclass
class ServeOptions(Shared):
    listen: str = "127.0.0.1:0"
    """HOST:PORT, [IPV6]:PORT or unix:PATH; port 0 picks one."""
    _: dataclasses.KW_ONLY
    name: str | None = None
    """What errors and peers call this worker (default: its address)."""
    insecure: bool = False
    """Allow code, or listen beyond loopback, without credentials."""
    peers: Mapping[str, str] | Iterable[str] | None = None
    """The only workers that this one dials: addresses, each with or without a name."""
    advertise: str | None = None
    """Where peers reach this worker, if not where it listens."""
    threads: int | None = None
    """How many plain handlers run at once (default: 16)."""
    profile_operators: bool = False
    """Let a client's profile show torch's operators, even if this worker allows no code."""
    tcp_port: int = 0
    """The port of the tcp lane, for a firewall to let through (default: any free one)."""
    max_connection_age: float | None = None
    """After this long a client moves to a new stream, so that a proxy can reload (default: never)."""
    tracebacks: bool = True
    """Send callers the tracebacks of handlers; the worker's log has them either way."""
    access_log: bool | str = False
    """Log one line for each call."""
    open_inference: bool = False
    """Also serve the Open Inference Protocol (KServe v2), as Triton does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        threads, name, peers = self.threads, self.name, self.peers
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ValueError(f"threads must be a positive int, not {threads!r}")
        if name is not None and not is_name(name):
            raise ValueError(
                f"a worker's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
            )
        if type(self.tcp_port) is not int or not 0 <= self.tcp_port < 1 << 16:
            raise ValueError(f"tcp_port is a number from 0 to 65535, not {self.tcp_port!r}")
        self.max_connection_age = check_seconds("max_connection_age", self.max_connection_age)
        if self.max_connection_age == 0:
            raise ValueError("max_connection_age must be above 0")
        if self.access_log not in (False, True, "text", "json"):
            raise ValueError(f"access_log is True, False, 'text' or 'json', not {self.access_log!r}")
        if isinstance(peers, str):
            raise TypeError(f"peers is a dict or a list of addresses, such as [{peers!r}]")
        self.peers = dict(peers) if isinstance(peers, Mapping) else {each: each for each in peers or ()}
        for address in self.peers.values():
            Address.parse(address)
        address = Address.parse(self.listen)
        self.advertised(address)
        authenticates = self.token or (self.tls is not None and self.tls.verify_clients)
        if not authenticates and not self.insecure and (self.allow_code or not address.is_loopback):
            risk = "allows code" if self.allow_code else f"listens on {address}, beyond loopback,"
            raise ValueError(
                f"a worker that {risk} needs a token (token= or AIORPC_TOKEN) or client certificates. "
                "To let anyone in, pass insecure=True (--insecure)."
            )

    def advertised(self, bound: Address) -> Address:
        """The address to give to others. Without a port, or with 0, `advertise` means the bound one."""
        advertise = self.advertise
        if advertise is None:
            return dataclasses.replace(bound, host=socket.gethostname()) if bound.is_wildcard else bound
        has_port = advertise.startswith("unix:") or (":" in advertise and not advertise.endswith("]"))
        address = Address.parse(advertise if has_port else f"{advertise}:0")
        return address if address.path or address.port else dataclasses.replace(address, port=bound.port)


def takes(
    kind: Callable[P, Fields],
) -> Callable[[Callable[[First, Fields], Result]], Callable[Concatenate[First, P], Result]]:
    """Spreads a function's second parameter out into the fields of that class."""

    def decorate(function: Callable[[First, Fields], Result]) -> Any:
        own = inspect.signature(function)
        first = next(iter(own.parameters.values()))
        fields = dict(inspect.signature(kind).parameters)
        leading = [fields.pop(name) for name in _SHOWN_FIRST if name in fields]
        signature = own.replace(parameters=[first, *leading, *fields.values()])

        @functools.wraps(function)
        def spread(*args: Any, **kwargs: Any) -> Result:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(given.pop(first.name), kind(**given))  # type: ignore[call-arg]

        spread.__signature__ = signature  # type: ignore[attr-defined]
        return spread

    return decorate


def split_options(function: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sorts options into those for `serve` and those for `connect`. Some are for both."""
    serving, connecting = (
        {field.name: options[field.name] for field in dataclasses.fields(kind) if field.name in options}
        for kind in (ServeOptions, ConnectOptions)
    )
    if unknown := options.keys() - serving.keys() - connecting.keys():
        raise TypeError(f"{function}() has no option {min(unknown)!r}")
    return serving, connecting


def is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()


def check_lanes(lanes: Iterable[str] | None) -> tuple[str, ...]:
    if lanes is None:
        return LANES
    chosen = (lanes,) if isinstance(lanes, str) else tuple(lanes)
    if not chosen or any(lane not in LANES for lane in chosen):
        raise ValueError(f"lanes must be some of {LANES}, not {lanes!r}")
    return chosen


def check_seconds(name: str, seconds: float | None) -> float | None:
    """Infinity becomes None."""
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} is a number of seconds or None, not {seconds!r}")
    if math.isnan(seconds) or seconds < 0:
        raise ValueError(f"{name} cannot be {seconds!r}")
    return None if seconds > 1e9 else float(seconds)


def check_device_map(device_map: DeviceMap | None) -> dict[str, str]:
    pairs = {_device_name(ours): _device_name(theirs) for ours, theirs in (device_map or {}).items()}
    if len(set(pairs.values())) != len(pairs):
        raise ValueError(f"device_map must be one to one, so that results can come back: {device_map!r}")
    return pairs


def _device_name(device: Any) -> str:
    if not has_torch():
        return str(device)  # The worker checks it.
    try:
        if isinstance(device, int):
            # A client without an accelerator can still mean the worker's.
            accelerator = torch_private.accelerator()
            parsed = torch.device("cuda" if accelerator is None else accelerator.type, device)
        else:
            parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device_map has a bad device {device!r}: {error}") from None
    return parsed.type if parsed.type in ("cpu", "meta") else f"{parsed.type}:{parsed.index or 0}"
