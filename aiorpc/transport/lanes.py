"""The lanes' names and meters, which memory large buffers live in, and the handshake for shared memory."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc.codec import Buffer
from aiorpc.errors import ProtocolError
from aiorpc.transport import memfd
from aiorpc.transport.arena import Arena
from aiorpc.transport.peer_memory import PeerMemory
from aiorpc.transport.pools import PrivatePool

logger = logging.getLogger("aiorpc")

LANES = ("grpc", "shm", "unix")


def check_lanes(lanes: Iterable[str] | None) -> tuple[str, ...]:
    if lanes is None:
        return LANES
    chosen = (lanes,) if isinstance(lanes, str) else tuple(lanes)
    if not chosen or any(lane not in LANES for lane in chosen):
        raise ValueError(f"lanes must be some of {LANES}, not {lanes!r}")
    return chosen


@dataclasses.dataclass(slots=True)
class Meter:
    bytes_received: int = 0
    bytes_sent: int = 0


class Traffic:
    """Bytes moved on each lane."""

    def __init__(self) -> None:
        self.grpc, self.shm, self.unix = Meter(), Meter(), Meter()

    def by_lane(self) -> dict[str, dict[str, int]]:
        return {lane: dataclasses.asdict(getattr(self, lane)) for lane in LANES}


class Lanes:
    def __init__(self, lanes: tuple[str, ...], *, is_client: bool) -> None:
        self.secret = os.urandom(16) if "shm" in lanes and memfd.AVAILABLE else b""
        self.private = PrivatePool()
        self.arena: Arena | None = None
        self._peer_memory: PeerMemory | None = None
        self._offered: tuple[int, memfd.Mapping] | None = None
        self._role, self._peer_role = ("client", "worker") if is_client else ("worker", "client")

    def allocate(self, size: int) -> Buffer:
        """Memory for data that is about to be sent. Any thread may call it."""
        arena = self.arena
        return (arena and arena.allocate(size)) or self.private.allocate(size)

    @property
    def is_offering(self) -> bool:
        return self._offered is not None

    def offer(self, peer_secret: bytes, size: int) -> dict[str, Any] | None:
        if not self.secret or not 0 < len(peer_secret) <= 64:
            return None
        try:
            self._offered = memfd.create(f"aiorpc-{self._role}-{peer_secret.hex()}", size)
        except OSError as error:
            logger.debug("no shared memory to offer: %s", error)
            return None
        return {"pid": os.getpid(), "fd": self._offered[0]}

    def accept(self, pid: int, fd: int, give_back: Callable[[int], None]) -> bool:
        if not self.secret or self._peer_memory is not None:
            return False
        try:
            mapping = memfd.open_offered(pid, fd, f"aiorpc-{self._peer_role}-{self.secret.hex()}")
        except OSError as error:
            logger.debug("the other side's shared memory is out of reach: %s", error)
            return False
        self._peer_memory = PeerMemory(mapping, give_back)
        return True

    def settle_offer(self, *, accepted: bool) -> None:
        offered, self._offered = self._offered, None
        if offered is not None:
            os.close(offered[0])
            if accepted:
                self.arena = Arena(offered[1])

    def take_block(self, offset: int, size: int) -> Buffer:
        if self._peer_memory is None:
            raise ProtocolError("a buffer lies in shared memory, which was not agreed on")
        return self._peer_memory.take(offset, size)

    def tick(self) -> None:
        for pool in (self.private, self.arena, self._peer_memory):
            if pool is not None:
                pool.tick()

    def close(self) -> None:
        self.settle_offer(accepted=False)
        self.private.close()
        if self._peer_memory is not None:
            self._peer_memory.close()
        self.arena = self._peer_memory = None
