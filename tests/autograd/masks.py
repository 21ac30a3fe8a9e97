"""Checkpointed dropout whose threads are made to take turns between their draws."""

import asyncio
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from tests.support import PATIENCE


def dropout(x):
    return nn.functional.dropout(x, 0.5)


def interleaved(x, barrier):
    for _ in range(2):
        barrier.wait(PATIENCE)
        x = dropout(x)
    return x


def checkpointed(x, barrier, device, reentrant):
    return checkpoint(interleaved, x.to(device), barrier, use_reentrant=reentrant)


async def check_overlapping_checkpoints(worker, device, reentrant):
    """Three forwards overlap, and so do their recomputations."""
    barrier = worker.remote(threading.Barrier, 3).by_value()
    inputs = [torch.ones(256, requires_grad=True) for _ in range(3)]
    outputs = await asyncio.gather(
        *(worker.call(checkpointed, x, barrier, device, reentrant) for x in inputs)
    )
    await aiorpc.backward(sum(y.sum() for y in outputs))
    torch.testing.assert_close([x.grad for x in inputs], [y.detach() for y in outputs])
    assert len({tuple(y.tolist()) for y in outputs}) == 3
