"""Finding torch's store from an `init_method`. Whatever here uses the network blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import socket
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from aiorpc._torch import distributed as torch_distributed
from aiorpc.config.addresses import Address

_REQUEST_TIMEOUT = datetime.timedelta(seconds=30)
_PROBE_SECONDS = 2.0
_SIOCGIFADDR = 0x8915  # Linux's.


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a group meets, and as whom this process comes."""

    address: Address
    """Of a TCP store, or the path of a file store."""
    rank: int | None
    world_size: int | None
    interface: str = ""
    """The network interface to listen on, if not the one that leads to the store."""
    is_private: bool = False
    """Whether the members listen on Unix sockets, and so are all on this host."""

    @staticmethod
    def parse(init_method: str, rank: int | None, world_size: int | None) -> Place:
        torch_distributed.require("a group")
        if not isinstance(init_method, str):
            raise TypeError(f"init_method is a URL such as 'env://', not {init_method!r}")
        url = urlparse(init_method)
        given = dict(parse_qsl(url.query))
        if url.scheme == "env":
            given = {key: os.environ.get(key.upper(), "") for key in ("rank", "world_size")} | given
            address = _tcp_address(_variable("MASTER_ADDR"), _variable("MASTER_PORT"))
        elif url.scheme == "tcp" and url.hostname and url.port:
            address = _tcp_address(url.hostname, str(url.port))
        elif url.scheme == "file" and url.path:
            address = Address(path=url.path)
        else:
            raise ValueError(f"init_method is env://, tcp://HOST:PORT or file:///PATH, not {init_method!r}")
        rank = _number("rank", rank, given.get("rank"), least=0)
        world_size = _number("world_size", world_size, given.get("world_size"), least=1)
        if world_size is not None and (rank is None or rank >= world_size):
            raise ValueError(f"a group of {world_size} needs a rank from 0 to {world_size - 1}, not {rank}")
        return Place(address, rank, world_size)

    def __str__(self) -> str:
        return self.address.path or str(self.address)

    def open(self) -> tuple[dist.Store, bool] | None:
        """The store and whether this process hosts it, or None if its host has not come yet."""
        if self.address.path:
            return dist.FileStore(self.address.path, self.world_size or -1), False
        may_host = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if may_host and self.rank == 0:
            try:
                return self._tcp_store(is_host=True), True
            except dist.DistNetworkError:
                if self.world_size is not None or not self._is_up():
                    raise
        # Asked first, because torch's client would retry by itself, loudly and beyond cancelling.
        if self._is_up():
            return self._tcp_store(is_host=False), False
        if may_host and self.rank is None and _is_here(self.address.host):
            try:
                return self._tcp_store(is_host=True), True
            except dist.DistNetworkError:  # Another member was quicker.
                return None
        return None

    def default_addresses(self) -> tuple[str, str | None]:
        """Where to listen and what to advertise, so that whoever reaches the store reaches this process."""
        if self.interface:
            return str(Address(_address_of_interface(self.interface))), None
        host = self.address.host
        is_one_host = self.world_size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(self.world_size)
        if is_one_host or (host and self.address.is_loopback):
            return "127.0.0.1:0", None
        if not host:
            return "0.0.0.0:0", None
        family, kind, _, _, where = socket.getaddrinfo(host, self.address.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(where)  # This only picks a route.
            ours = Address(probe.getsockname()[0])
        if ours.is_loopback:
            # Many machines resolve their own name to loopback. The others know better what it means.
            return "0.0.0.0:0", host
        return str(ours), None

    def _tcp_store(self, *, is_host: bool) -> dist.Store:
        taken_over: dict[str, Any] = {}
        if is_host and self.is_private and self.address.is_loopback:  # torch would listen on every interface.
            with contextlib.suppress(OSError):  # A process group of ours may be hosting it already.
                family, *_, where = socket.getaddrinfo(
                    self.address.host, self.address.port, type=socket.SOCK_STREAM
                )[0]
                listener = socket.create_server(where, family=family)
                has_libuv = torch.__version__ >= "2.8"  # An older one cannot take a socket over.
                taken_over = {"master_listen_fd": listener.detach(), "use_libuv": has_libuv}
        return dist.TCPStore(
            self.address.host,
            self.address.port,
            is_master=is_host,
            timeout=_REQUEST_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,  # A process group may use the same port.
            **taken_over,
        )

    def _is_up(self) -> bool:
        try:
            with socket.create_connection((self.address.host, self.address.port), _PROBE_SECONDS) as probe:
                return probe.getsockname() != probe.getpeername()  # TCP lets a socket connect to itself.
        except OSError:
            return False


def _address_of_interface(name: str) -> str:
    import fcntl  # Not every system has it.

    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(256, b"\0"))
    except OSError:
        known = ", ".join(each for _, each in socket.if_nameindex())
        raise ValueError(f"there is no interface {name!r} with an IPv4 address; there are {known}") from None
    return socket.inet_ntoa(answer[20:24])


def _is_here(host: str) -> bool:
    try:
        family, kind, _, _, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(where)
    except OSError:
        return False
    return True


def _tcp_address(host: str, port: str) -> Address:
    address = Address.parse(f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    if not address.port:
        raise ValueError("the store's port cannot be 0, because the members could not find it")
    return address


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise ValueError(f"init_method='env://' needs the environment variable {name}, which torchrun sets")
    return os.environ[name]


def _number(name: str, value: int | None, text: str | None, *, least: int) -> int | None:
    if value is None and text:
        if not text.isdecimal():
            raise ValueError(f"{name} must be a whole number, not {text!r}")
        value = int(text)
    if value is not None and type(value) is not int:
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value
