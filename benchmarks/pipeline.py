"""`Pipeline` against `torch.distributed.pipelining`: a step's time, and the first stage's peak memory."""

import argparse
import contextlib

from benchmarks.harness import Contender, duration, medians, print_table

ROWS = {
    "forward_backward, 16 microbatches": ("1F1B", "16"),
    "forward_backward, 160 microbatches": ("1F1B", "160"),
    "pipeline(x), 16 microbatches": ("GPipe", "16"),
}
LIBRARIES = ("aiorpc", "torch")


def compare(settings, rounds):
    with contextlib.ExitStack() as stack:
        both = {
            library: stack.enter_context(contextlib.closing(Contender("pipelines", library, *settings)))
            for library in LIBRARIES
        }
        ours, theirs = medians({name: (each, "step") for name, each in both.items()}, rounds, 0).values()
        (our_peak,), (their_peak,) = (each.time("memory", 0) for each in both.values())
    times = duration(ours), duration(theirs), f"{theirs / ours:.2f}x"
    return *times, f"{our_peak:.0f} MiB", f"{their_peak:.0f} MiB", f"{our_peak / their_peak:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round of the short rows")
    quick = parser.parse_args().quick
    rows = [
        [name, *compare(settings, 1 if quick else 12 if settings[1] == "16" else 2)]
        for name, settings in ROWS.items()
        if not quick or settings[1] == "16"
    ]
    print_table(["", "aiorpc", "torch", "speed", "aiorpc's peak", "torch's", "memory"], rows)


if __name__ == "__main__":
    main()
