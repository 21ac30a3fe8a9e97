"""TLS settings."""

from __future__ import annotations

import dataclasses
import os

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. A worker uses the same settings to listen and to dial its peers."""

    cert: PathLike | None = None
    """This side's certificate chain. A worker needs one; a client only for mutual TLS."""
    key: PathLike | None = None
    """The private key of `cert`."""
    ca: PathLike | None = None
    """The authorities that vouch for the other side. Without it, a client trusts the usual public ones."""
    verify_clients: bool = False
    """Mutual TLS: the worker admits only clients with a certificate from `ca`."""
    server_name: str | None = None
    """The name to expect in the worker's certificate, if it is not the host in the address."""

    def __post_init__(self) -> None:
        for name in ("cert", "key", "ca"):
            path = getattr(self, name)
            # Without the value, which may be a key.
            if not isinstance(path, str | os.PathLike | None) or "-----BEGIN" in str(path):
                raise TypeError(f"Tls.{name} is the path of a PEM file")
        if (self.cert is None) != (self.key is None):
            raise ValueError("Tls needs both cert and key, or neither")
        if self.verify_clients and self.ca is None:
            raise ValueError("Tls(verify_clients=True) needs the ca that issues client certificates")
