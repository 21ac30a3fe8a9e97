"""Trains three steps from the checkpoint in a file, and prints the losses. Without one, it makes it first."""

import inspect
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


class Remembering(torch.optim.SGD):
    """It has entries of its own, one of which differs between workers."""

    seen = 0.0

    def step(self):
        weights = [each for group in self.param_groups for each in group["params"]]
        for each in weights:
            each.grad /= 1 + self.seen
        self.seen += 1
        super().step()

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen, "count": len(self.param_groups[0]["params"])}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = state["seen"]
        assert state["count"] == len(self.param_groups[0]["params"])


async def pipelined(workers):
    embedding = await RemoteModule.create(workers[0], nn.Embedding, (8, 4))
    head = await RemoteModule.create(workers[1], nn.Linear, (4, 8))
    model = aiorpc.nn.Pipeline([embedding, head], microbatches=2)
    optimizer = await DistributedOptimizer.create(Remembering, [model], lr=0.5, momentum=0.9)
    return model, [model, aiorpc.optim.GradScaler("cpu", growth_interval=2), optimizer]


async def split(workers):
    model = nn.Sequential(nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 8))
    await aiorpc.nn.split(model, {"[01]": workers[0], "2": workers[1]})
    return model, [model, await DistributedOptimizer.create(torch.optim.Adam, [model], lr=0.1)]


FORMATS = [(tied, replicated), (pipelined, split)]  # What each version of the format adds.


async def settled(result):
    return await result if inspect.isawaitable(result) else result


async def train(forward, parts):
    """With a scaler, the losses are the scaled ones, so that they show its state too."""
    tokens, losses, optimizer = torch.arange(8), [], parts[-1]
    scaler = next((each for each in parts if hasattr(each, "unscale_")), None)
    for _ in range(3):
        await optimizer.zero_grad()
        loss = nn.functional.cross_entropy(await settled(forward(tokens)), tokens.roll(1))
        loss = scaler.scale(loss) if scaler else loss
        await aiorpc.backward(loss)
        await (scaler.step(optimizer) if scaler else optimizer.step())
        if scaler:
            scaler.update()
        losses.append(loss.item())
    return losses


async def main(folder, version):
    async with aiorpc.spawn(2, start_method="fork") as workers:
        for build in (each for kinds in FORMATS[:version] for each in kinds):
            (forward, parts), path = await build(list(workers)), folder / f"{build.__name__}.pt"
            if path.exists():
                for part, state in zip(parts, torch.load(path), strict=True):
                    await settled(part.load_state_dict(state))
            else:
                await train(forward, parts)
                torch.save([await settled(part.state_dict()) for part in parts], path)
            print(json.dumps(await train(forward, parts)))
    print(json.dumps(aiorpc.__file__))


if __name__ == "__main__":
    aiorpc.run(main(Path(sys.argv[1]), int(sys.argv[2])))
