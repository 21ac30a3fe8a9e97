"""Trains a digit classifier whose two halves live on two workers.

The data comes with scikit-learn: the handwritten digits of Alpaydin and Kaynak, from the UCI repository.
"""

import argparse
import math
import os
import signal

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import aiorpc
from aiorpc.optim import DistributedOptimizer

BATCH = 64
HELD_OUT = 360


def features() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())


def classifier() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))


async def train(
    workers: aiorpc.Workers, epochs: int, device: str = "cpu", kills: bool = False
) -> tuple[list[float], float]:
    """Returns the losses, and the accuracy on digits that the model has not seen. A third worker is spare."""
    from sklearn.datasets import load_digits  # Here, because the workers have no use for them.
    from tqdm.contrib.logging import tqdm_logging_redirect as tqdm

    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=generator)
    held_out, seen = order[:HELD_OUT], order[HELD_OUT:]

    model = nn.Sequential(features(), classifier())
    await aiorpc.nn.split(model, {"0": (workers[0], device), "1": (workers[1], device)})
    pipeline = aiorpc.nn.Pipeline(model, microbatches=2)
    optimizer = await DistributedOptimizer.create(torch.optim.AdamW, [model])
    steps = epochs * math.ceil(len(seen) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=steps)

    async def step(rows: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = await pipeline.forward_backward(images[rows], target=labels[rows], loss_fn=cross_entropy)
        await optimizer.step()
        schedule.step()
        return loss.item()

    losses = []
    async with aiorpc.nn.Recovery(model, optimizer, schedule, every=10, spares=workers[2:]) as recovery:
        with tqdm(total=steps, unit="step") as progress:
            for _ in range(epochs):
                for rows in seen[torch.randperm(len(seen), generator=generator)].split(BATCH):
                    if kills and len(losses) == steps // 2:
                        progress.write(f"Killing {workers[1].name}")
                        os.kill((await workers[1].stats())["pid"], signal.SIGKILL)
                    losses.append(await recovery.step(step, rows))
                    progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                    progress.update()

    with torch.no_grad():
        guesses = (await pipeline(images[held_out])).argmax(dim=1)
    return losses, (guesses == labels[held_out]).float().mean().item()


async def main(epochs: int, device: str, kills: bool) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers share this machine's cores.
    torch.set_num_threads(1)
    print(f"Starting two workers{' and a spare' * kills}...", flush=True)
    async with aiorpc.spawn(2 + kills) as workers:
        for worker, half in zip(workers[:2], ("convolution", "classifier"), strict=True):
            print(f"{worker.name} (pid {(await worker.stats())['pid']}, {worker.address}) has the {half}")
        _, accuracy = await train(workers, epochs, device, kills)
        print(f"Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a digit classifier that is split over two workers.")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cpu", help="of both halves, such as cuda")
    parser.add_argument("--kill", action="store_true", help="kill a worker halfway; a spare takes its place")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs has to be at least 1")
    aiorpc.run(main(options.epochs, options.device, options.kill))
