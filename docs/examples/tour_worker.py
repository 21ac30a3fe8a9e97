"""The worker for the Node and C++ examples, and for grpcurl. In this folder:

aiorpc worker tour_worker:service --listen 127.0.0.1:7070
"""

import asyncio
from collections.abc import Iterator

import torch

import aiorpc

service = aiorpc.Service()


@service.expose
def scale(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    """Multiplies a tensor by a number."""
    return x * by


@service.expose(grad=True)
def energy(x: torch.Tensor) -> torch.Tensor:
    """The sum of squares. Callers may ask for its gradient."""
    return x.square().sum()


@service.expose
def countdown(start: int) -> Iterator[int]:
    """Yields start, start - 1, ... 1."""
    yield from range(start, 0, -1)


@service.expose
async def nap(seconds: float) -> None:
    """Sleeps, to have something to cancel."""
    await asyncio.sleep(seconds)


@service.expose
class Counter:
    """Each client makes its own."""

    def __init__(self, start: int = 0) -> None:
        self.total = start

    def add(self, n: int) -> int:
        self.total += n
        return self.total
