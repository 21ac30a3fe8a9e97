"""Brings a batch to a stage, in blocks of microbatches. The stage fetches all but the first as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aiorpc.concurrency.future import Future, ignore_failure
from aiorpc.nn import batches, packets
from aiorpc.rref import RRef

_BLOCK_BYTES = 4 << 20

Payload = tuple[bytes, list[Any], list[int]]
"""A packet without its history, and the rows of the leaves that need gradients."""

Block = tuple[Payload, list[int], list[int]]
"""Several microbatches, the leaves that are to be cut, and the size of each microbatch."""


def payload_of(packet: packets.Packet) -> tuple[Payload, list[torch.Tensor]]:
    """Also returns the tensors that its gradients are for."""
    data, leaves = packet
    rows = [row for row, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    sources = [leaves[row] for row in rows]
    for row in rows:
        leaves[row] = leaves[row].detach()
    return (data, leaves, rows), sources


def blocks_of(batch: Any, spans: Sequence[range]) -> tuple[list[Any], list[list[torch.Tensor]]]:
    """Returns the blocks, and for each microbatch the tensors that its gradients are for."""
    data, leaves = packets.pack(batch)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    with_rows = [each for each in batches.tensors_of(batch) if each.dim()]
    are_dense = all(each.layout is torch.strided for each in with_rows)
    size = sum(each.nbytes for each in with_rows) // len(spans) if are_dense else 0
    is_plain = are_dense and not any(each.requires_grad for each in tensors)
    count = max(_BLOCK_BYTES // max(size, 1), 1)
    at_once, count = (1, count) if is_plain else (count, 1)
    blocks: list[Any] = []
    sources: list[list[torch.Tensor]] = []
    for start in range(0, len(spans), count):
        own, part = spans[start : start + count], batch
        if len(own) < len(spans):
            part = batches.part_of(batch, range(own[0].start, own[-1].stop), 0)
            data, leaves = packets.pack(part)
        to_cut = (
            {id(each) for each in batches.tensors_of(part) if each.dim() and len(each) > 1}
            if len(own) > 1
            else ()
        )
        cut = [row for row, leaf in enumerate(leaves) if id(leaf) in to_cut]
        (data, leaves, rows), needy = payload_of((data, leaves))
        sources += [needy] * len(own)
        if len(blocks) >= at_once:  # The caller may write to its batch before this is fetched.
            leaves = [each.clone() if isinstance(each, torch.Tensor) else each for each in leaves]
        block: Block = (data, leaves, rows), cut, list(map(len, own))
        blocks.append(block if len(blocks) < at_once else RRef(block))
    return blocks, sources


class Feed:
    """On the stage."""

    def __init__(self, blocks: list[Any]) -> None:
        self._blocks, self._next = blocks, 0
        self._ready: list[Payload] = []  # The next one is last.

    def take(self) -> Payload:
        if not self._ready:
            blocks, at = self._blocks, self._next
            for ahead in range(at, min(at + 2, len(blocks))):
                if isinstance(blocks[ahead], RRef):
                    blocks[ahead] = blocks[ahead].with_options(grad=False).to_here()
                    ignore_failure(blocks[ahead])
            block, blocks[at], self._next = blocks[at], None, at + 1
            self._ready = _cut(block.wait() if isinstance(block, Future) else block)[::-1]
        return self._ready.pop()


def _cut(block: Block) -> list[Payload]:
    (data, leaves, rows), cut, sizes = block
    if len(sizes) == 1:
        return [(data, leaves, rows)]
    columns = [
        # Each gets a version of its own, or a write to one would look like a write to all.
        [each.data for each in leaf.split(sizes)]
        if row in cut
        else [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for _ in sizes]
        for row, leaf in enumerate(leaves)
    ]
    return [(data, [column[at] for column in columns], rows) for at in range(len(sizes))]
