"""The examples, with their stages on a device, have the losses of one process."""

import pytest
import torch
from torch import nn

import aiorpc
from docs.examples import split_training


async def test_the_demo(workers, device):
    load_digits = pytest.importorskip("sklearn.datasets").load_digits
    losses, _ = await split_training.train(workers, 1, str(device))

    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    seen = torch.randperm(len(labels), generator=generator)[split_training.HELD_OUT :]
    model = nn.Sequential(split_training.features(), split_training.classifier()).to(device)
    optimizer, expected = torch.optim.AdamW(model.parameters()), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=len(losses))
    for rows in seen[torch.randperm(len(seen), generator=generator)].split(split_training.BATCH):
        loss = nn.functional.cross_entropy(model(images[rows].to(device)).cpu(), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < losses[0] / 2


@pytest.mark.timeout(600)
@pytest.mark.heavy
async def test_distilgpt2(worker_service, device):
    from docs.examples import finetune_gpt2
    from tests.examples import oracles

    batches = oracles.gpt2_batches()
    async with aiorpc.spawn(2, worker_service) as workers:  # Not the shared ones, which would stay large.
        losses = await finetune_gpt2.finetune(workers, finetune_gpt2.MODEL, batches, 2, device=str(device))
    assert losses == pytest.approx([loss for loss, _, _ in oracles.gpt2_steps(batches, 2)], abs=1e-4)
    assert losses[1] < losses[0] - 0.05
