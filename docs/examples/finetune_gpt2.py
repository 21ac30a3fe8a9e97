"""Fine-tunes a GPT-2 model that is split over two workers, with its input and output embeddings tied.

python finetune_gpt2.py --steps 20 --checkpoint run.pt

Run it again with more steps and it resumes. The checkpoint is what one process would have saved: its "model"
loads into `GPT2LMHeadModel`, and its "optimizer" into `torch.optim.AdamW`.
"""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 5e-5
WARM_UP_STEPS = 10
MAX_NORM = 1.0


def pretrained(name: str) -> nn.Module:
    from transformers import GPT2LMHeadModel

    # It comes in eval mode. Leaving dropout off makes a run repeatable, however it is split.
    return GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa")


def blocks(model: nn.Module, *, second_half: bool) -> nn.ModuleDict:
    """Under their old numbers, so that the halves' state dicts add up to the whole model's."""
    every = model.transformer.h
    half = len(every) // 2
    return nn.ModuleDict({str(at): block for at, block in enumerate(every) if (at >= half) == second_half})


class FirstHalf(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        model = pretrained(name)
        self.transformer = nn.ModuleDict(
            {
                "wte": model.transformer.wte,
                "wpe": model.transformer.wpe,
                "h": blocks(model, second_half=False),
            }
        )

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.transformer.wte(tokens) + self.transformer.wpe(positions)
        for block in self.transformer.h.values():
            hidden = block(hidden)
        return hidden, tokens


class SecondHalf(nn.Module):
    """Returns the loss, so that the logits never travel."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = pretrained(name)
        self.transformer = nn.ModuleDict(
            {"h": blocks(model, second_half=True), "ln_f": model.transformer.ln_f}
        )
        self.lm_head = model.lm_head

    def forward(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        for block in self.transformer.h.values():
            hidden = block(hidden)
        logits = self.lm_head(self.transformer.ln_f(hidden[:, :-1]))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def python_reference() -> str:
    """The parts of the Python language reference that `help()` shows."""
    return "\n".join(topics.values())


def batches_of(text: str, name: str, rows: int, length: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    count = len(tokens) // (rows * length)
    if not count:
        raise ValueError(f"the text has {len(tokens)} tokens, and one batch needs {rows * length}")
    return tokens[: count * rows * length].view(count, rows, length)


def warm_up(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5, total_iters=WARM_UP_STEPS)


async def finetune(
    workers: Sequence[aiorpc.Client],
    name: str,
    batches: torch.Tensor,
    steps: int,
    *,
    device: str = "cpu",
    resume: Path | None = None,
    save: Path | None = None,
) -> list[float]:
    """Trains until `steps` have been taken in all, and returns the losses of those taken now."""
    first, second = await asyncio.gather(
        RemoteModule.create(workers[0], FirstHalf, (name,), device=device),
        RemoteModule.create(workers[1], SecondHalf, (name,), device=device),
    )
    model = Pipeline([first, second], microbatches=2)
    tied = [(first.parameter("transformer.wte.weight"), second.parameter("lm_head.weight"))]
    optimizer = await DistributedOptimizer.create(
        torch.optim.AdamW, model, tied=tied, lr=LEARNING_RATE, fused=True
    )
    schedule = warm_up(optimizer)

    if resume is not None:
        saved = torch.load(resume, mmap=True)
        for half in (first, second):
            names = await half.ref.call(lambda module: list(module.state_dict()))
            await half.load_state_dict({name: saved["model"][name] for name in names})
        await optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])

    losses = []
    for step in range(schedule.last_epoch, steps):
        loss = (await model(batches[step % len(batches)])).mean()
        optimizer.zero_grad()
        await aiorpc.backward(loss)
        norm, _ = await asyncio.gather(optimizer.clip_grad_norm_(MAX_NORM), optimizer.step())
        schedule.step()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.4f}, gradient norm {norm:.2f}", flush=True)

    if save is not None and losses:
        state = {
            "model": await first.state_dict() | await second.state_dict(),
            "optimizer": await optimizer.state_dict(),
            "schedule": schedule.state_dict(),
        }
        # An interrupted save must not destroy the last checkpoint.
        unfinished = save.with_name(save.name + ".part")
        torch.save(state, unfinished)
        unfinished.replace(save)
    return losses


async def main(options: argparse.Namespace) -> None:
    text = python_reference() if options.text is None else options.text.read_text()
    batches = batches_of(text, options.model, rows=4, length=64)
    checkpoint = options.checkpoint
    resume = checkpoint if checkpoint is not None and checkpoint.exists() else None
    async with aiorpc.spawn(2) as workers:
        await finetune(
            workers,
            options.model,
            batches,
            options.steps,
            device=options.device,
            resume=resume,
            save=checkpoint,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes a GPT-2 model that is split over two workers.")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, default=20, help="in all, counting those in the checkpoint")
    parser.add_argument("--device", default="cpu", help="of both halves, such as cuda")
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists, and written at the end")
    aiorpc.run(main(parser.parse_args()))
