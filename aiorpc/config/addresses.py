"""Addresses, as people type them."""

from __future__ import annotations

import dataclasses
import ipaddress
import os
import re
import urllib.parse

_HOST_NAME = re.compile(r"(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
_DOTTED_NUMBERS = re.compile(r"[0-9.]+")
_LONGEST_SOCKET_PATH = 107


@dataclasses.dataclass(frozen=True)
class Address:
    """A host and port, or the path of a Unix socket."""

    host: str = ""
    port: int = 0
    path: str = ""

    @staticmethod
    def parse(text: str) -> Address:
        """Reads `host:port`, `:port` (loopback), `[::1]:port`, `grpc://host:port` or `unix:PATH`."""
        if not isinstance(text, str):
            raise TypeError(f"an address is a string such as '127.0.0.1:7070', not {text!r}")
        rest = text.strip()
        if rest.startswith("unix:"):
            path = rest.removeprefix("unix:").removeprefix("//")
            if not path or len(os.fsencode(os.path.abspath(path))) > _LONGEST_SOCKET_PATH:
                raise ValueError(f"address {text!r} needs a path of 1 to {_LONGEST_SOCKET_PATH} bytes")
            if "%" in os.path.abspath(path) or not path.isprintable():  # gRPC would read % as an escape.
                raise ValueError(f"address {text!r} needs a printable path without %")
            return Address(path=os.path.abspath(path))
        if "," in rest:
            raise ValueError(f"{text!r} is not one address; for several workers, use pool()")
        scheme, separator, after = rest.partition("://")
        if separator and scheme.lower() not in ("grpc", "tcp"):
            raise ValueError(f"address {text!r} has an unknown scheme; write HOST:PORT or unix:PATH")
        host, colon, port = (after.rstrip("/") if separator else rest).rpartition(":")
        if not colon or not port or port.endswith("]"):
            raise ValueError(f"address {text!r} has no port; write HOST:PORT, such as 127.0.0.1:7070")
        if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
            raise ValueError(f"address {text!r} has a bad port; it must be a number up to 65535")
        if host.startswith("[") and host.endswith("]") and (ip := _ip(host[1:-1])) is not None:
            return Address(str(ip), int(port))
        if ":" in host:
            raise ValueError(f"address {text!r} needs brackets and a port for IPv6, such as [::1]:7070")
        if host and not _is_host(host):
            raise ValueError(f"address {text!r} has a bad host name")
        return Address(host.lower() or "127.0.0.1", int(port))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return bool(self.path) or self.host == "localhost" or (ip is not None and ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def grpc_target(self) -> str:
        """The address with its resolver, since gRPC would read a host named `unix` or `dns` as a scheme."""
        if self.path:
            return f"unix:{urllib.parse.quote(self.path)}"
        ip = _ip(self.host)
        return f"dns:///{self}" if ip is None else f"ipv{ip.version}:{self}"


def _is_host(host: str) -> bool:
    if _DOTTED_NUMBERS.fullmatch(host):
        return _ip(host) is not None
    return len(host) <= 254 and _HOST_NAME.fullmatch(host) is not None


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
