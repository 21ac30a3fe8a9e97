"""A stream of frames between two processes, or two ends in one."""

from __future__ import annotations

import asyncio
from typing import Protocol


class Sink(Protocol):
    async def write(self, frame: bytes) -> None: ...


class Link(Sink, Protocol):
    """One task reads and one writes. Both raise an `RpcError` if the stream breaks."""

    async def read(self) -> bytes | None:
        """The next frame, or None after the last."""


class MemoryLink:
    def __init__(self, incoming: asyncio.Queue[bytes], outgoing: asyncio.Queue[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    @staticmethod
    def pair() -> tuple[MemoryLink, MemoryLink]:
        one: asyncio.Queue[bytes] = asyncio.Queue(maxsize=4)
        other: asyncio.Queue[bytes] = asyncio.Queue(maxsize=4)
        return MemoryLink(one, other), MemoryLink(other, one)

    async def read(self) -> bytes | None:
        return await self._incoming.get()

    async def write(self, frame: bytes) -> None:
        await self._outgoing.put(frame)
