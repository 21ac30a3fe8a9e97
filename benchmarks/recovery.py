"""What `Recovery` adds to a pipelined Llama's step, and how long a spare takes to step in."""

import argparse
import logging
import os
import signal
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import aiorpc
from aiorpc.nn import Pipeline, Recovery, placement, split
from benchmarks.harness import duration, print_table

EVERY = 50  # The default.


def make_llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 6, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=8192, num_hidden_layers=8, use_cache=False, **sizes, **changes)
    )


class Training:
    def __init__(self, workers):
        self.model = split(make_llama(), workers).wait()
        self.pipeline = Pipeline(self.model, microbatches=8)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.seconds_inside = 0.0

    def step(self, ids):
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.pipeline.forward_backward(input_ids=ids, labels=ids).wait()
        self.optimizer.step()
        self.seconds_inside += time.perf_counter() - start
        return loss


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overhead(workers, ids, periods):
    """Periods with and without take turns. Each with has one snapshot in it, so the times are means."""
    training, without, under = Training(workers[:2]), [], []
    for _ in range(2):
        training.step(ids)
    for _ in range(periods):
        without += [timed(lambda: training.step(ids)) for _ in range(EVERY)]
        with Recovery(training.model, training.optimizer) as recovery:
            recovery.step(training.step, ids).wait()  # So that the next snapshot's copying is timed too.
            under += [timed(lambda: recovery.step(training.step, ids).wait()) for _ in range(EVERY)]
    return statistics.mean(under), statistics.mean(without)


def pause(workers, ids, kills):
    """From a kill to the end of the next step, less the time inside the steps that run."""
    training, pauses = Training(workers[:2]), []
    with Recovery(training.model, training.optimizer, every=4, spares=workers[2:]) as recovery:
        for _ in range(kills):
            for _ in range(10):  # The spares finish their imports.
                recovery.step(training.step, ids).wait()
            victim = next(iter(placement(training.model).values()))
            pid, training.seconds_inside = victim.stats().wait()["pid"], 0.0
            os.kill(pid, signal.SIGKILL)
            pauses.append(timed(lambda: recovery.step(training.step, ids).wait()) - training.seconds_inside)
    assert len(recovery.failures) == kills
    return max(pauses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, default=3, help=f"of {EVERY} steps and a snapshot")
    parser.add_argument("--kills", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    ids = torch.randint(8192, (16, 128))
    with aiorpc.spawn(2 + options.kills, env={"OMP_NUM_THREADS": "1"}) as workers:
        under, step = overhead(workers, ids, options.periods)
        longest = pause(workers, ids, options.kills)
    print_table(
        ["", "time", "over a plain step"],
        [
            ("a plain step", duration(step), "1.00x"),
            ("a step under `Recovery`", duration(under), f"{under / step:.3f}x"),
            ("the longest pause after a kill", duration(longest), f"{longest / step:.2f}x"),
        ],
    )


if __name__ == "__main__":
    main()
