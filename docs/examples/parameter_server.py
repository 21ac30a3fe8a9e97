"""Several trainers learn word vectors in one sparse embedding table that is sharded over parameter servers.

python parameter_server.py --servers 2 --trainers 2

The task is to predict each word of the Python language reference from the two before it. The trainers never
wait for each other. Each keeps its gradients in its own context, and steps the shared parameters with them.
"""

import argparse
import asyncio
import os
import re
from collections import Counter
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer

WORDS = 600
WIDTH = 32
BATCH = 128


def trigrams() -> torch.Tensor:
    """Each run of three frequent words, as a row of ids."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(WORDS))}
    rows = torch.tensor([ids.get(word, -1) for word in words]).unfold(0, 3, 1)
    rows = rows[(rows >= 0).all(dim=1)]
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


async def look_up(shards: Sequence[RemoteModule], ids: torch.Tensor) -> torch.Tensor:
    """Word `i` is row `i // n` of shard `i % n`. Only those rows travel, and only their gradients go back."""
    count = len(shards)
    masks = [ids % count == index for index in range(count)]
    found = await asyncio.gather(
        *(shard(ids[mask] // count) for shard, mask in zip(shards, masks, strict=True))
    )
    vectors = torch.zeros(*ids.shape, WIDTH)
    for mask, rows in zip(masks, found, strict=True):
        vectors[mask] = rows
    return vectors


async def loss_of(shards: Sequence[RemoteModule], head: RemoteModule, rows: torch.Tensor) -> torch.Tensor:
    logits = await head((await look_up(shards, rows[:, :2])).flatten(1))
    return nn.functional.cross_entropy(logits, rows[:, 2])


async def trainer(
    shard_refs: list[aiorpc.RRef], head_ref: aiorpc.RRef, data: torch.Tensor, steps: int
) -> int:
    """Runs on a trainer, which talks to the servers directly. Returns how many examples it used."""
    shards, head = [RemoteModule(ref) for ref in shard_refs], RemoteModule(head_ref)
    sparse = await DistributedOptimizer.create(torch.optim.SparseAdam, shards, lr=0.03)
    dense = await DistributedOptimizer.create(torch.optim.Adam, head, lr=0.01)
    batches, used = data.split(BATCH), 0
    for step in range(steps):
        rows = batches[step % len(batches)]
        async with aiorpc.autograd.context():
            await aiorpc.backward(await loss_of(shards, head, rows))
            await asyncio.gather(sparse.step(), dense.step())
        used += len(rows)
    return used


async def train(
    servers: Sequence[aiorpc.Client], trainers: Sequence[aiorpc.Client], steps: int
) -> tuple[float, float]:
    """Returns the loss on held-out text, before and after."""
    data = trigrams()
    held_out, seen = data[:1000], data[1000:]
    rows = -(-WORDS // len(servers))
    shards = [
        await RemoteModule.create(each, nn.Embedding, (rows, WIDTH), {"sparse": True}) for each in servers
    ]
    head = await RemoteModule.create(servers[0], nn.Linear, (2 * WIDTH, WORDS))

    before = (await loss_of(shards, head, held_out)).item()
    refs, shares = [shard.ref for shard in shards], seen.chunk(len(trainers))
    calls = [
        each.call(trainer, refs, head.ref, share, steps) for each, share in zip(trainers, shares, strict=True)
    ]
    for each, used in zip(trainers, await asyncio.gather(*calls), strict=True):
        print(f"{each.name} trained on {used} examples")
    return before, (await loss_of(shards, head, held_out)).item()


async def main(servers: int, trainers: int, steps: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers share this machine's cores.
    async with aiorpc.spawn(servers + trainers) as workers:
        before, after = await train(list(workers)[:servers], list(workers)[servers:], steps)
    print(f"held-out loss: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a sharded sparse embedding with several trainers.")
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200, help="for each trainer")
    options = parser.parse_args()
    if min(options.servers, options.trainers) < 1:
        parser.error("it takes at least one server and one trainer")
    aiorpc.run(main(options.servers, options.trainers, options.steps))
