"""What the examples do, in one process."""

from pydoc_data.topics import topics

import torch

from docs.examples import finetune_gpt2 as example


def gpt2_batches():
    return example.batches_of(topics["assert"], example.MODEL, rows=2, length=16)[:1]


def gpt2_steps(batches, steps):
    """Yields each step's loss, and the model and optimizer after it."""
    model = example.AutoModelForCausalLM.from_pretrained(example.MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=example.LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5, total_iters=10)
    for _ in range(steps):
        loss = model(batches[0], labels=batches[0]).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), example.MAX_NORM)
        optimizer.step()
        schedule.step()
        yield loss.item(), model, optimizer
