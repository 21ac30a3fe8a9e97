"""Classifies a stream of batches on a fleet of workers, and carries on when one of them is killed.

python docs/examples/batch_inference.py
"""

import os
import signal

import torch
from sklearn.datasets import load_digits

import aiorpc

centres = None  # Each worker fills its own, once.


def load_model():
    """Stands for loading a checkpoint: the mean image of each digit."""
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    return torch.stack([images[labels == digit].mean(0) for digit in range(10)])


def classify(batch):
    global centres
    if centres is None:
        centres = load_model()
    return torch.cdist(batch, centres).argmin(1)


def read_batches(images, victim):
    """It could be endless: `map` reads only a little ahead."""
    for index, batch in enumerate(images.split(16)):
        if index == 3:
            os.kill(victim, signal.SIGKILL)  # As the kernel does when memory runs out.
        yield batch


def main():
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    with aiorpc.spawn(2, max_restarts=1) as workers, aiorpc.pool(workers) as pool:
        batches = read_batches(images, victim=workers[0].call(os.getpid).wait())
        predictions = list(pool.map(classify, batches, retries=2))
    correct = torch.cat(predictions) == labels
    print(f"classified {len(correct)} images, {correct.sum()} of them correctly")


if __name__ == "__main__":
    main()
