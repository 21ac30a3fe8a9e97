"""The "shm" lane: on one host, large buffers lie in a file that both sides have mapped."""

from __future__ import annotations

import logging
import os
from typing import Any

from aiorpc.codec import Buffer, memory
from aiorpc.errors import ProtocolError
from aiorpc.protocol.session import Session
from aiorpc.transport import memfd
from aiorpc.transport.arena import Arena
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.interfaces import BufferChannel, Handshake, Meter, Transfer
from aiorpc.transport.peer_memory import PeerMemory
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_COPY_SLICE = 1 << 20


class SharedMemoryChannel(BufferChannel, Handshake):
    """Lends blocks of this side's file, and takes blocks of the other side's."""

    def __init__(self, session: Session, deliveries: Deliveries, meter: Meter, *, is_wanted: bool) -> None:
        self.arena: Arena | None = None
        self._outbox = session.outbox
        self._size = session.limits.shared_memory_bytes
        self._deliveries = deliveries
        self._meter = meter
        self._secret = os.urandom(16) if is_wanted and memfd.AVAILABLE else b""
        self._peer_memory: PeerMemory | None = None
        self._offered: tuple[int, memfd.Mapping] | None = None
        self._role, self._peer_role = ("client", "worker") if session.is_client else ("worker", "client")

    # The handshake.

    @property
    def is_under_way(self) -> bool:
        return self._offered is not None

    def hello(self) -> dict[str, Any]:
        return {"shared_memory_secret": self._secret}

    def on_hello(self, hello: pb.Hello) -> None:
        if not self._secret or not 0 < len(hello.shared_memory_secret) <= 64:
            return
        try:
            self._offered = memfd.create(
                f"aiorpc-{self._role}-{hello.shared_memory_secret.hex()}", self._size
            )
        except OSError as error:
            logger.debug("no shared memory to offer: %s", error)
        else:
            self._say(offer={"pid": os.getpid(), "fd": self._offered[0]})

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        if body == "release" and self.arena is not None:
            for offset in envelope.release.blocks:
                self.arena.take_back(offset)
        elif body == "shared_memory":
            step = envelope.shared_memory
            match step.WhichOneof("step"):
                case "offer":
                    self._say(accepted=self.accept(step.offer.pid, step.offer.fd))
                case "accepted":
                    self._settle_offer(step.accepted)
                case "placed":
                    self._on_placed(step.placed.buffer, step.placed.block)

    def accept(self, pid: int, fd: int) -> bool:
        if not self._secret or self._peer_memory is not None:
            return False
        try:
            opened = memfd.open_offered(pid, fd, f"aiorpc-{self._peer_role}-{self._secret.hex()}")
        except OSError as error:
            logger.debug("the other side's shared memory is out of reach: %s", error)
            return False
        self._peer_memory = PeerMemory(*opened, self._outbox.release_block)
        return True

    def _settle_offer(self, accepted: bool) -> None:
        offered, self._offered = self._offered, None
        if offered is not None:
            os.close(offered[0])
            if accepted:
                self.arena = Arena(offered[1])

    def _say(self, **step: Any) -> None:
        self._outbox.put({"shared_memory": step})

    # Buffers.

    def allocate(self, size: int) -> Buffer | None:
        arena = self.arena
        return None if arena is None else arena.allocate(size)

    def hand_over(self, buffer: Buffer) -> dict[str, int] | None:
        if self.arena is None or not self.arena.owns(buffer):
            return None
        self._meter.bytes_sent += buffer.size
        return {"block": self.arena.lend(buffer)}

    def take(self, row: pb.Buffer) -> Buffer | None:
        return self._take_block(row.block, row.size) if row.HasField("block") else None

    def send_piece(self, transfer: Transfer) -> int | None:
        buffer, start = transfer.buffer, transfer.sent
        if buffer.borrowed and not start:  # Only now, so that the transfers that wait take no room.
            transfer.block = self.allocate(buffer.size)
        if (block := transfer.block) is None:
            return None
        size = min(_COPY_SLICE, buffer.size - start)
        memory.copy(block.address + start, buffer.address + start, size)
        if start + size == buffer.size:
            self._say(placed={"buffer": transfer.id, **(self.hand_over(block) or {})})
        return size

    def _on_placed(self, buffer_id: int, offset: int) -> None:
        size = self._deliveries.size_of(buffer_id)
        if size is None:
            self._outbox.release_block(offset)
        else:
            self._deliveries.complete(buffer_id, self._take_block(offset, size))

    def _take_block(self, offset: int, size: int) -> Buffer:
        if self._peer_memory is None:
            raise ProtocolError("a buffer lies in shared memory, which was not agreed on")
        buffer = self._peer_memory.take(offset, size)
        self._meter.bytes_received += size
        return buffer

    def tidy(self, is_tick: bool) -> bool:
        for pool in (self.arena, self._peer_memory) if is_tick else ():
            if pool is not None:
                pool.tick()
        return self.arena is not None and self.arena.cool()

    def close(self) -> None:
        self._settle_offer(False)
        if self._peer_memory is not None:
            self._peer_memory.close()
        self.arena = self._peer_memory = None
