"""Trains with FSDP2 on two workers, driven from one script, and saves a sharded checkpoint.

python sharded_fsdp.py FOLDER
"""

import argparse
import asyncio
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import aiorpc


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))


def batches(steps: int, ranks: int) -> torch.Tensor:
    return torch.randn(steps, ranks, 32, 1, generator=torch.Generator().manual_seed(0))


class Trainer:
    """One rank. torch does the collectives."""

    def __init__(self) -> None:
        self.model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)

    def step(self, inputs: torch.Tensor) -> float:
        loss = nn.functional.mse_loss(self.model(inputs), inputs.sin())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def save(self, folder: str) -> None:
        dcp.save(self.model.state_dict(), checkpoint_id=folder)


async def train(workers: Sequence[aiorpc.Client], steps: int, folder: str) -> float:
    """Returns the last loss."""
    async with aiorpc.process_group(workers, backend="gloo"):
        trainers = [worker.with_options(grad=False).remote(Trainer) for worker in workers]
        for batch in batches(steps, len(workers)):
            losses = await asyncio.gather(*[each.call("step", batch[n]) for n, each in enumerate(trainers)])
        await asyncio.gather(*[each.call("save", folder) for each in trainers])
    return sum(losses) / len(losses)


async def main(folder: str) -> None:
    async with aiorpc.spawn(2) as workers:
        print(f"loss {await train(workers, 100, folder):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains with FSDP2 on two workers.")
    parser.add_argument("folder", help="for the checkpoint")
    aiorpc.run(main(parser.parse_args().folder))
