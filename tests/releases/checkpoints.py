"""Trains three steps from the checkpoint in a file, and prints the losses. Without one, it makes it first."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel, RemoteModule
from aiorpc.optim import DistributedOptimizer


async def tied(workers):
    embedding = await RemoteModule.create(workers[0], nn.Embedding, (8, 4))
    head = await RemoteModule.create(workers[1], nn.Linear, (4, 8))
    pairs = [(embedding.parameter("weight"), head.parameter("weight"))]
    optimizer = await DistributedOptimizer.create(torch.optim.AdamW, [embedding, head], tied=pairs, lr=0.1)
    return lambda tokens: head(embedding.remote(tokens).by_value()), [embedding, head, optimizer]


async def replicated(workers):
    network = nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 8))
    model = await DataParallel.create(workers, network, sync_batchnorm=True)
    return model, [model, await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1, momentum=0.9)]


async def train(forward, optimizer):
    tokens, losses = torch.arange(8), []
    for _ in range(3):
        await optimizer.zero_grad()
        loss = nn.functional.cross_entropy(await forward(tokens), tokens.roll(1))
        await aiorpc.backward(loss)
        await optimizer.step()
        losses.append(loss.item())
    return losses


async def main(folder):
    async with aiorpc.spawn(2, start_method="fork") as workers:
        for build in tied, replicated:
            (forward, parts), path = await build(list(workers)), folder / f"{build.__name__}.pt"
            if path.exists():
                for part, state in zip(parts, torch.load(path), strict=True):
                    await part.load_state_dict(state)
            else:
                await train(forward, parts[-1])
                torch.save([await part.state_dict() for part in parts], path)
            print(json.dumps(await train(forward, parts[-1])))
    print(json.dumps(aiorpc.__file__))


if __name__ == "__main__":
    aiorpc.run(main(Path(sys.argv[1])))
