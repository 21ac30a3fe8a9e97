"""A member of a group: where it listens, and whether another member may dial it.

Anyone who can reach the store can write to it, and a member runs what its peers send. So an address from
the store is dialled only if it is signed with the group's token, or, in a group without credentials, if it
is a Unix socket that only this user can have made.
"""

from __future__ import annotations

import dataclasses
import hmac
import os
import re
import socket
import stat
from pathlib import Path

from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, RpcError, Unauthorized

_NAME = re.compile(r"[A-Za-z0-9_:.-]{1,127}")
_PROBE_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Member:
    id: str
    """New at every join."""
    name: str
    rank: int | None
    world_size: int | None
    address: str
    host: str
    signature: str = ""

    def signed(self, token: str | None) -> Member:
        fields = repr(dataclasses.astuple(self)[:-1]).encode()
        signature = hmac.new(token.encode(), fields, "sha256").hexdigest() if token else ""
        return dataclasses.replace(self, signature=signature)

    def clash_with(self, other: Member) -> str | None:
        if other.name == self.name:
            return f"the name {self.name!r} is not unique in the group"
        if other.rank == self.rank and self.rank is not None:
            return f"rank {self.rank} is not unique in the group: {other.name} and {self.name} both have it"
        return None

    def is_gone(self, seen_from: Member) -> bool:
        """Whether nothing listens at its address any more. Blocks, and sends nothing."""
        address = Address.parse(self.address)
        if self.host == seen_from.host and self.address == seen_from.address:
            return True
        if self.host != seen_from.host and address.is_loopback:
            return False
        try:
            if address.path:
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.settimeout(_PROBE_SECONDS)
                    probe.connect(address.path)
            else:
                socket.create_connection((address.host, address.port), _PROBE_SECONDS).close()
        except OSError as error:
            return not isinstance(error, PermissionError)
        return False


@dataclasses.dataclass(frozen=True)
class Trust:
    token: str | None = dataclasses.field(repr=False)
    is_private: bool
    """There are no credentials and no waiver, so file permissions are all that keeps others out."""

    def objection(self, me: Member, other: Member) -> RpcError | None:
        """Why `me` must not, or cannot, work with `other`."""
        if other.host != me.host:
            if self.is_private:
                return Unauthorized(
                    f"{other.name} is on another host, and a group across hosts needs the same AIORPC_TOKEN "
                    "on every member. To let anyone in, pass insecure=True or set AIORPC_INSECURE=1."
                )
            for member in (me, other):
                if member.signature == member.signed(self.token).signature and _is_local(member):
                    return Disconnected(
                        f"{me.name} and {other.name} are on different hosts, but {member.name} can only be "
                        f"reached on its own, at {member.address}. Give every member a MASTER_ADDR that is "
                        "not loopback, or pass listen= and advertise=."
                    )
        if not hmac.compare_digest(other.signature.encode(), other.signed(self.token).signature.encode()):
            return Unauthorized(f"{me.name} and {other.name} do not have the same token (AIORPC_TOKEN)")
        if self.is_private and not _is_private_socket(Address.parse(other.address)):
            return Unauthorized(
                f"{other.name} does not listen on a socket that is private to this user. Set the same "
                "AIORPC_TOKEN on every member."
            )
        return None


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a member's name is a string, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(f"a member's name is 1 to 127 letters, digits and '_-:.', not {name!r:.80}")


def this_host() -> str:
    """Equal in two processes if they share a loopback interface, which containers of one machine need not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def _is_local(member: Member) -> bool:
    return Address.parse(member.address).is_loopback


def _is_private_socket(address: Address) -> bool:
    if not address.path:
        return False
    try:
        folder, *above = (os.lstat(each) for each in Path(address.path).parents)
    except (OSError, ValueError):
        return False
    user = os.geteuid()
    if not stat.S_ISDIR(folder.st_mode) or folder.st_uid != user or folder.st_mode & 0o077:
        return False
    # Whoever can rename a directory on the way can put another in its place.
    return all(
        stat.S_ISDIR(each.st_mode)
        and each.st_uid in (user, above[-1].st_uid)
        and (each.st_mode & stat.S_ISVTX or not each.st_mode & stat.S_IWOTH)
        for each in above
    )
