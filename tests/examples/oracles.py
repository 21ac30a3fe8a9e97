"""What the examples do, in one process."""

import torch

from docs.examples import finetune_gpt2 as example


def gpt2_batches():
    return example.batches_of(example.python_reference()[:2000], example.MODEL, rows=2, length=16)[:1]


def gpt2_steps(batches, steps):
    """Yields each step's loss, and the model and optimizer after it."""
    model = example.pretrained(example.MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=example.LEARNING_RATE, fused=True)
    schedule = example.warm_up(optimizer)
    for _ in range(steps):
        loss = model(batches[0], labels=batches[0]).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), example.MAX_NORM)
        optimizer.step()
        schedule.step()
        yield loss.item(), model, optimizer
