"""`Pipeline` against `torch.distributed.pipelining`: a step's time, and the first stage's peak memory."""

import argparse
import contextlib

from benchmarks.harness import Contender, duration, medians, print_table

ROWS = {
    "a Llama, 8 microbatches": ("Llama", "1F1B", "8"),
    "a transformer, 16 microbatches": ("Transformer", "1F1B", "16"),
    "the same, 160 microbatches": ("Transformer", "1F1B", "160"),
    "the same, 16, by pipeline(x)": ("Transformer", "GPipe", "16"),
    "two tiny layers, 16 microbatches": ("Light", "1F1B", "16"),
    "the same, 1 microbatch": ("Light", "1F1B", "1"),
}
LIBRARIES = ("aiorpc", "torch")


def compare(settings, rounds):
    with contextlib.ExitStack() as stack:
        both = {
            library: stack.enter_context(contextlib.closing(Contender("pipelines", library, *settings)))
            for library in LIBRARIES
        }
        ours, theirs = medians({name: (each, "step") for name, each in both.items()}, rounds, 0.2).values()
        (our_peak,), (their_peak,) = (each.time("memory", 0) for each in both.values())
    times = duration(ours), duration(theirs), f"{theirs / ours:.2f}x"
    return *times, f"{our_peak:.0f} MiB", f"{their_peak:.0f} MiB", f"{our_peak / their_peak:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round of the short rows")
    quick = parser.parse_args().quick
    rows = [
        [name, *compare(settings, 1 if quick else 2 if settings[2] == "160" else 10)]
        for name, settings in ROWS.items()
        if not quick or (settings[0], settings[2]) == ("Transformer", "16")
    ]
    print_table(["", "aiorpc", "torch", "speed", "aiorpc's peak", "torch's", "memory"], rows)


if __name__ == "__main__":
    main()
