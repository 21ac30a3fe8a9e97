"""Fine-tunes a language model that is pipelined over two workers. No process holds all of it.

python finetune_gpt2.py --steps 20 --checkpoint run.pt

Run it again with more steps and it resumes. The checkpoint is what one process would have saved.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiorpc

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 5e-5
MAX_NORM = 1.0


def batches_of(text: str, name: str, rows: int, length: int) -> torch.Tensor:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    count = len(tokens) // (rows * length)
    if not count:
        raise ValueError(f"the text has {len(tokens)} tokens, and one batch needs {rows * length}")
    return tokens[: count * rows * length].view(count, rows, length)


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
    # In eval mode: without dropout, a run is one process's.
    model = await aiorpc.nn.from_pretrained(AutoModelForCausalLM, name, [(each, device) for each in workers])
    pipeline = aiorpc.nn.Pipeline(model, microbatches=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5, total_iters=10)

    if resume is not None:
        saved = torch.load(resume, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])

    losses = []
    for step in (bar := trange(schedule.last_epoch, steps, initial=schedule.last_epoch, total=steps)):
        tokens = batches[step % len(batches)]
        optimizer.zero_grad()
        loss = await pipeline.forward_backward(tokens, labels=tokens)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.4f}")

    if save is not None and losses:
        state = {"model": model.state_dict(), "schedule": schedule.state_dict()}
        unfinished = save.with_name(save.name + ".part")  # An interrupted save must not destroy the last.
        torch.save(state | {"optimizer": optimizer.state_dict()}, unfinished)
        unfinished.replace(save)
    return losses


async def main(options: argparse.Namespace) -> None:
    text = "\n".join(topics.values()) if options.text is None else options.text.read_text("utf-8-sig")
    batches, save = batches_of(text, options.model, rows=4, length=64), options.checkpoint
    resume = save if save is not None and save.exists() else None
    async with aiorpc.spawn(2) as workers:
        await finetune(
            workers, options.model, batches, options.steps, device=options.device, resume=resume, save=save
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on two workers.")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, default=20, help="in all, counting those in the checkpoint")
    parser.add_argument("--device", default="cpu", help="of both halves, such as cuda")
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists, and written at the end")
    aiorpc.run(main(parser.parse_args()))
