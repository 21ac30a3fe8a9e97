"""Trains a digit classifier whose two halves live on two workers.

The data comes with scikit-learn: the handwritten digits of Alpaydin and Kaynak, from the UCI repository.
"""

import argparse
import math
import os

import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer

BATCH = 64
HELD_OUT = 360


def features() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())


def classifier() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))


async def train(workers: aiorpc.Workers, epochs: int) -> float:
    """Returns the accuracy on digits that the model has not seen."""
    from sklearn.datasets import load_digits  # Here, because the workers have no use for them.
    from tqdm import tqdm

    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=generator)
    held_out, seen = order[:HELD_OUT], order[HELD_OUT:]

    stages = [
        await RemoteModule.create(workers[0], features),
        await RemoteModule.create(workers[1], classifier),
    ]
    model = Pipeline(stages, microbatches=2)
    optimizer = await DistributedOptimizer.create(torch.optim.AdamW, model)
    steps = epochs * math.ceil(len(seen) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=steps)

    with tqdm(total=steps, unit="step") as progress:
        for _ in range(epochs):
            for rows in seen[torch.randperm(len(seen), generator=generator)].split(BATCH):
                loss = nn.functional.cross_entropy(await model(images[rows]), labels[rows])
                optimizer.zero_grad()
                await aiorpc.backward(loss)
                await optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()

    with torch.no_grad():
        pending = model(images[held_out])  # Awaited outside the block: grad mode belongs to the whole thread.
    return ((await pending).argmax(dim=1) == labels[held_out]).float().mean().item()


async def main(epochs: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers share this machine's cores.
    torch.set_num_threads(1)
    print("Starting two workers...", flush=True)
    async with aiorpc.spawn(2) as workers:
        for worker, half in zip(workers, ("convolution", "classifier"), strict=True):
            print(f"{worker.name} (pid {(await worker.stats())['pid']}, {worker.address}) has the {half}")
        print(f"Accuracy on {HELD_OUT} held-out digits: {await train(workers, epochs):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a digit classifier that is split over two workers.")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs has to be at least 1")
    aiorpc.run(main(options.epochs))
