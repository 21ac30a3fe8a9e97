"""Tokens a second of `generate`, with a model's layers split over two workers and in one process."""

import argparse
import copy
import statistics
import time

import torch

import aiorpc
from benchmarks.harness import print_table

MODELS = {
    "distilbert/distilgpt2": "transformer.h",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers",
}
PROMPT = "The best way to learn a language is"


def compare(workers, name, layers, tokens, rounds):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    whole = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    count = len(whole.get_submodule(layers))
    placement = {f"{layers}.{index}": workers[2 * index // count] for index in range(count)}
    split = aiorpc.nn.split(copy.deepcopy(whole), placement).wait()
    rates, texts = {whole: [], split: []}, {}
    for _ in range(1 + rounds):
        for model, found in rates.items():
            start = time.perf_counter()
            texts[model] = model.generate(
                **prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
            )
            found.append(tokens / (time.perf_counter() - start))
    if not torch.equal(texts[whole], texts[split]):
        raise AssertionError(f"{name} generates other tokens when it is split")
    alone, apart = (statistics.median(found[1:]) for found in rates.values())
    return f"{apart:.1f}", f"{alone:.1f}", f"{apart / alone:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few tokens of the first model")
    parser.add_argument("--threads", type=int, default=1, help="of each process")
    options = parser.parse_args()
    quick = options.quick
    torch.set_num_threads(options.threads)
    with aiorpc.spawn(2) as workers:
        for worker in workers:
            worker.call(torch.set_num_threads, options.threads).wait()
        rows = [
            [name, *compare(workers, name, layers, *((4, 1) if quick else (64, 5)))]
            for name, layers in list(MODELS.items())[: 1 if quick else None]
        ]
    print_table(["tokens a second", "split", "one process", "ratio"], rows)


if __name__ == "__main__":
    main()
