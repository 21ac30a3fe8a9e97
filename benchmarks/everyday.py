"""Values other than tensors, there and back, against the standard library's `ProcessPoolExecutor`."""

import argparse
import dataclasses
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import aiorpc
from benchmarks.harness import duration, in_turns, print_table
from benchmarks.workloads import echo

STARTS = [
    "with aiorpc.spawn(4) as workers: [each.call(work).wait() for each in workers]",
    "with ProcessPoolExecutor(4, get_context('spawn')) as pool: "
    "[each.result() for each in [pool.submit(work) for _ in range(4)]]",
]
START = """
import time, aiorpc, torch
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from benchmarks.workloads import batch as work
began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""


@dataclasses.dataclass
class Example:
    prompt: str
    length: int
    reward: float


def make_values():
    random = np.random.default_rng(0)
    words = [f"word{each}" for each in range(5000)]

    def sentences(count):
        return [" ".join(words[at] for at in each) for each in random.integers(5000, size=(count, 4))]

    return {
        "200,000 ints": random.integers(1 << 20, size=200_000).tolist(),
        "256 lists of token ids": [
            random.integers(50_000, size=n).tolist() for n in random.integers(200, 800, 256)
        ],
        "20,000 records": [
            {"key": n, "text": each, "weight": 1 / (n + 1), "split": ["train"]}
            for n, each in enumerate(sentences(20_000))
        ],
        "100,000 strings": sentences(100_000),
        "20,000 dataclasses": [Example(each, len(each), 0.5) for each in sentences(20_000)],
        "5,000 small arrays": [random.random(n, "f4") for n in random.integers(32, 96, 5000)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    rounds, seconds = (1, 0) if parser.parse_args().quick else (5, 0.3)
    times = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        executor.submit(echo, None).result()
        with aiorpc.spawn(1, start_method="fork") as (worker,):
            for name, value in make_values().items():
                calls = [
                    lambda v=value: worker.call(echo, v).wait(),
                    lambda v=value: executor.submit(echo, v).result(),
                ]
                assert len({repr(each()) for each in calls}) == 1
                times[name] = in_turns(calls, rounds, seconds)
    starts = [
        [float(subprocess.check_output([sys.executable, "-c", START.format(each)])) for each in STARTS]
        for _ in range(rounds)
    ]
    times["starting and ending 4 workers"] = np.median(starts, axis=0)
    rows = [
        [name, duration(ours), duration(theirs), f"{theirs / ours:.2f}x"]
        for name, (ours, theirs) in times.items()
    ]
    print_table(["", "aiorpc", "ProcessPoolExecutor", "ratio"], rows)


if __name__ == "__main__":
    main()
