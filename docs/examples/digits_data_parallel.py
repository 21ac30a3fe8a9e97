"""Trains a small convolutional net on two workers, next to a copy in this process.

    python docs/examples/digits_data_parallel.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository, CC BY 4.0).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import aiorpc
from aiorpc.nn import DataParallel
from aiorpc.optim import DistributedOptimizer

EPOCHS = 3
BATCH_SIZE = 75  # Odd, so the two shards differ in size.
SGD = {"lr": 0.05, "momentum": 0.9}


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    ).double()  # In float32, rounding alone makes two runs drift apart.


def load_data():
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, labels = torch.tensor(digits.images).unsqueeze(1)[order] / 16, torch.tensor(digits.target)[order]
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


async def train(workers):
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = load_data()

    local = make_model()
    local_optimizer = torch.optim.SGD(local.parameters(), **SGD)

    model = await DataParallel.create(workers, make_model, sync_batchnorm=True)
    await model.load_state_dict(local.state_dict())
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, [model], **SGD)

    for epoch in range(1, EPOCHS + 1):
        await model.train()
        local.train()
        for rows in torch.randperm(len(images)).split(BATCH_SIZE):
            await optimizer.zero_grad()
            loss = cross_entropy(await model(images[rows]), labels[rows])
            await aiorpc.backward(loss)
            await optimizer.step()

            local_optimizer.zero_grad()
            local_loss = cross_entropy(local(images[rows]), labels[rows])
            local_loss.backward()
            local_optimizer.step()
            print(f"loss {loss.item():.9f} on the workers, {local_loss.item():.9f} in one process")

        await model.eval()
        local.eval()
        with torch.no_grad():  # Around the call only: an await in here would affect other tasks.
            pending, local_scores = model(test_images), local(test_images)
        accuracy, local_accuracy = (
            (scores.argmax(1) == test_labels).double().mean() for scores in (await pending, local_scores)
        )
        print(f"epoch {epoch}: accuracy {accuracy:.3f} on the workers, {local_accuracy:.3f} in one process")


async def main():
    async with aiorpc.spawn(2) as workers:
        await train(workers)


if __name__ == "__main__":
    aiorpc.run(main())
